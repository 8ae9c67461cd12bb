"""FP8 weights. Block scales follow their weight's orientation; per-channel scales always follow the outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ...algebra.layout import Layout
from ...common import dtypes
from ...common.errors import BaseModelError
from ...common.lazy import torch
from ...storage.tensors import Info
from ..rounding import Grid, ScaledCodes
from . import WAY_OUT, Part, Scheme, from_scale, power_of_two_of_at_least, to_scale

SCALE_SUFFIXES = ("_scale_inv", "_scale")
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_OF_ACTIVATIONS = ("input_scale", "input_scale_ub", "input_global_scale", "activation_scale", "k_scale", "v_scale")


@dataclass(frozen=True)
class Scales:
    """The codec of one matrix. Its scales are a grid over the weight as it is held.

    Attributes:
        parts: The weight, and the scales.
        kind: What has a scale of its own.
        cell: The rows and columns of the weight that share one.
        grid: How many cells there are, down and across.
        powers_of_two: The config or the dtype says that they must be.
    """

    parts: Sequence[Part]
    kind: Literal["block", "channel", "tensor"]
    cell: tuple[int, int]
    grid: tuple[int, int]
    powers_of_two: bool

    @property
    def key(self) -> str:
        """That of the scales."""
        return self.parts[1].key

    def parts_have_their_own(self, layout: Layout, transposed: bool) -> bool:
        """Whether no scale is for rows of both gate and up."""
        parts, rows_in_a_cell = len(layout.parts), self.cell[1 if transposed else 0]
        return parts == 1 or (layout.repeats == 1 and layout.rows // parts % rows_in_a_cell == 0)

    def decode(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The values, in float32."""
        return parts[0].float() * self._spread(parts[1], parts[0].shape)

    def _spread(self, grid: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """A scale for each element. Cells at the edges may be cut short."""
        rows, columns = (torch.arange(n, device=grid.device) // size for n, size in zip(shape, self.cell, strict=True))
        return from_scale(grid)[:, columns][rows]

    def encode(
        self, values: torch.Tensor, before: Sequence[torch.Tensor], bits: torch.Tensor | None
    ) -> Sequence[torch.Tensor]:
        """A cell keeps its scale while its values fit. A new one would round every weight in it afresh."""
        return self._nearest(values, before) if bits is None else self._dithered(values.float(), before, bits)

    def _nearest(self, values: torch.Tensor, before: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        dtype, grid = before[0].dtype, from_scale(before[1])
        top, peaks = torch.finfo(dtype).max, self._largest_in_each_cell(values.abs())
        needed = peaks / top
        mantissa, _ = torch.frexp(needed)
        # Kernels may rely on powers of two, and not every config says that it has them.
        was_power_of_two = (torch.frexp(grid).mantissa == 0.5) | self.powers_of_two
        needed = torch.where(was_power_of_two & (mantissa > 0.5), needed / mantissa, needed)
        grid = to_scale(torch.where(peaks > grid * top, needed, grid), before[1].dtype)
        scales = self._spread(grid, values.shape)
        return torch.where(scales == 0, 0, values / scales).clamp_(-top, top).to(dtype), grid

    def _dithered(
        self, values: torch.Tensor, before: Sequence[torch.Tensor], bits: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """A scale grows only by a power of two, which leaves every weight in its cell on a code, but the tiniest."""
        dtype, grid = before[0].dtype, from_scale(before[1])
        top, scales = torch.finfo(dtype).max, self._spread(before[1], values.shape)
        scaled = ScaledCodes(values, before[0].float(), scales, Grid.of(dtype), (-top, top), bits)
        needed = self._largest_in_each_cell(scaled.values.abs() * scaled.overflows) / top
        unit = torch.where(grid > 0, torch.frexp(grid).mantissa, 0.5)
        larger = unit * power_of_two_of_at_least(needed / unit)
        new_grid = to_scale(torch.where(needed > 0, larger, grid), before[1].dtype)
        return scaled.codes(self._spread(new_grid, values.shape)).to(dtype), new_grid

    def _largest_in_each_cell(self, values: torch.Tensor) -> torch.Tensor:
        cell = [min(size, n) for size, n in zip(self.cell, values.shape, strict=True)]
        return torch.nn.functional.max_pool2d(values[None], cell, ceil_mode=True)[0]


def scale_keys(key: str, infos: Mapping[str, Info]) -> list[str]:
    """The scales of a weight in FP8. DeepSeek's newest are beside it as `scale`."""
    if infos[key].dtype not in _FP8:
        return []
    candidates = (*(key + suffix for suffix in SCALE_SUFFIXES), f"{key.removesuffix('.weight')}.scale")
    return [candidate for candidate in candidates if candidate in infos]


def is_activation_scale(key: str) -> bool:
    """Whether this is a tensor that only a quantised model has, and that holds no weights."""
    return key.endswith(tuple(f"{before}{name}" for name in _OF_ACTIVATIONS for before in "._"))


def find_scales(key: str, infos: Mapping[str, Info], scheme: Scheme, stacked: bool, transposed: bool) -> Scales | None:
    """None for a plain floating-point matrix."""
    (dtype, held), keys = infos[key], scale_keys(key, infos)
    if dtype in dtypes.EPSILON and not any(key + suffix in infos for suffix in SCALE_SUFFIXES):
        return None
    if len(keys) != 1 or not ("float" in infos[keys[0]].dtype or infos[keys[0]].dtype == "uint8") or len(held) < 2:
        raise BaseModelError(f"the base's {key} is {dtype} with {len(keys)} scales, which no codec knows", WAY_OUT)
    (rows, columns), found = held[-2:], infos[keys[0]]
    shape = found.shape[1:] if stacked else found.shape
    shape = shape[::2] if len(shape) == 4 and shape[1::2] == (1, 1) else shape  # as ModelOpt has blocks
    sizes = [size for size in shape if size != 1]
    cells = [(block[1], block[0]) if transposed else block for block in scheme.blocks]
    fitting = [cell for cell in cells if shape == _grid(rows, columns, cell)]
    kind: Literal["block", "channel", "tensor"]
    if fitting or len(sizes) > 1 or (cells and sizes not in ([], [columns if transposed else rows])):
        kind, cell = "block", (fitting or cells or [(1, 1)])[0]
    elif sizes:
        kind, cell = "channel", (rows, 1) if transposed else (1, columns)
    else:
        kind, cell = "tensor", (rows, columns)
    grid = _grid(rows, columns, cell)
    fits = len(fitting) == 1 if kind == "block" else sizes in ([], [columns if transposed else rows])
    if not fits or (stacked and found.shape[:1] != held[:1]):
        raise BaseModelError(
            f"the base's {keys[0]} has shape {list(found.shape)}, but a scale for each {kind} of a weight held as "
            f"{[rows, columns]} needs {list(grid)}",
            "Block scales must be held the same way round as their weight. Check weight_block_size in config.json.",
        )
    parts = (Part(key, rows), Part(keys[0], grid[0], cell[0]))
    return Scales(parts, kind, cell, grid, scheme.powers_of_two or found.dtype in ("float8_e8m0fnu", "uint8"))


def _grid(rows: int, columns: int, cell: tuple[int, int]) -> tuple[int, int]:
    return -(-rows // cell[0]), -(-columns // cell[1])
