"""typer's program: the commands, with flags that are made from the options that the library declares."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from inspect import Parameter, Signature, signature
from itertools import takewhile
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand, TyperGroup
from typer.models import ArgumentInfo

from .. import __version__
from ..common.errors import UsageError
from ..common.messages import flag, lacking
from ..conversion.options import (
    Declaration,
    ExtractOptions,
    MergeOptions,
    ParallelOptions,
    PeftOptions,
    ReadOptions,
    ReleaseOptions,
    declarations,
)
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
from .terminal import as_refusal, say, show_json

_AS_JSON = "lora_bridge.as_json"
_WrongUsage: Any = typer.BadParameter.__base__  # click's UsageError, which typer does not export
_METAVARS = {int: "N", float: "X"}
_COMMON = ("model", "exclude", "rank", "max_error", "lossy", "dtype", "merge_rest")
# The other flags follow those, in this order.
_PANELS = {
    "Parallel layout, for a Megatron format": declarations(ParallelOptions),
    "The release that is to load the result": {**declarations(ReleaseOptions), **declarations(PeftOptions)},
    "Less common": {**declarations(ExtractOptions), **declarations(MergeOptions)},
    "Reading an unusual source (a refusal names the one that you need)": declarations(ReadOptions),
}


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
    """Shows switches plainly, and with --json reports wrong usage as any other refusal."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Look for --json before anything can fail."""
        ctx.meta[_AS_JSON] = "--json" in takewhile("--".__ne__, args)
        with _usage_as_json(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """This parses the command's own arguments too."""
        with _usage_as_json(ctx):
            return super().invoke(ctx)

    def get_params(self, ctx: Any) -> list[Any]:
        """The parameters, with `--help` among them."""
        return _with_plain_switches(super().get_params(ctx))


@contextmanager
def _usage_as_json(ctx: Any) -> Iterator[None]:
    try:
        yield
    except _WrongUsage as error:
        if ctx.meta[_AS_JSON]:
            show_json(as_refusal(UsageError(error.format_message())))
        raise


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
    shown = typer.Option(
        flag(keyword), help=f"{help} One of: {', '.join(choices)}.", metavar="TOOL", show_default=False
    )
    return _parameter(keyword, _enum(keyword, choices), shown, required)


def with_flags(
    command: Callable[..., None], function: Callable[..., object], *others: Parameter
) -> Callable[..., None]:
    """The command, with a flag for each option of the function that it calls in the place of its `**options`."""
    options = options_of(function)
    groups = (_COMMON, *_PANELS.values(), options)
    in_order = dict.fromkeys(keyword for group in groups for keyword in group if keyword in options)
    flags = [*others, *(_flag_for(keyword, options[keyword]) for keyword in in_order)]

    def run(**arguments: Any) -> None:
        for keyword in (parameter.name for parameter in flags):
            value = arguments.pop(keyword)
            if value not in (None, [], ()):
                arguments[keyword] = list(map(_plain, value)) if isinstance(value, list | tuple) else _plain(value)
        # A command may reach the work without going through the function.
        with lacking(owners_for(signature(function).parameters)):
            command(**arguments)

    named = [p for p in signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    arguments = [p for p in named if isinstance(get_args(p.annotation)[1], ArgumentInfo)]
    own = [p.replace(kind=p.KEYWORD_ONLY) for p in named if p not in arguments]
    last = [p for p in own if p.name in ("force", "as_json")]
    first = [*others, *(p for p in own if p not in last)]
    run.__signature__ = Signature([*arguments, *first, *flags[len(others) :], *last])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*named, *flags)}
    run.__doc__ = command.__doc__
    return run


def _flag_for(keyword: str, declared: Declaration) -> Parameter:
    kind: Any = type(declared.choices[0]) if declared.choices else declared.kind
    if declared.choices and kind is str:
        kind = _enum(keyword, declared.choices)
    help = re.sub(r"`(\w+)`", lambda named: flag(named[1]), declared.option.help) + " Repeatable." * declared.is_list
    panel = None if keyword in _COMMON else next((title for title, group in _PANELS.items() if keyword in group), None)
    metavar = declared.option.metavar
    if declared.choices:  # in the column of values, they would leave the help no room
        metavar, help = "WORD", f"{help} One of: {', '.join(map(str, declared.choices))}."
    shown = typer.Option(
        flag(keyword),
        help=help,
        metavar=metavar or _METAVARS.get(declared.kind),
        rich_help_panel=panel,
        show_default=False,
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
