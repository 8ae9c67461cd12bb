"""A server's log-probabilities, and the gaps between two sets of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from ...common.errors import ServerError
from ...servers.server import NextToken, Prompts, Server
from .reference import Table, counted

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


Scores = Sequence[float]  # of the tokens that count, in all prompts


class Served(NamedTuple):
    """With the adapter that is to be verified, and with none. `repeat` is how far the server is from itself."""

    name: str
    adapted: Scores
    bare: Scores
    repeat: Gap


class Scorer:
    """Asks a server for the prompts' log-probabilities. Tokens for which `mask` has None do not count."""

    def __init__(self, server: Server, prompts: Prompts, mask: Table | None) -> None:
        if (longest := max(map(len, prompts))) >= server.context:
            problem = f"a sequence has {longest:,} tokens, and {server} takes fewer than {server.context:,}"
            raise ServerError(problem, "Save shorter sequences.")
        self.server, self._prompts, self._mask = server, prompts, mask

    def baseline(self, name: str) -> Served:
        """The adapter goes first, before anything that we do could make the server read its folder again."""
        adapted, bare = self.score(name), self._table(self._prompts, None)
        # A server's rounding depends on what else is in the batch.
        longest = max(range(len(bare)), key=lambda index: len(bare[index]))
        (alone,) = self._table([self._prompts[longest]], None)
        return Served(name, adapted, counted(bare, self._mask or bare), gap_between(bare[longest], alone))

    def score(self, name: str | None) -> Scores:
        """With the adapter of this name."""
        table = self._table(self._prompts, name)
        return counted(table, self._mask or table)

    def any_scores(self, name: str | None) -> Scores:
        """Those of the next tokens, which a server gives even if it scores no prompt. Each prefix is a prompt too."""
        prompts = [prompt[:length] for prompt in self._prompts for length in (len(prompt) // 2, len(prompt))]
        return [chosen.score for chosen in self._next_tokens(prompts, name)]

    def cache_gap(self, name: str | None) -> float:
        """How far the next tokens' scores through the prefix cache are from those that are computed afresh."""
        prompts = [prompt[:-1] for prompt in self._prompts]
        cached = self._next_tokens(prompts, name)
        afresh = self._table([[*prompt, chosen.token] for prompt, chosen in zip(prompts, cached, strict=True)], name)
        return gap_between([chosen.score for chosen in cached], [row[-1] for row in afresh]).mean

    def _next_tokens(self, prompts: Prompts, name: str | None) -> list[NextToken]:
        chosen = self.server.next_tokens(prompts, name)
        if len(chosen) != len(prompts):
            raise ServerError(f"{self.server} did not give a token for each prompt")
        return chosen

    def _table(self, prompts: Prompts, name: str | None) -> list[list[float]]:
        table = self.server.log_probabilities(prompts, name)
        if list(map(len, table)) != [len(prompt) - 1 for prompt in prompts]:
            raise ServerError(f"{self.server} did not give a log-probability for each token of the prompts")
        if not all(math.isfinite(score) for row in table for score in row):
            raise ServerError(
                f"{self.server} gives log-probabilities that are not finite, with {name or 'no adapter'}",
                "The weights may overflow its dtype, or have been loaded in part. See its log.",
            )
        return table
