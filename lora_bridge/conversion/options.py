"""What a caller can state about a source, and ask of a target. Each keyword is a flag of the command as well."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, get_args

from ..adapter.adapter import ExpertPacking, LayerNumbering, Orientation, RowOrder
from ..common import dtypes, limits
from ..common.spelling import option
from ..common.versions import parse_version
from ..errors import ALLOWANCES, Allowance, LoraBridgeError

if TYPE_CHECKING:
    import torch


class ConfigObject(Protocol):
    """A config of transformers or of PEFT."""

    def to_dict(self) -> dict[str, Any]:
        """Its fields."""


ConfigLike: TypeAlias = Mapping[str, Any] | ConfigObject
ModelLike: TypeAlias = str | os.PathLike[str] | ConfigLike  # a folder, a config.json, a hub id, or the config itself
DtypeName = Literal["float64", "float32", "bfloat16", "float16", "fp64", "fp32", "bf16", "fp16"]
ExpertFc2 = Literal["as-trained", "as-stored"]
LayerKeys = Literal["stacked", "separate"]
TransformersVersion = Literal[4, 5]
ModelClass = Literal["multimodal", "text", "headless"]
Rounding = Literal["dithered", "nearest"]

CHOICES: Mapping[str, tuple[object, ...]] = {
    "orientation": get_args(Orientation),
    "packing": get_args(ExpertPacking),
    "row_order": get_args(RowOrder),
    "expert_fc2": get_args(ExpertFc2),
    "layer_numbering": get_args(LayerNumbering),
    "transformers_version": get_args(TransformersVersion),
    "layer_keys": get_args(LayerKeys),
    "model_class": get_args(ModelClass),
    "rounding": get_args(Rounding),
}
LAYOUT_OPTIONS = ("orientation", "packing", "row_order")  # for one file of whole tensors
CHECKPOINT_OPTIONS = ("source_tp", "source_etp", "expert_fc2", "layer_numbering")  # for a distributed checkpoint
_LISTS = ("exclude", "include", "allow")
_PARALLEL_SIZES = ("tp", "ep", "pp", "etp", "source_tp", "source_etp")
_RELEASES = {"bridge_version": "0.8.0", "art_version": "0.5.23", "vllm_version": "0.36.0"}


@dataclass(frozen=True)
class _Options:
    """Keywords of the public functions, checked. None means that one was not given."""

    @classmethod
    def pick(cls, keywords: Mapping[str, Any]) -> Self:
        """Pick these options out of a function's arguments, which need not have them all."""
        return cls(
            **{field.name: keywords[field.name] for field in fields(cls) if keywords.get(field.name) is not None}
        )

    def given(self) -> dict[str, Any]:
        """The options that have a value."""
        return {keyword: value for keyword, value in vars(self).items() if value is not None}

    def __post_init__(self) -> None:
        for keyword, value in self.given().items():
            if expected := _expectation(keyword, value):
                raise LoraBridgeError(f"{option(keyword)} must be {expected}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(_Options):
    """What a caller can state about a source. `open_adapter` describes each."""

    model: ModelLike | None = None
    exclude: Sequence[str] | None = None
    include: Sequence[str] | None = None
    orientation: Orientation | None = None
    packing: ExpertPacking | None = None
    row_order: RowOrder | None = None
    source_alpha: float | None = None
    source_tp: int | None = None
    source_etp: int | None = None
    expert_fc2: ExpertFc2 | None = None
    layer_numbering: LayerNumbering | None = None
    allow: Sequence[Allowance] | None = None

    def __post_init__(self) -> None:
        for keyword in _LISTS:
            if isinstance(given := getattr(self, keyword), Iterable):  # a generator would be empty for a second adapter
                object.__setattr__(self, keyword, (given,) if isinstance(given, str) else (*given,))
        super().__post_init__()


# `load_into_megatron` and `WeightStream` take an adapter and its model, and none of these.
OPEN_ADAPTER_OPTIONS = tuple(field.name for field in fields(ReadOptions) if field.name != "model")


@dataclass(frozen=True, kw_only=True)
class WriteOptions(_Options):
    """What a caller can ask of a target. `convert` describes each."""

    tp: int | None = None
    ep: int | None = None
    pp: int | None = None
    etp: int | None = None
    rank: int | None = None
    alpha: float | None = None
    dtype: DtypeName | torch.dtype | None = None
    lossy: bool | None = None
    max_error: float | None = None
    peft_version: str | None = None
    transformers_version: TransformersVersion | None = None
    model_class: ModelClass | None = None
    layer_keys: LayerKeys | None = None
    bridge_version: str | None = None
    art_version: str | None = None
    vllm_version: str | None = None


@dataclass(frozen=True, kw_only=True)
class MergeOptions(_Options):
    """How an update is added to weights. `merge` describes each."""

    rounding: Rounding = "dithered"
    dtype: DtypeName | torch.dtype | None = None
    lossy: bool | None = None

    @property
    def must_keep_update(self) -> bool:
        """Whether a result that loses the update is refused. Rounding to the nearest asks for one that may."""
        return self.rounding == "dithered" and not self.lossy


def is_alpha(value: Any) -> bool:
    """Whether this can be one: a number that is neither 0 nor absurd."""
    return type(value) in (int, float) and 1e-30 < abs(value) < 1e30 and math.isfinite(value)


def _expectation(keyword: str, value: Any) -> str | None:
    """What the value should have been, if it is wrong."""
    if keyword in CHOICES and value not in CHOICES[keyword]:
        return " or ".join(map(str, CHOICES[keyword]))
    if keyword == "rank" or keyword in _PARALLEL_SIZES:
        most = limits.RANK if keyword == "rank" else limits.SHARDS
        return None if type(value) is int and 1 <= value <= most else f"an int from 1 to {most}"
    if keyword in ("alpha", "source_alpha") and not is_alpha(value):
        return "a number other than 0"
    if keyword in _RELEASES and not parse_version(value):
        return f"a release such as {_RELEASES[keyword]}"
    if keyword == "max_error" and not (type(value) in (int, float) and 0 < value < 1):
        return "above 0 and below 1"
    if keyword == "lossy" and value not in (True, False):
        return "True or False"
    if keyword == "allow" and not (isinstance(value, tuple) and all(kind in ALLOWANCES for kind in value)):
        return f"a list of {', '.join(ALLOWANCES)}"
    if keyword in _LISTS and not (isinstance(value, tuple) and all(isinstance(pattern, str) for pattern in value)):
        return "a list of patterns"
    if keyword == "dtype" and not dtypes.parse(value):
        return "float64, float32, bfloat16 or float16"
    return None
