"""Flags that several commands share. Each is the library's keyword of the same name."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Annotated, Any, TypeVar

import typer

from ..formats.options import CHOICES, flag

F = TypeVar("F", bound=Callable[..., None])
Flags = Mapping[str, tuple[Any, str]]

READING: Flags = {
    "model": (str, "The base model: a folder, a config.json or a hub id. By default, the one that the adapter names."),
    "exclude": (list[str], "Leave out what has these dotted segments in its name. Repeatable; * is a wildcard."),
    "orientation": (str, "Of fused experts, where the shapes do not prove it."),
    "packing": (str, "Of the B of fused experts: PEFT's is rank-major, and Unsloth's was by-expert."),
    "row_order": (str, "Of gated q_proj and gpt-oss's gate_up_proj, in a file that is not PEFT's own."),
    "source_alpha": (float, "The alpha that training used, where the adapter does not record it."),
    "source_tp": (int, "The TP that saved a Bridge checkpoint."),
    "source_etp": (int, "The expert TP that saved a Bridge checkpoint."),
    "expert_fc2": (str, "Whether Bridge's experts' linear_fc2 means what 0.8 computed with it, or B·A."),
}
WRITING: Flags = {
    "tp": (int, "Tensor parallel size."),
    "ep": (int, "Expert parallel size."),
    "pp": (int, "Pipeline parallel size."),
    "etp": (int, "Expert tensor parallel size."),
    "rank": (int, "Pad to this rank or, with --lossy, lower it."),
    "alpha": (float, "Write this alpha, and fold the change of scale into B."),
    "dtype": (str, "Cast to float32, bfloat16 or float16."),
    "lossy": (bool, "Allow a --rank that is too low to be exact, and report the error."),
    "peft_version": (str, "Write the orientation that this PEFT release reads, such as 0.18.1."),
    "transformers_version": (int, "4 writes a module per expert, for models that had them."),
    "layer_keys": (str, "Whether a Bridge checkpoint has one key for all layers. By default, if they are alike."),
}


def choice(name: str, values: Iterable[object]) -> Any:
    """A type that makes typer check and complete these values."""
    return Enum(name, {str(value): str(value) for value in values}, type=str)


def takes(**panels: Flags) -> Callable[[F], F]:
    """Show typer these flags in place of a command's `**options`."""

    def decorate(command: F) -> F:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for panel, flags in panels.items():
            for name, (kind, text) in flags.items():
                kind = choice(name, CHOICES[name]) if name in CHOICES and kind is str else kind
                option = typer.Option(flag(name), help=text, rich_help_panel=panel.capitalize(), show_default=False)
                annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
                parameters.append(
                    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                )
                command.__annotations__[name] = annotation
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def plain(options: Mapping[str, Any]) -> Any:
    """The flags that were given, as the library takes them."""
    return {name: getattr(value, "value", value) for name, value in options.items() if value not in (None, [], ())}
