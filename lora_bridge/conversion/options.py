"""What a caller can state about a source, and ask of a target.

Each option is declared once, here. The functions' keywords, their checks, the command's flags and the help of both
all come from that declaration. None means that an option was not given.
"""

import math
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import NoneType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    NamedTuple,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeGuard,
    TypeVar,
    Union,
)

from ..adapter.adapter import ExpertPacking, LayerNumbering, Orientation, RowOrder
from ..common import dtypes, limits
from ..common.errors import Allowance, UsageError
from ..common.messages import option
from ..common.versions import parse_version

if TYPE_CHECKING:
    import torch


class ConfigObject(Protocol):
    """A config of transformers or of PEFT."""

    def to_dict(self) -> dict[str, Any]:
        """Its fields."""


class PeftModelLike(Protocol):
    """A `peft.PeftModel`, or a model of transformers after `add_adapter`, in any trainer's wrapper.

    Its active adapter is meant.
    """

    def named_modules(self) -> Iterable[tuple[str, Any]]:
        """As for any torch module."""


def unwrapped(model: Any) -> Any:
    """The model within DistributedDataParallel, DataParallel, FSDP's first wrapper and torch.compile's."""
    children = getattr(model, "_modules", {})
    inner = [children[name] for name in ("module", "_orig_mod", "_fsdp_wrapped_module") if name in children]
    return unwrapped(inner[0]) if inner and len(children) == 1 else model


def is_peft_model(source: object) -> TypeGuard[PeftModelLike]:
    """Whether this is a live model with an adapter of PEFT's, without importing PEFT."""
    model = unwrapped(source)
    return hasattr(model, "peft_config") and (
        hasattr(model, "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)
    )


def base_config_of(source: PeftModelLike) -> Any:
    """transformers' config of a live model."""
    model = unwrapped(source)
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).config


ConfigLike: TypeAlias = Mapping[str, Any] | ConfigObject
ModelLike: TypeAlias = str | os.PathLike[str] | ConfigLike  # a folder, a config.json, a hub id, or the config itself
DtypeName = Literal["float64", "float32", "bfloat16", "float16", "fp64", "fp32", "bf16", "fp16"]
DtypeLike: TypeAlias = Union[DtypeName, "torch.dtype"]
DeviceLike: TypeAlias = Union[str, "torch.device"]
ExpertFc2 = Literal["as-trained", "as-stored"]
ModelClass = Literal["multimodal", "text", "headless"]
Rounding = Literal["dithered", "nearest"]
_Group = TypeVar("_Group", bound=Mapping[str, object])


@dataclass(frozen=True)
class Option:
    """What an option's type does not say.

    Attributes:
        help: For the function's docstring and the command's help. Another option's name stands in backticks.
        expected: What a value must be, for the refusal of one that `accepts` does not.
        accepts: Tests a value, or each value of a list. A `Literal` type needs no test.
        metavar: What the command's help shows in the place of the value.
    """

    help: str
    expected: str = ""
    accepts: Callable[[Any], object] = lambda _: True
    metavar: str | None = None


def is_alpha(value: Any) -> bool:
    """Whether this can be one: a number that is neither 0 nor absurd."""
    return type(value) in (int, float) and 1e-30 < abs(value) < 1e30 and math.isfinite(value)


def _alpha(help: str) -> Option:
    return Option(help, "a number other than 0", is_alpha)


def _count(help: str, most: int = limits.SHARDS) -> Option:
    return Option(help, f"an int from 1 to {most}", lambda value: type(value) is int and 1 <= value <= most)


def _dtype(help: str) -> Option:
    return Option(help, "float64, float32, bfloat16 or float16", dtypes.parse, "DTYPE")


def _patterns(help: str) -> Option:
    return Option(help, "a list of patterns", lambda value: isinstance(value, str), "PATTERN")


def _release(help: str, example: str) -> Option:
    return Option(help.format(example), f"a release such as {example}", parse_version, "RELEASE")


def _share(help: str) -> Option:
    return Option(help, "above 0 and below 1", lambda value: type(value) in (int, float) and 0 < value < 1)


def _is_device(value: object) -> bool:
    return re.fullmatch(r"(cpu|cuda|xpu|mps)(:\d{1,4})?", str(value)) is not None


def _switch(help: str) -> Option:
    return Option(help, "True or False", lambda value: value in (True, False))


class SelectionOptions(TypedDict, total=False):
    """For taking only some of a source."""

    exclude: Annotated[
        Sequence[str] | None, _patterns("Leave out what has these dotted segments in its name. * and 0-11 work.")
    ]
    include: Annotated[Sequence[str] | None, _patterns("Leave out all that no such pattern names.")]


class SourceOptions(SelectionOptions, total=False):
    """For reading an adapter of any format."""

    model: Annotated[
        ModelLike | None,
        Option("The base model: a folder, a config or a hub id. By default, the adapter's own.", metavar="MODEL"),
    ]
    source_alpha: Annotated[float | None, _alpha("The alpha that training used, where the adapter does not record it.")]
    allow: Annotated[Sequence[Allowance] | None, Option("Override the refusals of this kind. Each names its kind.")]


class LayoutOptions(TypedDict, total=False):
    """For reading one file of whole tensors."""

    orientation: Annotated[
        Orientation | None, Option("How the factors of fused experts are oriented, if their shapes do not prove it.")
    ]
    packing: Annotated[
        ExpertPacking | None,
        Option("How the B of fused experts is packed: PEFT's is rank-major, and Unsloth's was by-expert."),
    ]
    row_order: Annotated[
        RowOrder | None,
        Option("The row order of gated queries and gpt-oss's experts, in a file that PEFT did not write."),
    ]


class CheckpointOptions(TypedDict, total=False):
    """For reading a Megatron checkpoint."""

    source_tp: Annotated[int | None, _count("The tensor parallel size that saved it, if its chunks were joined since.")]
    source_etp: Annotated[int | None, _count("The expert tensor parallel size that saved it, likewise.")]
    expert_fc2: Annotated[
        ExpertFc2 | None,
        Option("Whether an expert's second linear means what Bridge 0.8 computed with it (as-trained), or B·A."),
    ]
    layer_numbering: Annotated[
        LayerNumbering | None,
        Option("Whether a Megatron checkpoint counts attention and MLP as a layer each (hybrid)."),
    ]


class ReadOptions(SourceOptions, LayoutOptions, CheckpointOptions):
    """What a caller can state about a source."""


class RankOptions(TypedDict, total=False):
    """For choosing the rank of a result."""

    rank: Annotated[int | None, _count("Pad to this rank or, with `lossy`, lower it.", limits.RANK)]
    lossy: Annotated[bool | None, _switch("Allow a result that is not exact, and report its error.")]


class ValueOptions(RankOptions, total=False):
    """For writing any format."""

    alpha: Annotated[float | None, _alpha("Write this alpha, and fold the change of scale into B.")]
    dtype: Annotated[DtypeLike | None, _dtype("Cast to float64, float32, bfloat16 or float16.")]
    max_error: Annotated[
        float | None, _share("With `lossy`: take the least rank at which no module's relative error is larger.")
    ]


class ParallelOptions(TypedDict, total=False):
    """For writing a Megatron format."""

    tp: Annotated[int | None, _count("The tensor parallel size, for a Megatron format.")]
    ep: Annotated[int | None, _count("The expert parallel size, for a Megatron format.")]
    pp: Annotated[int | None, _count("The pipeline parallel size, for a Megatron format.")]
    etp: Annotated[int | None, _count("The expert tensor parallel size, for a Megatron format.")]


class PeftOptions(TypedDict, total=False):
    """For writing PEFT's format."""

    peft_version: Annotated[
        str | None, _release("Write the orientation that this release of PEFT reads, such as {}.", "0.18.1")
    ]
    transformers_version: Annotated[
        Literal[4, 5] | None, Option("4 writes a module for each expert, on models that had them. 5 fuses them.")
    ]
    model_class: Annotated[
        ModelClass | None, Option("The kind of transformers class that PEFT is to wrap. By default, the source's.")
    ]


class ReleaseOptions(TypedDict, total=False):
    """For naming the release of the tool that is to load a result."""

    bridge_version: Annotated[
        str | None,
        _release("The release of Megatron-Bridge, such as {}. By default, the installed or newest.", "0.8.0"),
    ]
    art_version: Annotated[
        str | None, _release("The release of ART, such as {}. By default, the installed or newest.", "0.5.23")
    ]
    vllm_version: Annotated[
        str | None, _release("The release of vLLM, such as {}. By default, the installed or newest.", "0.25.1")
    ]


class WriteOptions(ParallelOptions, ValueOptions, PeftOptions, ReleaseOptions, total=False):
    """What a caller can ask of a target."""

    layer_keys: Annotated[
        Literal["stacked", "separate"] | None,
        Option("Whether a Bridge checkpoint has one key for all layers. By default, if they are alike."),
    ]


class RoundingOptions(TypedDict, total=False):
    """For adding an update to weights."""

    rounding: Annotated[
        Rounding | None,
        Option("How merged weights are rounded. The default, dithered, keeps a small update on average."),
    ]


class DeviceOptions(TypedDict, total=False):
    """For choosing where weights are computed."""

    device: Annotated[
        DeviceLike | None,
        Option("Where to compute, such as cuda. By default, the CPU.", "cpu, cuda or the like", _is_device, "DEVICE"),
    ]


class ComputeOptions(DeviceOptions, total=False):
    """For a job that goes through a whole model."""

    jobs: Annotated[
        int | None, _count("How many threads work. By default, one for each core, within about 4 GB.", limits.JOBS)
    ]


class MergeOptions(RoundingOptions, ComputeOptions, total=False):
    """For writing a merged model."""

    dtype: Annotated[DtypeLike | None, _dtype("Write a model that is not quantised, in float32, bfloat16 or float16.")]
    lossy: Annotated[bool | None, _switch("Merge even where the noise of rounding drowns the update.")]


class PublishOptions(TypedDict, total=False):
    """For writing to the Hub."""

    public: Annotated[bool | None, _switch("Let everyone see a new repository at hf://. By default, it is private.")]


class OutputOptions(WriteOptions, RoundingOptions, PublishOptions, total=False):
    """For writing an adapter, and a new base for it."""

    merge_rest: Annotated[
        str | os.PathLike[str] | None,
        Option("Merge what a server or a trainer cannot apply into a new base in this folder.", metavar="FOLDER"),
    ]


class ConvertOptions(ReadOptions, OutputOptions):
    """For reading a source and writing a target."""


class ExtractOptions(OutputOptions, SelectionOptions, ComputeOptions):
    """For extracting an adapter. Three of the options for writing mean a little else there."""


_IN_EXTRACT = {
    "rank": "The rank of every pair. By default, 64.",
    "max_error": "In the place of `rank`: give each module the least rank at which its relative error is no larger.",
    "lossy": "Leave out what the target cannot hold, such as changed norms, and report what that costs.",
}


class Declaration(NamedTuple):
    """An option, with what its type says. `kind` is that of one value, and `str` if it may have several."""

    kind: Any
    is_list: bool
    option: Option

    @property
    def choices(self) -> tuple[object, ...]:
        """The values that it may have, if they are few."""
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    def accepts(self, value: object) -> bool:
        """Whether the option may have this value."""
        values = value if self.is_list else (value,)
        is_valid = self.choices.__contains__ if self.choices else self.option.accepts
        return isinstance(values, tuple) and all(map(is_valid, values))

    @property
    def expected(self) -> str:
        """What a value must be."""
        choices = list(map(str, self.choices))
        return self.option.expected or (f"a list of {', '.join(choices)}" if self.is_list else " or ".join(choices))


@cache
def declarations(group: type) -> dict[str, Declaration]:
    """A group's options, by their keywords."""
    found = {}
    for keyword, annotation in group.__annotations__.items():
        union, described = typing.get_args(annotation)
        if group is ExtractOptions:
            described = replace(described, help=_IN_EXTRACT.get(keyword, described.help))
        kinds = [kind for kind in typing.get_args(union) if kind is not NoneType]
        kind = kinds[0] if len(kinds) == 1 else str
        is_list = typing.get_origin(kind) is Sequence
        found[keyword] = Declaration(typing.get_args(kind)[0] if is_list else kind, is_list, described)
    return found


def pick(group: type[_Group], keywords: Mapping[str, object]) -> _Group:
    """Those of a caller's keywords that are in this group and have a value. It raises if one is wrong."""
    picked = {}
    for keyword, declaration in declarations(group).items():
        value = keywords.get(keyword)
        if value is None:
            continue
        if declaration.is_list and isinstance(value, Iterable):  # a generator would be empty for a second adapter
            value = (value,) if isinstance(value, str) else tuple(value)
        if not declaration.accepts(value):
            raise UsageError(f"{option(keyword)} must be {declaration.expected}, not {value!r}")
        picked[keyword] = value
    return typing.cast(_Group, picked)


def without(options: _Group, *keywords: str) -> _Group:
    """The options, as if these had not been given."""
    return typing.cast(_Group, {keyword: value for keyword, value in options.items() if keyword not in keywords})


def rounding_of(options: RoundingOptions) -> Rounding:
    """The one that is asked for, or the default."""
    return options.get("rounding") or "dithered"


def must_keep_update(options: MergeOptions) -> bool:
    """Whether a merge that loses the update is refused. Rounding to the nearest asks for one that may."""
    return rounding_of(options) == "dithered" and not options.get("lossy")


def device_of(options: DeviceOptions) -> "torch.device":
    """It raises if this machine has none such. Under torchrun, each rank takes its own GPU."""
    import torch

    device = torch.device(options.get("device") or "cpu")
    count = 1 if device.type == "cpu" else torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        raise UsageError(f"torch finds no device {device} here", f"Leave out {option('device')}, for the CPU.")
    is_open = device.index is None and device.type != "cpu"
    return torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)) % count) if is_open else device
