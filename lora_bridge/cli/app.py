"""The commands and their flags, as typer's program."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from .. import __version__
from ..formats.table import FORMATS, consumers
from ..operations.check import check
from ..operations.combine import combine
from ..operations.convert import convert
from ..operations.diff import diff
from ..operations.merge import merge
from ..operations.open_adapter import open_adapter
from ..operations.push import push
from ..operations.verify import verify
from . import commands, server_commands
from .flags import choice_of, with_flags
from .model_types import models_command
from .terminal import say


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
    to = choice_of("to", "The format to write.", list(FORMATS), required=True)
    consumer = choice_of("consumer", "Say what this consumer will do with it.", consumers())
    for name, command in {
        "inspect": with_flags(commands.inspect_command, open_adapter),
        "check": with_flags(commands.check_command, check, consumer),
        "convert": with_flags(commands.convert_command, convert, to),
        "combine": with_flags(commands.combine_command, combine, to),
        "diff": with_flags(commands.diff_command, diff),
        "merge": with_flags(commands.merge_command, merge),
        "push": with_flags(server_commands.push_command, push),
        "verify": with_flags(server_commands.verify_command, verify),
    }.items():
        app.command(name, cls=_Command)(command)
    app.command("models", cls=_Command)(models_command)
    return app
