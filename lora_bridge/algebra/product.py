"""The one arithmetic of merging: its bits depend on no thread count, tiling, padding or order of rank columns."""

from __future__ import annotations

from collections.abc import Sequence

from ..common.lazy import torch
from .lora import Lora

_FLOAT64_BITS = 53
_GRID_BITS = 22
_EXACT_TERMS = 2 ** (_FLOAT64_BITS - 2 * _GRID_BITS)


def tree_sum(terms: Sequence[torch.Tensor]) -> torch.Tensor:
    """The sum as a balanced tree of adjacent pairs: ((0 + 1) + (2 + 3)) + 4."""
    while len(terms) > 1:
        terms = [terms[i] + terms[i + 1] if i + 1 < len(terms) else terms[i] for i in range(0, len(terms), 2)]
    return terms[0]


def on_grid(lora: Lora) -> Lora:
    """The factors in float64, each row of B and column of A rounded to 22 bits of its largest element.

    A sum of up to 512 products of such numbers fits float64 exactly, so the matrix product has one possible result.
    """
    return Lora(_snap(lora.a.double(), 1), _snap(lora.b.double(), 2), lora.scale)


def exact_product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    """`scale · left @ right` in float32, for slices of factors that are `on_grid`."""
    if len(right) <= _EXACT_TERMS:
        return (left @ right).float().mul_(scale)
    pairs = zip(left.split(_EXACT_TERMS, -1), right.split(_EXACT_TERMS, -2), strict=True)
    return tree_sum([x @ y for x, y in pairs]).float().mul_(scale)


def _snap(factor: torch.Tensor, axis: int) -> torch.Tensor:
    peak = factor.abs().amax(axis, keepdim=True).clamp_min(1e-200)
    mantissa, _ = torch.frexp(peak)
    step = peak / mantissa * 2.0**-_GRID_BITS  # the quotient is the power of two above the peak, exactly
    return (factor / step).round_().mul_(step)
