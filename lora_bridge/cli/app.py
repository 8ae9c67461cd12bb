"""typer's program: the commands, with flags that are made from the options that the library declares."""

import re
from collections.abc import Callable, Sequence
from enum import Enum
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from .. import __version__
from ..common.messages import flag, lacking
from ..conversion.options import Declaration, ReadOptions, ReleaseOptions, declarations
from ..conversion.public import options_of, owners_for
from ..operations.check import check
from ..operations.combine import combine
from ..operations.convert import convert
from ..operations.diff import diff
from ..operations.extract import extract
from ..operations.inspect import inspect
from ..operations.merge import merge
from ..operations.push import push
from ..operations.verify import verify
from ..tools.table import consumers, formats
from .commands import (
    check_command,
    combine_command,
    convert_command,
    diff_command,
    extract_command,
    inspect_command,
    merge_command,
    models_command,
    push_command,
    verify_command,
)
from .terminal import say

_PANELS = {ReadOptions: "Reading", ReleaseOptions: "The other tool's release"}


def _with_plain_switches(parameters: list[Any]) -> list[Any]:
    """Or typer would show a type after each, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    """Shows switches plainly."""

    def get_params(self, ctx: Any) -> list[Any]:
        """The parameters, with `--help` among them."""
        return _with_plain_switches(super().get_params(ctx))


class _Group(TyperGroup):
    """Shows switches plainly."""

    def get_params(self, ctx: Any) -> list[Any]:
        """The parameters, with `--help` among them."""
        return _with_plain_switches(super().get_params(ctx))


def _print_version(asked: bool) -> None:
    if asked:
        say(__version__)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Move LoRA adapters between PEFT, Megatron, vLLM and SGLang.

    Exit status: 0 fine, 1 refused or different, 2 usage.
    """


def build_app() -> typer.Typer:
    """Build the command line. Its choices of format come from the table."""
    app = typer.Typer(
        cls=_Group,
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    to = choice_of("to", "The format to write.", list(formats()), required=True)
    consumer = choice_of("consumer", "Say what this consumer will do with it.", consumers())
    for name, command in {
        "inspect": with_flags(inspect_command, inspect),
        "check": with_flags(check_command, check, consumer),
        "convert": with_flags(convert_command, convert, to),
        "combine": with_flags(combine_command, combine, to),
        "diff": with_flags(diff_command, diff),
        "merge": with_flags(merge_command, merge),
        "extract": with_flags(extract_command, extract, to),
        "push": with_flags(push_command, push),
        "verify": with_flags(verify_command, verify),
    }.items():
        app.command(name, cls=_Command)(command)
    app.command("models", cls=_Command)(models_command)
    return app


def choice_of(keyword: str, help: str, choices: Sequence[str], required: bool = False) -> Parameter:
    """A flag whose values only the table of tools knows."""
    return _parameter(
        keyword, _enum(keyword, choices), typer.Option(flag(keyword), help=help, show_default=False), required
    )


def with_flags(
    command: Callable[..., None], function: Callable[..., object], *others: Parameter
) -> Callable[..., None]:
    """The command, with a flag for each option of the function that it calls in the place of its `**options`."""
    flags = [*others, *(_flag_for(keyword, declared) for keyword, declared in options_of(function).items())]

    def run(**arguments: Any) -> None:
        for keyword in (parameter.name for parameter in flags):
            value = arguments.pop(keyword)
            if value not in (None, [], ()):
                arguments[keyword] = list(map(_plain, value)) if isinstance(value, list | tuple) else _plain(value)
        # A command may reach the work without going through the function.
        with lacking(owners_for(signature(function).parameters)):
            command(**arguments)

    named = [p for p in signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    run.__signature__ = Signature([*named, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*named, *flags)}
    run.__doc__ = command.__doc__
    return run


def _flag_for(keyword: str, declared: Declaration) -> Parameter:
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


def _parameter(keyword: str, kind: Any, shown: Any, required: bool) -> Parameter:
    """typer wants to find a flag as a parameter."""
    return Parameter(
        keyword,
        Parameter.KEYWORD_ONLY,
        default=Parameter.empty if required else None,
        annotation=Annotated[kind if required else kind | None, shown],
    )


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value
