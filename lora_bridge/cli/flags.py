"""The command's flags, made from the options that the library declares."""

import inspect
import re
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Annotated, Any

import typer

from ..common.spelling import flag, lacking
from ..conversion.options import Declaration, ReadOptions, ReleaseOptions, declarations
from ..conversion.public import options_of, owners_for

_PANELS = {ReadOptions: "Reading", ReleaseOptions: "The other tool's release"}


def choice_of(keyword: str, help: str, choices: Sequence[str], required: bool = False) -> inspect.Parameter:
    """A flag whose values only the table of tools knows."""
    return _parameter(
        keyword, _enum(keyword, choices), typer.Option(flag(keyword), help=help, show_default=False), required
    )


def with_flags(
    command: Callable[..., None], function: Callable[..., object], *others: inspect.Parameter
) -> Callable[..., None]:
    """The command, with a flag for each option of the function that it calls in the place of its `**options`."""
    flags = [*others, *(_flag_for(keyword, declared) for keyword, declared in options_of(function).items())]

    def run(**arguments: Any) -> None:
        for keyword in (parameter.name for parameter in flags):
            value = arguments.pop(keyword)
            if value not in (None, [], ()):
                arguments[keyword] = list(map(_plain, value)) if isinstance(value, list | tuple) else _plain(value)
        # A command may reach the work without going through the function.
        with lacking(owners_for(inspect.signature(function).parameters)):
            command(**arguments)

    named = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    run.__signature__ = inspect.Signature([*named, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*named, *flags)}
    run.__doc__ = command.__doc__
    return run


def _flag_for(keyword: str, declared: Declaration) -> inspect.Parameter:
    kind: Any = type(declared.choices[0]) if declared.choices else declared.kind
    if declared.choices and kind is str:
        kind = _enum(keyword, declared.choices)
    help = re.sub(r"`(\w+)`", lambda named: flag(named[1]), declared.option.help) + " Repeatable." * declared.is_list
    panel = next((title for group, title in _PANELS.items() if keyword in declarations(group)), "Writing")
    shown = typer.Option(
        flag(keyword), help=help, metavar=declared.option.metavar, rich_help_panel=panel, show_default=False
    )
    return _parameter(keyword, list[kind] if declared.is_list else kind, shown, required=False)


def _enum(keyword: str, choices: Sequence[object]) -> Any:
    """typer checks and completes the values of one."""
    return Enum(keyword, {str(choice): str(choice) for choice in choices}, type=str)


def _parameter(keyword: str, kind: Any, shown: Any, required: bool) -> inspect.Parameter:
    """typer wants to find a flag as a parameter."""
    return inspect.Parameter(
        keyword,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if required else None,
        annotation=Annotated[kind if required else kind | None, shown],
    )


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value
