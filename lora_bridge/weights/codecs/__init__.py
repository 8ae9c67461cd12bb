"""Quantised weights: how a model says that it holds them, and what decodes and encodes one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ...architectures.config import quantisation_method, quantisation_settings
from ...common.errors import BaseModelError, LoraBridgeError
from ...common.lazy import torch
from ..rounding import to_dtype

WAY_OUT = "Merge into the unquantised model, and quantise the result."


class Part(NamedTuple):
    """One of the tensors that hold a matrix, seen as rows of which each stands for `height` rows of the matrix."""

    key: str
    rows: int
    height: int = 1


class Codec(Protocol):
    """Between a band of a matrix's rows and the same band of each of its parts."""

    @property
    def parts(self) -> Sequence[Part]:
        """The weight first, and then its scales."""

    def decode(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The values, in float32 or wider."""

    def encode(
        self, values: torch.Tensor, before: Sequence[torch.Tensor], bits: torch.Tensor | None
    ) -> Sequence[torch.Tensor]:
        """The parts for these values: dithered by these random bits, or else the nearest.

        A scale stays as it was `before` wherever the values still fit.
        """


@dataclass(frozen=True)
class Plain:
    """Floating-point values, which are written in `dtype`."""

    parts: Sequence[Part]
    dtype: torch.dtype

    def decode(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """They may be the part itself."""
        return parts[0].to(torch.promote_types(parts[0].dtype, torch.float32))

    def encode(
        self, values: torch.Tensor, before: Sequence[torch.Tensor], bits: torch.Tensor | None
    ) -> Sequence[torch.Tensor]:
        """Rounded once."""
        return [to_dtype(values, self.dtype, bits)]


_EXPONENT_BIAS = 127


def from_scale(stored: torch.Tensor) -> torch.Tensor:
    """The values, in float32."""
    return torch.exp2(stored.float() - _EXPONENT_BIAS) if stored.dtype == torch.uint8 else stored.float()


def to_scale(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `from_scale`, for values that the format has."""
    if dtype == torch.uint8:
        return (torch.frexp(values).exponent - 1 + _EXPONENT_BIAS).clamp(0, 2 * _EXPONENT_BIAS).to(dtype)
    return values.to(dtype)


def scale_of_at_least(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Stored scales that are these or a little more, as far as the format goes."""
    if dtype == torch.uint8:
        return to_scale(torch.where(torch.frexp(values).mantissa > 0.5, 2 * values, values), dtype)
    limits = torch.finfo(dtype)
    return (values * (1 + limits.eps / 2)).clamp(max=limits.max).to(dtype)


def power_of_two_of_at_least(values: torch.Tensor) -> torch.Tensor:
    """The least that is no smaller than each of these positive values."""
    mantissa = torch.frexp(values).mantissa
    return torch.where(mantissa > 0.5, values / mantissa, values)


_DECODED = (
    "bitsandbytes",
    "fp8",
    "fbgemm_fp8",
    "mxfp8",
    "mxfp4",
    "compressed-tensors",
    "modelopt",
    "modelopt_fp8",
    "modelopt_fp4",
    "quark",
)
# Where these leave a tensor unquantised, it is as in the model that was trained. Others rescale or rotate it.
_LEAVE_THE_REST = ("gptq", "hqq", "quanto", "torchao", "eetq")
_MODELOPT_BLOCK = (128, 128)


@dataclass(frozen=True)
class Scheme:
    """A base's quantisation.

    Attributes:
        blocks: For FP8: the outputs and inputs that may share a scale. Different modules may have different ones.
        powers_of_two: FP8 scales must be those.
        integer_bits: Of packed integers, if the config gives one width for all.
        undecoded: The method, if no codec knows it.
    """

    blocks: tuple[tuple[int, int], ...] = ()
    powers_of_two: bool = False
    integer_bits: int | None = None
    undecoded: str | None = None

    def refusal(self, key: str) -> LoraBridgeError:
        """The error for a tensor that must be decoded, and cannot be."""
        advice = "Pass the unquantised model, which an adapter from a quantised one fits too, and quantise the result."
        return BaseModelError(f"the base's {key} is quantised with {self.undecoded}, which cannot be decoded", advice)


def scheme_of(config: Mapping[str, Any]) -> Scheme:
    """Raises if the quantisation may have changed even the tensors that it left as floats."""
    method, settings = quantisation_method(config), quantisation_settings(config)
    if method is None or method in _LEAVE_THE_REST:
        return Scheme(undecoded=method)
    if method not in _DECODED or settings.get("transform_config"):
        raise BaseModelError(f"the base is quantised with {method}, which may have rescaled its weights", WAY_OUT)
    groups = _weight_groups(settings)
    blocks = list(_blocks(method, settings, groups))
    if not all(
        isinstance(b, list | tuple) and len(b) == 2 and all(type(n) is int and n > 0 for n in b) for b in blocks
    ):
        raise BaseModelError(f"the base's FP8 block size is {blocks}, but must be a pair of whole numbers")
    bits = {str(group.get("num_bits")) for group in groups if group.get("type") == "int"}
    return Scheme(
        blocks=tuple(dict.fromkeys((outputs, inputs) for outputs, inputs in blocks)),
        powers_of_two=settings.get("scale_fmt") == "ue8m0",
        integer_bits=int(bits.pop()) if bits in ({"4"}, {"8"}) else None,
    )


def _weight_groups(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """compressed-tensors', which ModelOpt writes too."""
    groups = settings.get("config_groups") or {}
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise BaseModelError("the base's quantization_config has no readable config_groups")
    return [group["weights"] for group in groups.values() if isinstance(group.get("weights"), dict)]


def _blocks(method: str, settings: Mapping[str, Any], groups: list[Mapping[str, Any]]) -> Iterator[Any]:
    if block := settings.get("weight_block_size"):
        yield block
    elif method == "mxfp8":
        yield 1, 32
    elif settings.get("quant_algo") == "FP8_PB_WO":
        yield _MODELOPT_BLOCK
    for group in (group for group in groups if group.get("type", "float") == "float" and group.get("num_bits") != 4):
        if block := group.get("block_structure"):
            yield block
        elif size := group.get("group_size"):
            yield 1, size
