"""Flags that are passed on to the library. Each is its keyword of the same name."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

import typer

from ..common.spelling import flag
from ..conversion.options import CHOICES
from ..errors import ALLOWANCES

_METAVARS = {"model": "MODEL", "exclude": "PATTERN", "include": "PATTERN", "dtype": "DTYPE"}
_METAVARS |= dict.fromkeys(("peft_version", "bridge_version", "art_version", "vllm_version"), "RELEASE")


@dataclass(frozen=True)
class Flag:
    """A flag of type `kind`, which the help shows under `panel`. With `choices`, typer checks and completes it."""

    keyword: str
    kind: Any
    help: str
    panel: str | None = None
    choices: Sequence[object] = ()
    required: bool = False
    metavar: str | None = None

    def as_parameter(self) -> inspect.Parameter:
        """The flag as a parameter, which is how typer wants to find it."""
        members = {str(choice): str(choice) for choice in self.choices}
        kind: Any = Enum(self.keyword, members, type=str) if members else self.kind
        if members and self.kind == list[str]:
            kind = list[kind]
        option = typer.Option(
            flag(self.keyword), help=self.help, metavar=self.metavar, rich_help_panel=self.panel, show_default=False
        )
        return inspect.Parameter(
            self.keyword,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if self.required else None,
            annotation=Annotated[kind if self.required else kind | None, option],
        )


def _panel(title: str, **flags: tuple[Any, str]) -> list[Flag]:
    return [
        Flag(
            keyword, kind, text, title, CHOICES.get(keyword, ()) if kind is str else (), metavar=_METAVARS.get(keyword)
        )
        for keyword, (kind, text) in flags.items()
    ]


READING = _panel(
    "Reading",
    model=(str, "The base model: a folder, a config.json or a hub id. By default, the one that the adapter names."),
    exclude=(list[str], "Leave out what has these dotted segments in its name. Repeatable; * and 0-11 work."),
    include=(list[str], "Leave out all that no such pattern names. Repeatable."),
    orientation=(str, "How the factors of fused experts are oriented, if their shapes do not prove it."),
    packing=(str, "How the B of fused experts is packed: PEFT's is rank-major, and Unsloth's was by-expert."),
    row_order=(str, "The row order of gated queries and gpt-oss's experts, in a file that PEFT did not write."),
    source_alpha=(float, "The alpha that training used, where the adapter does not record it."),
    source_tp=(int, "The tensor parallel size that saved a Bridge checkpoint."),
    source_etp=(int, "The expert tensor parallel size that saved a Bridge checkpoint."),
    expert_fc2=(str, "Whether an expert's second linear means what Bridge 0.8 computed with it, or B·A."),
    layer_numbering=(str, "Whether a Megatron checkpoint counts attention and MLP as a layer each (hybrid)."),
)
READING.append(Flag("allow", list[str], "Override the refusals of this kind. Repeatable.", "Reading", ALLOWANCES))
WRITING = _panel(
    "Writing",
    tp=(int, "Tensor parallel size, for a Megatron format."),
    ep=(int, "Expert parallel size, for a Megatron format."),
    pp=(int, "Pipeline parallel size, for a Megatron format."),
    etp=(int, "Expert tensor parallel size, for a Megatron format."),
    rank=(int, "Pad to this rank or, with --lossy, lower it."),
    alpha=(float, "Write this alpha, and fold the change of scale into B."),
    dtype=(str, "Cast to float64, float32, bfloat16 or float16."),
    lossy=(bool, "Allow a --rank that is too low to be exact, and report the error."),
    max_error=(float, "With --lossy: take the least rank at which no module's relative error is larger."),
    peft_version=(str, "Write the orientation that this PEFT release reads, such as 0.18.1."),
    transformers_version=(int, "4 writes a module per expert, for models that had them. 5 fuses them."),
    model_class=(str, "The kind of transformers class that PEFT is to wrap. By default, the source's."),
    layer_keys=(str, "Whether a Bridge checkpoint has one key for all layers. By default, if they are alike."),
)
MERGE_REST = Flag(
    "merge_rest",
    str,
    "Merge what a server or a trainer cannot apply into a new base there.",
    "Writing",
    metavar="FOLDER",
)
MERGED_DTYPE = Flag(
    "dtype", str, "Write a model that is not quantised, in float32, bfloat16 or float16.", metavar="DTYPE"
)
ROUNDING = Flag(
    "rounding", str, "How merged weights are rounded. Dithered keeps a small update.", choices=CHOICES["rounding"]
)
NOISY = Flag("lossy", bool, "Merge even where rounding's noise drowns the update.")
JOBS = Flag("jobs", int, "How many threads work. By default, one for each core, within about 4 GB.")
RELEASES = _panel(
    "The other tool's release",
    bridge_version=(
        str,
        "The Megatron-Bridge release that is to load it, such as 0.8.0. By default, the installed one.",
    ),
    art_version=(str, "The ART release that is to load it, such as 0.5.23. By default, the installed one."),
    vllm_version=(str, "The vLLM release that is to serve it, such as 0.25.1. By default, the installed one."),
)


def with_flags(command: Callable[..., None], *flags: Flag) -> Callable[..., None]:
    """The command, with these flags in place of its `**options`. It gets those that were given, as plain values."""

    def run(**arguments: Any) -> None:
        for keyword in (own.keyword for own in flags):
            value = arguments.pop(keyword)
            if value not in (None, [], ()):
                arguments[keyword] = list(map(_plain, value)) if isinstance(value, list | tuple) else _plain(value)
        command(**arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    parameters = [*own, *(one.as_parameter() for one in flags)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__doc__ = command.__doc__
    return run


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value
