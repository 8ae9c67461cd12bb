"""Adding an update to bfloat16 weights on the CPU, compiled: one pass in the cache, where torch makes a dozen.

It gives the bytes of `EditedMatrix.apply` and `to_dtype`. Importing and compiling it takes seconds, so only a large
merge does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numba
import numpy
from numpy import float32, uint32

from ..algebra.lora import TorchLora
from ..common.lazy import torch
from .rounding import Dither, RoundingCost
from .update import sides

_UNROLLED = 8  # of the rank, in `_add_products`
_CACHED_FACTORS = 2**15  # those of one block of columns fit the L2 cache


class CompiledUpdate:
    """One matrix's update, whose terms are added in turn. With no dither, it rounds to the nearest."""

    def __init__(self, terms: Sequence[TorchLora], transposed: bool, dither: Dither | None) -> None:
        self._ends = numpy.cumsum([-(-term.rank // _UNROLLED) * _UNROLLED for term in terms])
        self._scales = numpy.array([term.scale for term in terms], float32)
        lefts, rights = zip(*(sides(term, transposed) for term in terms), strict=True)
        height, width = len(lefts[0]), rights[0].shape[1]
        self._left, self._right = numpy.zeros((height, self._ends[-1])), numpy.zeros((self._ends[-1], width))
        for left, right, start in zip(lefts, rights, [0, *self._ends], strict=False):
            self._left[:, start : start + len(right)] = left.cpu().numpy()
            self._right[start : start + len(right)] = right.cpu().numpy()
        self._is_nearest = uint32(dither is None)
        self._row_keys, self._column_keys = numpy.zeros(height, uint32), numpy.zeros(width, uint32)
        if dither:
            self._row_keys[:], self._column_keys[:] = dither.row_keys.numpy(), dither.column_keys.numpy()

    def merge(self, before: torch.Tensor, rows: slice) -> tuple[torch.Tensor, RoundingCost]:
        """These rows of the matrix after the update."""
        weights = before.contiguous().view(torch.uint16).numpy()
        after, factors = numpy.empty_like(weights), (self._left[rows], self._right, self._ends, self._scales)
        sums = _merge(weights, *factors, self._row_keys[rows], self._column_keys, self._is_nearest, after)
        return torch.from_numpy(after).view(torch.bfloat16), RoundingCost(*sums)


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _merge(
    weights: Any,
    left: Any,
    right: Any,
    ends: Any,
    scales: Any,
    row_keys: Any,
    column_keys: Any,
    is_nearest: Any,
    after: Any,
) -> Any:
    height, width = weights.shape
    step = max(_CACHED_FACTORS // len(right), 256)
    products, updates, gaps = numpy.empty(step), numpy.empty(step, float32), numpy.empty(step, float32)
    totals = (0.0, 0.0, 0.0)
    for start in range(0, width, step):
        count = min(step, width - start)
        for row in range(height):
            first = 0
            for term in range(len(ends)):
                for column in range(count):
                    products[column] = 0
                for index in range(first, ends[term], _UNROLLED):
                    _add_products(products, left[row], right, index, start, count)
                scale, first = scales[term], ends[term]
                for column in range(count):
                    value = float32(products[column]) * scale
                    updates[column] = updates[column] + value if term else value
            keys = column_keys[start : start + count]
            _round(weights[row, start:], updates, row_keys[row], keys, is_nearest, after[row, start:], gaps)
            of_row = _sums(updates, gaps, count)
            totals = totals[0] + of_row[0], totals[1] + of_row[1], totals[2] + of_row[2]
    return totals


@numba.njit(nogil=True, fastmath={"contract"})  # type: ignore[untyped-decorator]
def _add_products(products: Any, left: Any, right: Any, index: int, start: int, count: int) -> None:
    """Every product and sum is exact, so neither their order nor fusing them matters."""
    a, b, c, d = left[index], left[index + 1], left[index + 2], left[index + 3]
    e, f, g, h = left[index + 4], left[index + 5], left[index + 6], left[index + 7]
    if a == b == c == d == e == f == g == h == 0:  # as a gate's term is on the rows of up
        return
    s, t, u, v = right[index, start:], right[index + 1, start:], right[index + 2, start:], right[index + 3, start:]
    w, x, y, z = right[index + 4, start:], right[index + 5, start:], right[index + 6, start:], right[index + 7, start:]
    for j in range(count):
        products[j] = (
            products[j] + a * s[j] + b * t[j] + c * u[j] + d * v[j] + e * w[j] + f * x[j] + g * y[j] + h * z[j]
        )


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _round(before: Any, updates: Any, row_key: Any, keys: Any, is_nearest: Any, after: Any, gaps: Any) -> None:
    """Weights are the bits of bfloat16, which are the high half of a float32's."""
    half, high = uint32(16), uint32(0xFFFF0000)
    for column in range(len(keys)):
        exact = float32(uint32(uint32(before[column]) << half).view(float32) + updates[column])
        bits = exact.view(uint32)
        # One of these is zero. A branch would keep the loop from being vectorised.
        random = uint32(uint32(row_key * keys[column]) >> half)
        tie_to_even = uint32(uint32(0x7FFF) * is_nearest + (uint32(bits >> half) & is_nearest))
        rounded = uint32(uint32(bits + random + tie_to_even) & high)
        after[column], gaps[column] = rounded >> half, rounded.view(float32) - exact


@numba.njit(nogil=True, fastmath={"reassoc"})  # type: ignore[untyped-decorator]
def _sums(updates: Any, gaps: Any, count: int) -> Any:
    """Only the report depends on their order."""
    update = gap = along = float32(0)
    for index in range(count):
        update += updates[index] * updates[index]
        gap += gaps[index] * gaps[index]
        along += updates[index] * gaps[index]
    return update, gap, along
