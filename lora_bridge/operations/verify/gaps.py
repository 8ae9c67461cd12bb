"""How far apart two sets of log-probabilities of the same tokens are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

_NOISE_FACTOR = 3  # noise is measured on the bare model, and an adapter adds roundings of its own
_FLOAT32_ROUNDING = 1e-5  # for a server whose answers repeat exactly
_LARGEST_EXPONENT = 700  # beyond which a float overflows


class Gap(NamedTuple):
    """The mean and the largest absolute difference, and K3: RL's usual estimate of KL divergence."""

    mean: float
    largest: float
    k3: float


def gap_between(served: Sequence[float], reference: Sequence[float]) -> Gap:
    """K3 is the mean of `r - 1 - log r`, where `r` is a token's probability in the reference over that in the server.

    >>> gap_between([-1.0, -2.0], [-1.0, -2.5])
    Gap(mean=0.25, largest=0.5, k3=0.0532...)
    """
    log_ratios = [theirs - ours for ours, theirs in zip(served, reference, strict=True)]
    k3 = fmean(math.expm1(min(ratio, _LARGEST_EXPONENT)) - ratio for ratio in log_ratios)
    return Gap(fmean(map(abs, log_ratios)), max(map(abs, log_ratios)), k3)


def tolerance_for(noise: float) -> float:
    """The largest mean gap that still counts as this noise."""
    return _NOISE_FACTOR * noise + _FLOAT32_ROUNDING
