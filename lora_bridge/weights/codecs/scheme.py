"""What a base's config says of its quantisation, in each publisher's spelling. The tensors say the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import LoraBridgeError
from ...models.quantisation import quantisation_method, quantisation_settings
from .codec import WAY_OUT

_DECODED = (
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
_LEAVE_THE_REST = ("bitsandbytes", "gptq", "hqq", "quanto", "torchao", "eetq")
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
        return LoraBridgeError(f"the base's {key} is quantised with {self.undecoded}, which cannot be decoded", advice)


def scheme_of(config: Mapping[str, Any]) -> Scheme:
    """Raises if the quantisation may have changed even the tensors that it left as floats."""
    method, settings = quantisation_method(config), quantisation_settings(config)
    if method is None or method in _LEAVE_THE_REST:
        return Scheme(undecoded=method)
    if method not in _DECODED or settings.get("transform_config"):
        raise LoraBridgeError(f"the base is quantised with {method}, which may have rescaled its weights", WAY_OUT)
    groups = _weight_groups(settings)
    blocks = list(_blocks(method, settings, groups))
    if not all(
        isinstance(b, list | tuple) and len(b) == 2 and all(type(n) is int and n > 0 for n in b) for b in blocks
    ):
        raise LoraBridgeError(f"the base's FP8 block size is {blocks}, but must be a pair of whole numbers")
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
        raise LoraBridgeError("the base's quantization_config has no readable config_groups")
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
