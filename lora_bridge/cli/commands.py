"""The commands. Each calls the function of its name, and prints the result.

`push` calls `try_push` or `follow` instead, so that it can print what each server has when one of them fails.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from ..common.errors import LoraBridgeError, RanksError
from ..common.lazy import torch
from ..conversion.options import ReadOptions, WriteOptions, pick
from ..operations.check import check
from ..operations.combine import combine
from ..operations.convert import Conversion, convert
from ..operations.delivery import Route
from ..operations.diff import diff
from ..operations.display import zero_report
from ..operations.extract import extract
from ..operations.inspect import inspect
from ..operations.merge import merge
from ..operations.models import models
from ..operations.push import Push, findings_of, try_push
from ..operations.verify import verify
from ..operations.watch import watch as follow
from ..servers.connection import DEFAULT_TIMEOUT
from ..servers.server import DEFAULT_NAME
from .terminal import as_refusal, json_errors, print_heatmap, progress_bar, say, show_findings, show_json

AdapterArgument = Annotated[
    str, typer.Argument(help="A folder, a file in one, a run, a URL or a hub id.", show_default=False)
]
DestinationArgument = Annotated[str, typer.Argument(help="The folder or the URL to write.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the destination, if it is an adapter or a model.")]


def inspect_command(
    adapter: AdapterArgument,
    plot: Annotated[bool, typer.Option("--plot", help="Draw the update's size by layer and expert.")] = False,
    image: Annotated[Path | None, typer.Option(help="Draw it into this PNG file.", show_default=False)] = None,
    spectrum: Annotated[bool, typer.Option("--spectrum", help="Show how much each rank would keep.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Say what an adapter is, and how we know."""
    with json_errors(as_json), progress_bar("measuring", "sites") as progress:
        found = inspect(adapter, plot=plot, image=image, spectrum=spectrum, progress=progress, **options)
    if as_json:
        unasked = {"sizes": found.sizes is None, "spectrum": found.spectrum is None}
        show_json({name: value for name, value in asdict(found).items() if not unasked.get(name)})
        return
    say(*found.summary())
    if found.sizes:
        if not image:
            print_heatmap(found.sizes)
        say(*zero_report(found.sizes))


def check_command(
    adapter: AdapterArgument,
    shapes_only: Annotated[bool, typer.Option("--shapes-only", help="Read headers, and no values.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Hold every shape against the model's config, then round-trip the values."""
    with json_errors(as_json), progress_bar("checking", "sites") as progress:
        report = check(adapter, shapes_only=shapes_only, progress=progress, **options)
    if as_json:
        show_json(report)
    else:
        show_findings(report.findings, sys.stdout)
        say(*report.summary())
    raise typer.Exit(0 if report.ok else 1)


def convert_command(
    source: AdapterArgument,
    destination: DestinationArgument,
    force: Force = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write an adapter in another format."""
    started = time.monotonic()
    with json_errors(as_json), progress_bar("converting") as progress:
        done = convert(source, destination, force=force, progress=progress, **options)
    _show_conversion(done, as_json, time.monotonic() - started)


def combine_command(
    adapters: Annotated[list[str], typer.Argument(help="Folders, runs or hub ids.", show_default=False)],
    into: Annotated[str, typer.Option(help="The folder or the URL to write.", show_default=False)],
    weight: Annotated[list[float] | None, typer.Option(help="One for each adapter. By default, the mean.")] = None,
    force: Force = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write the weighted sum of adapters' updates as one adapter."""
    started = time.monotonic()
    with json_errors(as_json), progress_bar("combining") as progress:
        done = combine(adapters, into, weights=weight or None, force=force, progress=progress, **options)
    _show_conversion(done, as_json, time.monotonic() - started)


def _show_conversion(done: Conversion, as_json: bool, seconds: float) -> None:
    if as_json:
        show_json(done)
    else:
        written, *rest = done.summary()
        say(f"{written}, {seconds:.1f} s", *rest)


def diff_command(
    first: AdapterArgument,
    second: AdapterArgument,
    tolerance: Annotated[
        float | None, typer.Option(help="Relative. By default 1e-6, or one rounding after a cast or a rescaling.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Say whether two adapters are the same update, in whatever formats."""
    with json_errors(as_json), progress_bar("comparing", "sites") as progress:
        difference = diff(first, second, tolerance=tolerance, progress=progress, **options)
    if as_json:
        show_json(asdict(difference) | ({} if difference.same else {"kind": "different"}))
    else:
        say(*difference.summary())
    raise typer.Exit(0 if difference.same else 1)


def merge_command(
    adapter: AdapterArgument,
    destination: DestinationArgument,
    add: Annotated[list[str] | None, typer.Option(help="Another adapter to merge too. Repeatable.")] = None,
    force: Force = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write the base model's weights plus the update. Under torchrun, the ranks share out the files."""
    with json_errors(as_json), _torchrun() as group, progress_bar("merging") as progress:
        done = merge([adapter, *(add or ())], destination, force=force, group=group, progress=progress, **options)
    if group is not None and os.environ["RANK"] != "0":
        return
    if as_json:
        show_json(done)
    else:
        say(*done.summary())


def extract_command(
    tuned: Annotated[
        str, typer.Argument(help="The fine-tuned model: a folder, a URL or a hub id.", show_default=False)
    ],
    destination: DestinationArgument,
    model: Annotated[str, typer.Option(help="The base that it was trained from.", metavar="BASE", show_default=False)],
    force: Force = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write a full fine-tune as an adapter of its base. Under torchrun, the ranks share out the matrices."""
    started = time.monotonic()
    with json_errors(as_json), _torchrun() as group, progress_bar("extracting", "weights") as progress:
        done = extract(tuned, destination, model=model, force=force, group=group, progress=progress, **options)
    if group is None or os.environ["RANK"] == "0":
        _show_conversion(done, as_json, time.monotonic() - started)


@contextmanager
def _torchrun() -> Iterator[Any]:
    """The group of all ranks, or None if torchrun did not start this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield None
        return
    try:  # a rank with few files waits long for the others
        torch.distributed.init_process_group("gloo", timeout=timedelta(hours=6))
    except (RuntimeError, ValueError) as error:
        raise RanksError(f"the ranks could not meet: {error}") from error
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


Name = Annotated[str, typer.Option(help="What requests call the adapter.")]
Timeout = Annotated[float, typer.Option(help="The most seconds to wait for any one answer.")]
SameBase = Annotated[
    bool, typer.Option("--same-base", help="State that the server's base is the adapter's, under another name.")
]


def push_command(
    adapter: AdapterArgument,
    url: Annotated[list[str], typer.Argument(help="One or more vLLM or SGLang servers.", show_default=False)],
    name: Annotated[
        str | None,
        typer.Option(help="What requests call the adapter. With {step} or {version} in it, each version has its own."),
    ] = None,
    through: Annotated[
        Path | None, typer.Option(help="A folder that the servers can read too, for a vLLM without our plug-in.")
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
            return
        with progress_bar("converting") as progress:
            done = try_push(adapter, route, reading, writing, progress)
    _show(done, as_json, indent=2)
    raise typer.Exit(1 if findings_of(done) else 0)


def _show(news: Push | LoraBridgeError, as_json: bool, indent: int | None) -> None:
    if isinstance(news, LoraBridgeError):
        findings, fields, lines = news.findings, as_refusal(news), []
    else:
        findings, lines = tuple(findings_of(news)), list(news.summary())
        fields = {"ok": not findings, **asdict(news), "findings": [asdict(finding) for finding in findings]}
    show_findings(findings, sys.stderr)
    if as_json:
        show_json(fields, indent)
    else:
        say(*lines)
    sys.stdout.flush()  # a watch's output is read while it runs


def verify_command(
    adapter: AdapterArgument,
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
        say(*found.summary())
    raise typer.Exit(0 if found.ok else 1)


def models_command(
    word: Annotated[
        str, typer.Argument(help="A part of the types' names, a model's folder, or a hub id.", show_default=False)
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Show what works, and what is proved, for each model type."""
    table = models(word)
    if as_json:
        show_json({"models": table})
    elif not table:
        say(f"no model type on record has {word!r} in its name. A newer one may still work: try `inspect`")
    else:
        say(*table.summary())
