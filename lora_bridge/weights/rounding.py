"""Rounding merged weights to their dtype, and what that costs the update."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..algebra.layout import Layout
from ..architectures.site import EMBEDDINGS, Role, Site
from ..common.errors import FindingKind, LoraBridgeError
from ..common.lazy import numpy, torch
from ..common.messages import option
from .matrices import Matrix

_FLOAT32_MANTISSA_BITS = 23
_GOLDEN_RATIO_32, _GOLDEN_RATIO_64 = -0x61C8864F, 0x9E3779B97F4A7C15


class Grid(NamedTuple):
    """The values of a narrow number format, as if it had no largest one.

    Attributes:
        mantissa_bits: Between one power of two and the next, it has two to the power of this many values.
        least_normal: Below this, they are evenly spaced. It is 0 if that happens where it does in float32.
    """

    mantissa_bits: int
    least_normal: float

    @staticmethod
    def of(dtype: torch.dtype) -> Grid:
        """That of a floating-point dtype."""
        limits = torch.finfo(dtype)
        return Grid(round(-math.log2(limits.eps)), 0.0 if dtype == torch.bfloat16 else limits.smallest_normal)


@dataclass(frozen=True)
class Dither:
    """The random bits of one matrix. Those of an element are the product of its row's key and its column's.

    The keys are odd, so any two elements' bits are independent. One multiplication costs far less than a hash of each.
    """

    row_keys: torch.Tensor
    column_keys: torch.Tensor

    @staticmethod
    def of_matrix(matrix: Matrix, expert: int) -> Dither:
        """An element has the same bits whether its module is fused, stacked, transposed, reordered or cut."""
        site = matrix.site
        if site.role in EMBEDDINGS:  # two copies of a tied weight must stay equal
            tokens, hidden = (site.inputs, matrix.layout.rows)[:: 1 if site.role is Role.EMBEDDING else -1]
            return Dither(_keys("tokens", tokens), _keys("hidden", hidden))
        name = f"{site.name(site.leaf)} {expert}"
        outputs, inputs = _output_keys(name, matrix.layout), _keys(name, site.inputs)
        outputs = outputs[list(matrix.order)] if matrix.order else outputs
        return Dither(inputs, outputs) if matrix.transposed else Dither(outputs, inputs)

    @staticmethod
    def of_bias(site: Site, layout: Layout) -> Dither:
        """For one column, with these of the site's rows."""
        name = f"{site.name(site.leaf)} bias"
        return Dither(_output_keys(name, layout), _keys(name, 1))

    @staticmethod
    def of_tensor(name: str, elements: int) -> Dither:
        """For any other tensor, as one column."""
        return Dither(_keys(name, elements), _keys(f"{name} column", 1))

    def bits(self, rows: slice, columns: slice, device: torch.device) -> torch.Tensor:
        """A new int32 for each element of a tile."""
        return torch.outer(self.row_keys[rows].to(device), self.column_keys[columns].to(device))


def round_dithered(values: torch.Tensor, grid: Grid, bits: torch.Tensor) -> torch.Tensor:
    """Each value goes to one of its two neighbours on the grid, in float32, or stays if it is on it. Uses up `bits`."""
    values, dropped = values.float(), _FLOAT32_MANTISSA_BITS - grid.mantissa_bits
    offset = None
    if grid.least_normal:  # lift the evenly spaced values to where float32's bits have the same spacing
        offset = torch.where(values.abs() < grid.least_normal, grid.least_normal, 0.0).copysign_(values)
        values = values + offset
    below_the_grid = (1 << dropped) - 1
    noise = bits.bitwise_right_shift_(32 - dropped).bitwise_and_(below_the_grid)
    rounded = noise.add_(values.view(torch.int32)).bitwise_and_(~below_the_grid).view(torch.float32)
    return rounded if offset is None else rounded.sub_(offset).copysign_(offset)


def to_dtype(values: torch.Tensor, dtype: torch.dtype, bits: torch.Tensor | None) -> torch.Tensor:
    """Dithered by these bits if the dtype is narrow, and otherwise the nearest values."""
    if bits is None or not is_narrow(dtype):
        return values.to(dtype)
    return round_dithered(values, Grid.of(dtype), bits.view(values.shape)).to(dtype)


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether it holds floats with less precision than the float32 in which updates are added."""
    return dtype.is_floating_point and dtype.itemsize < 4


class ScaledCodes:
    """New values for weights that are held as a code times a scale, which a group of them shares.

    A value just past the last code would force a larger scale on its whole group, and so round all of it afresh. So it
    is first rounded as if there were more codes. Most come back within the range, and their mean stays exact.

    Attributes:
        values: Those to encode, after that first rounding.
        overflows: Which of them still need a larger scale.
    """

    def __init__(
        self,
        values: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        grid: Grid,
        limits: tuple[float, float],
        bits: torch.Tensor,
    ) -> None:
        """`codes` and `scales` are what the weights had, and `limits` the least and the largest code."""
        self._scales, self._grid, self._limits, self._bits = scales, grid, limits, bits
        # Dividing could move a weight that has no update off its code.
        ratios = torch.where(values == codes * scales, codes, values / scales)
        is_just_past = (ratios != ratios.clamp(*limits)) & (ratios.abs() < 2 * limits[1])
        other_bits = bits[is_just_past] * _GOLDEN_RATIO_32
        ratios[is_just_past] = round_dithered(ratios[is_just_past], grid, other_bits)
        self._ratios, self.values = ratios, torch.where(is_just_past, ratios * scales, values)
        self.overflows = ratios != ratios.clamp(*limits)

    def codes(self, scales: torch.Tensor) -> torch.Tensor:
        """The value of each code under the new scales."""
        rescaled = torch.where(self._ratios.isfinite(), self._ratios * (self._scales / scales), self.values / scales)
        ratios = torch.where(scales == self._scales, self._ratios, rescaled)
        return round_dithered(ratios.clamp_(*self._limits), self._grid, self._bits)


def _output_keys(name: str, layout: Layout) -> torch.Tensor:
    keys = torch.empty(1, layout.rows, 1, dtype=torch.int32, device="cpu")
    for part in layout.parts:
        rows = layout.only([part])
        layout.place(keys, rows, _keys(f"{name} {part}", rows.rows).view(1, -1, 1))
    return keys.flatten()


def _keys(name: str, count: int) -> torch.Tensor:
    """The first numbers that SplitMix64 gives from this name, cut to 32 bits and made odd."""
    seed = int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest(), "little")
    state = numpy.arange(count, dtype="uint64") * numpy.uint64(_GOLDEN_RATIO_64) + numpy.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> numpy.uint64(shift))) * numpy.uint64(factor)
    return torch.from_numpy((state >> numpy.uint64(32)).astype("uint32").view("int32") | 1)


NOISE_LIMIT = 14  # times the update's norm. docs/performance.md has the measurements
_LEAST_SHARE, _LEAST_SHARE_WITHOUT_A_NOTE = 0.5, 0.9


class RoundingCost(NamedTuple):
    """Sums over some elements. The gap is what the weights changed by, minus the update.

    Attributes:
        update: Of the update's squares.
        gap: Of the gap's squares.
        along: Of the products of the two.
    """

    update: float
    gap: float
    along: float

    @staticmethod
    def of(update: torch.Tensor, gap: torch.Tensor) -> RoundingCost:
        """From the values themselves."""
        update, gap = update.flatten().to(gap.dtype), gap.flatten()
        return RoundingCost(float(update @ update), float(gap @ gap), float(update @ gap))

    @staticmethod
    def total(costs: Iterable[RoundingCost]) -> RoundingCost:
        """That of all these elements together, whatever their order."""
        return RoundingCost(*map(math.fsum, zip((0.0, 0.0, 0.0), *costs, strict=True)))

    @property
    def noise(self) -> float:
        """The norm of the rounding error over the norm of the update."""
        return math.sqrt(self.gap / self.update) if self.update else 0.0

    @property
    def share_kept(self) -> float:
        """How far the weights have moved along the update: 1 is all the way."""
        return 1 + self.along / self.update if self.update else 1.0

    def notes(self) -> list[str]:
        """For a result that was asked for, or that cannot be refused."""
        if self.noise > NOISE_LIMIT:
            return [f"rounding adds noise of {self.noise:.3g} times the update's norm, which drowns the update"]
        if self.share_kept < _LEAST_SHARE_WITHOUT_A_NOTE:
            return [f"rounding keeps {self.share_kept:.0%} of the update"]
        return []

    def require_update_above_noise(self, way_out: str) -> None:
        """Raise if dithering's noise would cost over a quarter of the adapter's effect, or it moved too few weights."""
        if self.noise > NOISE_LIMIT:
            found = (
                f"adds noise of {self.noise:.3g} times its norm, and above {NOISE_LIMIT} that spoils what was trained"
            )
        elif self.share_kept < _LEAST_SHARE:
            found = f"keeps {self.share_kept:.0%} of it"
        else:
            return
        raise LoraBridgeError(
            f"the update is too small for the base's number format: rounding {found}",
            way_out,
            f"To go on all the same, pass {option('lossy', True)}.",
            kind=FindingKind.ROUNDING,
        )


def shares_by_kind(costs: Iterable[tuple[str, RoundingCost]]) -> Mapping[str, float]:
    """The share that is kept of the update of each kind of module, the furthest from all of it first."""
    by_kind: dict[str, list[RoundingCost]] = {}
    for kind, cost in costs:
        by_kind.setdefault(kind, []).append(cost)
    totals = {kind: RoundingCost.total(listed) for kind, listed in sorted(by_kind.items())}
    shares = [(kind, total.share_kept) for kind, total in totals.items() if total.update]
    return dict(sorted(shares, key=lambda pair: -abs(1 - pair[1])))


def rounding_lines(share_kept: float, shares_kept: Mapping[str, float], noise: float) -> list[str]:
    """For the summary of a merge or a fold."""
    worst = "".join(f" (at worst {share:.1%}, in {kind})" for kind, share in list(shares_kept.items())[:1])
    return [f"kept: {share_kept:.1%} of the update{worst}", f"rounding noise: {noise:.2g} times the update's norm"]
