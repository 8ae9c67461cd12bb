"""FP8 weights. Block scales follow their weight's orientation; per-channel scales always follow the outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..common import dtypes
from ..common.lazy import torch
from ..errors import LoraBridgeError
from ..models.quantisation import quantisation_method, quantisation_settings
from ..storage.tensors import Info
from .matrices import Matrix

SCALE_SUFFIXES = ("_scale_inv", "_scale")
_WAY_OUT = "Merge into the unquantised model, and quantise the result."


@dataclass(frozen=True)
class Scheme:
    """What a config says of its FP8 scales. `block` is the outputs and inputs that share one."""

    block: tuple[int, int] | None = None
    powers_of_two: bool = False


def scheme_of(config: Mapping[str, Any]) -> Scheme:
    """Raises for any quantisation but FP8."""
    method, settings = quantisation_method(config), quantisation_settings(config)
    if method is None:
        return Scheme()
    blocks = [settings.get("weight_block_size")]
    if (
        method == "compressed-tensors"
        and settings.get("format") == "float-quantized"
        and not settings.get("transform_config")
    ):
        try:
            blocks = [group["weights"].get("block_structure") for group in settings["config_groups"].values()] or [None]
        except (AttributeError, KeyError, TypeError):
            raise LoraBridgeError("the base's quantization_config has no readable config_groups") from None
    elif method not in ("fp8", "fbgemm_fp8"):
        raise LoraBridgeError(f"the base is quantised with {method}, and only FP8 can be merged into", _WAY_OUT)
    block = blocks[0]
    valid = isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    if any(other != block for other in blocks) or not (valid or block is None):
        raise LoraBridgeError(f"the base's FP8 block size is {blocks}, but must be one pair of whole numbers")
    return Scheme((block[0], block[1]) if block else None, settings.get("scale_fmt") == "ue8m0")


@dataclass(frozen=True)
class Scales:
    """One matrix's scales, as a grid over the weight as it is held.

    Attributes:
        key: Their tensor.
        kind: What has a scale of its own.
        cell: The rows and columns of the weight that share one.
        grid: How many cells there are, down and across.
        powers_of_two: The config or the dtype says that they must be.
    """

    key: str
    kind: Literal["block", "channel", "tensor"]
    cell: tuple[int, int]
    grid: tuple[int, int]
    powers_of_two: bool

    def parts_have_their_own(self, matrix: Matrix) -> bool:
        """Whether no scale is for rows of both gate and up."""
        parts, rows_in_a_cell = len(matrix.layout.parts), self.cell[1 if matrix.transposed else 0]
        return parts == 1 or (matrix.layout.repeats == 1 and matrix.layout.rows // parts % rows_in_a_cell == 0)

    def spread(self, grid: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """A scale for each element. Cells at the edges may be cut short."""
        rows, columns = (torch.arange(n, device=grid.device) // size for n, size in zip(shape, self.cell, strict=True))
        return grid.float()[:, columns][rows]

    def requantise(
        self, values: torch.Tensor, grid: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A cell keeps its scale while its values fit. A new one would round every weight in it afresh."""
        top = torch.finfo(dtype).max
        cell = [min(size, n) for size, n in zip(self.cell, values.shape, strict=True)]
        peaks = torch.nn.functional.max_pool2d(values.abs()[None], cell, ceil_mode=True)[0]
        needed = peaks / top
        mantissa, _ = torch.frexp(needed)
        # Kernels may rely on powers of two, and not every config says that it has them.
        was_power_of_two = (torch.frexp(grid.float()).mantissa == 0.5) | self.powers_of_two
        needed = torch.where(was_power_of_two & (mantissa > 0.5), needed / mantissa, needed)
        grid = torch.where(peaks > grid.float() * top, needed, grid.float()).to(grid.dtype)
        scales = self.spread(grid, values.shape)
        return torch.where(scales == 0, 0, values / scales).clamp_(-top, top).to(dtype), grid


def find_scales(matrix: Matrix, infos: Mapping[str, Info], scheme: Scheme) -> Scales | None:
    """None for a plain floating-point matrix."""
    dtype = infos[matrix.key].dtype
    keys = [matrix.key + suffix for suffix in SCALE_SUFFIXES if matrix.key + suffix in infos]
    if dtype in dtypes.EPSILON and not keys:
        return None
    if dtype not in ("float8_e4m3fn", "float8_e5m2") or len(keys) != 1 or "float" not in infos[keys[0]].dtype:
        raise LoraBridgeError(f"the base's {matrix.key} is {dtype} with {len(keys)} scales, which is not FP8", _WAY_OUT)
    (rows, columns), found = matrix.shape, infos[keys[0]]
    shape = found.shape[1:] if matrix.stacked else found.shape
    sizes = [size for size in shape if size != 1]
    kind: Literal["block", "channel", "tensor"]
    if scheme.block:
        kind, cell = "block", (scheme.block[1], scheme.block[0]) if matrix.transposed else scheme.block
    elif sizes:
        kind, cell = "channel", (rows, 1) if matrix.transposed else (1, columns)
    else:
        kind, cell = "tensor", (rows, columns)
    grid = (-(-rows // cell[0]), -(-columns // cell[1]))
    fits = shape == grid if kind == "block" else sizes in ([], [matrix.layout.rows])
    if not fits or (matrix.stacked and found.shape[:1] != (matrix.site.experts,)):
        raise LoraBridgeError(
            f"the base's {keys[0]} has shape {list(found.shape)}, but a scale for each {kind} of a weight held as "
            f"{list(matrix.shape)} needs {list(grid)}",
            "Block scales must be held the same way round as their weight. Check weight_block_size in config.json.",
        )
    return Scales(keys[0], kind, cell, grid, scheme.powers_of_two or found.dtype == "float8_e8m0fnu")
