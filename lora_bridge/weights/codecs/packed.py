"""Weights of a few bits, packed along the inputs, with a scale for each group: MXFP4, NVFP4 and integers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einops import rearrange

from ...common.errors import BaseModelError
from ...common.lazy import torch
from ...storage.tensors import Info, Tensors
from ..rounding import Grid, ScaledCodes
from . import WAY_OUT, Part, Scheme, from_scale, scale_of_at_least

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
_FP4_GRID = Grid(mantissa_bits=1, least_normal=1.0)


class _Spelling(NamedTuple):
    """The endings of a packed weight's keys, in place of the plain key's `ending`."""

    ending: str
    codes: str
    scales: str
    factor: str = ""  # of all the scales
    divisor: str = ""
    others: tuple[str, ...] = ()


_GPT_OSS = _Spelling("", "_blocks", "_scales")
_COMPRESSED = _Spelling(".weight", ".weight_packed", ".weight_scale", "", ".weight_global_scale", (".weight_shape",))
_MODELOPT = _Spelling(".weight", ".weight", ".weight_scale", ".weight_scale_2")
_CHANGES_THE_MEANING = (".weight_zero_point", ".weight_g_idx", ".pre_quant_scale")


@dataclass(frozen=True)
class PackedWeight:
    """The tensors of one packed weight, from headers alone.

    Attributes:
        stem: What their keys begin with.
        spelling: What they end with.
        keys: Those that are there.
        bits: Of each code.
        is_integer: The codes are whole numbers, and not FP4.
        shape: Of the plain weight. gpt-oss's is `[experts, in, out]`, though its codes are by output.
    """

    stem: str
    spelling: _Spelling
    keys: tuple[str, ...]
    bits: int
    is_integer: bool
    shape: tuple[int, ...]

    def codec(self, tensors: Tensors) -> Packed:
        """Raises if the scales do not fit."""
        codes, scales = (self.stem + ending for ending in (self.spelling.codes, self.spelling.scales))
        transposed, found = self.spelling is _GPT_OSS, tensors.infos[scales].shape
        *experts, outputs, inputs = (self.shape[0], self.shape[2], self.shape[1]) if transposed else self.shape
        if (
            len(found) != len(self.shape)
            or list(found[:-1]) != [*experts, outputs]
            or inputs % (found[-1] or inputs + 1)
        ):
            raise BaseModelError(f"the base's {scales} has shape {list(found)}, which does not fit {codes}", WAY_OUT)
        for key in (self.stem + ending for ending in _CHANGES_THE_MEANING if self.stem + ending in tensors.infos):
            raise BaseModelError(f"the base has {key}, and only symmetric groups in order can be decoded", WAY_OUT)

        def constant(ending: str) -> torch.Tensor:
            is_there = ending and self.stem + ending in self.keys
            return (
                tensors.read(self.stem + ending).float().flatten() if is_there else torch.ones(1, dtype=torch.float32)
            )

        factor, divisor = constant(self.spelling.factor), constant(self.spelling.divisor)
        rows, height = (1, inputs) if transposed else (outputs, 1)
        return Packed(
            [Part(codes, rows, height), Part(scales, rows, height)],
            self,
            inputs // found[-1],
            lambda scale: scale * factor.to(scale.device) / divisor.to(scale.device),
        )


def find_packed(infos: Mapping[str, Info], scheme: Scheme) -> dict[str, PackedWeight]:
    """By the key that each has in a plain model."""
    found = {}
    for key, (dtype, shape) in infos.items():
        for spelling in (_GPT_OSS, _COMPRESSED, _MODELOPT) if dtype in ("uint8", "int32") else ():
            stem = key.removesuffix(spelling.codes)
            needed = (spelling.scales, spelling.factor or spelling.scales)
            bits = 4 if dtype == "uint8" else scheme.integer_bits
            if stem == key or not bits or any(stem + ending not in infos for ending in needed):
                continue
            if len(shape) != (4 if spelling is _GPT_OSS else 2):
                continue
            last = shape[-1] * (8 if dtype == "uint8" else 32) // bits
            plain = (shape[0], shape[2] * last, shape[1]) if spelling is _GPT_OSS else (shape[0], last)
            endings = (spelling.codes, spelling.scales, spelling.factor, spelling.divisor, *spelling.others)
            keys = tuple(stem + ending for ending in endings if ending and stem + ending in infos)
            found[stem + spelling.ending] = PackedWeight(stem, spelling, keys, bits, dtype == "int32", plain)
    return found


@dataclass(frozen=True)
class Packed:
    """The codec of a packed weight. `in_full` applies the constant that all its scales share."""

    parts: Sequence[Part]
    weight: PackedWeight
    group: int
    in_full: Callable[[torch.Tensor], torch.Tensor]

    def decode(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The values, in float32."""
        words, scales = parts
        return self._as_held(self._values(self._unpacked(words)).mul_(self._steps(scales)))

    def encode(
        self, values: torch.Tensor, before: Sequence[torch.Tensor], bits: torch.Tensor | None
    ) -> Sequence[torch.Tensor]:
        """A group keeps its scale where it can: a new one rounds every weight in it afresh."""
        (words, scales), groups = before, self._by_group(values.float())
        if bits is None:
            codes, scales = self._nearest(groups, scales)
        else:
            codes, scales = self._dithered(groups, words, scales, self._by_group(bits))
        codes = codes.to(words.dtype).view(*words.shape, -1)
        return [(codes << self._shifts(words)).sum(-1, dtype=words.dtype), scales]

    def _nearest(self, groups: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes and the scales. A group gets a larger scale only if that is nearer."""
        larger, tries = self._scales_for(groups, scales), []
        for steps in (self._steps(scales), self._steps(larger)):
            codes = self._codes((groups / steps).nan_to_num_(0, 0, 0))
            tries.append((codes, self._values(codes).mul_(steps).sub_(groups).square_().sum(1)))
        (kept, kept_gap), (moved, moved_gap) = tries
        keeps = kept_gap <= moved_gap
        return torch.where(keeps[:, None], kept, moved), _chosen(keeps, scales, larger)

    def _dithered(
        self, groups: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, bits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes and the scales."""
        levels, width = self._levels(groups.device), self.weight.bits
        grid = Grid(width, 2.0**width) if self.weight.is_integer else _FP4_GRID
        limits = float(levels.min()), float(levels.max())
        scaled = ScaledCodes(groups, self._values(self._unpacked(words)), self._steps(scales), grid, limits, bits)
        scales = _chosen(~scaled.overflows.any(1), scales, self._scales_for(scaled.values, scales))
        return self._codes(scaled.codes(self._steps(scales))), scales

    def _scales_for(self, groups: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Scales under which every value fits, and that are no smaller than these."""
        needed = groups.abs().amax(1) / self._levels(groups.device).max() / self.in_full(groups.new_ones(1))
        return scale_of_at_least(torch.maximum(needed, from_scale(scales).flatten().abs()), scales.dtype)

    def _unpacked(self, words: torch.Tensor) -> torch.Tensor:
        """The codes, by group. The first of a word is in its lowest bits."""
        codes: torch.Tensor = (words[..., None] >> self._shifts(words)) & (2**self.weight.bits - 1)
        return codes.view(-1, self.group)

    def _values(self, codes: torch.Tensor) -> torch.Tensor:
        return self._levels(codes.device).index_select(0, codes.flatten().int()).view_as(codes)

    def _codes(self, ratios: torch.Tensor) -> torch.Tensor:
        """Those whose values are nearest."""
        levels = self._levels(ratios.device)
        if self.weight.is_integer:
            return ratios.round_().sub_(levels[0]).clamp_(0, len(levels) - 1).int()
        between = (levels[1 : len(_FP4)] + levels[: len(_FP4) - 1]) / 2
        return torch.bucketize(ratios.abs(), between, out_int32=True).add_(ratios.signbit(), alpha=len(_FP4))

    def _levels(self, device: torch.device) -> torch.Tensor:
        half = 2 ** (self.weight.bits - 1)
        levels = range(-half, half) if self.weight.is_integer else (*_FP4, *(-level for level in _FP4))
        return torch.tensor(levels, dtype=torch.float32, device=device)

    def _shifts(self, words: torch.Tensor) -> torch.Tensor:
        return torch.arange(0, 8 * words.element_size(), self.weight.bits, dtype=words.dtype, device=words.device)

    def _steps(self, scales: torch.Tensor) -> torch.Tensor:
        return self.in_full(from_scale(scales).reshape(-1, 1))

    def _by_group(self, values: torch.Tensor) -> torch.Tensor:
        return (values.T if self.weight.spelling is _GPT_OSS else values).reshape(-1, self.group).contiguous()

    def _as_held(self, groups: torch.Tensor) -> torch.Tensor:
        held = "(n group) out" if self.weight.spelling is _GPT_OSS else "out (n group)"
        return rearrange(groups, f"(out n) group -> {held}", n=self.weight.shape[1] // self.group)


def _chosen(keeps: torch.Tensor, scales: torch.Tensor, larger: torch.Tensor) -> torch.Tensor:
    return torch.where(keeps, scales.flatten().float(), larger.float()).to(scales.dtype).view(scales.shape)
