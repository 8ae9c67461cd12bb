"""The commands and their flags, as typer's program."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from .. import __version__
from ..formats.table import FORMATS, consumers
from . import commands, server_commands
from .flags import JOBS, MERGE_REST, MERGED_DTYPE, NOISY, READING, RELEASES, ROUNDING, WRITING, Flag, with_flags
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
    to = Flag("to", str, "The format to write.", choices=list(FORMATS), required=True)
    consumer = Flag("consumer", str, "Say what this consumer will do with it.", choices=consumers())
    app.command("inspect", cls=_Command)(with_flags(commands.inspect_command, *READING))
    app.command("check", cls=_Command)(with_flags(commands.check_command, consumer, *READING, *RELEASES))
    app.command("convert", cls=_Command)(
        with_flags(commands.convert_command, to, *READING, *WRITING, MERGE_REST, ROUNDING, *RELEASES)
    )
    app.command("combine", cls=_Command)(with_flags(commands.combine_command, to, *READING, *WRITING, *RELEASES))
    app.command("diff", cls=_Command)(with_flags(commands.diff_command, *READING))
    app.command("merge", cls=_Command)(
        with_flags(commands.merge_command, MERGED_DTYPE, ROUNDING, NOISY, JOBS, *READING)
    )
    lowering = [flag for flag in WRITING if flag.keyword in ("rank", "lossy")]
    app.command("push", cls=_Command)(with_flags(server_commands.push_command, *READING, *lowering))
    app.command("verify", cls=_Command)(with_flags(server_commands.verify_command, *READING))
    app.command("models", cls=_Command)(models_command)
    return app
