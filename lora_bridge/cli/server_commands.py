"""The commands that talk to running servers."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import verify
from ..conversion.options import ReadOptions, WriteOptions, pick
from ..errors import LoraBridgeError
from ..operations.delivery import Route
from ..operations.push import Push, findings_of, states_of, try_push
from ..operations.watch import watch as follow
from ..servers.connection import DEFAULT_TIMEOUT
from ..servers.server import DEFAULT_NAME
from . import summaries
from .commands import AsJson, Source
from .terminal import as_refusal, json_errors, progress_bar, say, show_findings, show_json

Name = Annotated[str, typer.Option(help="What requests call the adapter.")]
Timeout = Annotated[float, typer.Option(help="The most seconds to wait for any one answer.")]
SameBase = Annotated[
    bool, typer.Option("--same-base", help="State that the server's base is the adapter's, under another name.")
]


def push_command(
    adapter: Source,
    url: Annotated[list[str], typer.Argument(help="One or more vLLM or SGLang servers.", show_default=False)],
    name: Annotated[
        str | None, typer.Option(help="What requests call the adapter. With {step} in it, each version has its own.")
    ] = None,
    through: Annotated[
        Path | None, typer.Option(help="A folder that the servers can read too. By default, one in your cache.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Follow a run, and push each new step.")] = False,
    same_base: SameBase = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Load an adapter into running servers, or replace the one of that name.

    Keys come from LORA_BRIDGE_API_KEY and SGLANG_ADMIN_API_KEY.
    """
    with json_errors(as_json):
        route = Route.checked(url, name, through, same_base, timeout)
        reading, writing = pick(ReadOptions, options), pick(WriteOptions, options)
        if watch:
            for news in follow(adapter, route, reading, writing):
                _show(news, as_json, indent=None)
        with progress_bar("converting") as progress:
            done = try_push(adapter, route, reading, writing, progress)
    _show(done, as_json, indent=2)
    raise typer.Exit(1 if findings_of(done) else 0)


def _show(news: Push | LoraBridgeError, as_json: bool, indent: int | None) -> None:
    if isinstance(news, LoraBridgeError):
        findings, fields, lines = news.findings, as_refusal(news), []
    else:
        findings, lines = tuple(findings_of(news)), list(states_of(news))
        fields = {"ok": not findings, **asdict(news), "findings": [asdict(finding) for finding in findings]}
    show_findings(findings, sys.stderr)
    if as_json:
        show_json(fields, indent)
    else:
        say(*lines)
    sys.stdout.flush()  # a watch's output is read while it runs


def verify_command(
    adapter: Source,
    url: Annotated[str, typer.Argument(help="A vLLM or SGLang server.", show_default=False)],
    name: Name = DEFAULT_NAME,
    against: Annotated[
        str | None,
        typer.Option(
            help="peft, to compute a reference here; or the trainer's log-probabilities.", metavar="REFERENCE"
        ),
    ] = None,
    through: Annotated[
        Path | None,
        typer.Option(help="A folder that the server can read too. By default, one in your cache."),
    ] = None,
    same_base: SameBase = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Say whether a running server applies an adapter, by its log-probabilities."""
    with json_errors(as_json):
        found = verify(
            adapter, url, name=name, against=against, through=through, same_base=same_base, timeout=timeout, **options
        )
    if as_json:
        show_json(found)
    else:
        show_findings(found.findings, sys.stdout)
        say(*summaries.of_verification(found))
    raise typer.Exit(0 if found.ok else 1)
