"""The commands on files. Each calls the function of its name, and prints the result."""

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

from .. import check, combine, convert, diff, merge, open_adapter
from ..common.lazy import torch
from ..errors import LoraBridgeError
from ..operations.sizes import update_sizes
from ..operations.spectrum import spectra
from ..storage.paths import local_path
from . import summaries
from .heatmap import print_heatmap, save_heatmap, zero_report
from .terminal import json_errors, progress_bar, say, show_findings, show_json

Source = Annotated[str, typer.Argument(help="A folder, a file in one, a run, or a hub id.", show_default=False)]
Destination = Annotated[Path, typer.Argument(help="The folder to write.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the destination, if it is an adapter or a model.")]


def inspect_command(
    adapter: Source,
    plot: Annotated[bool, typer.Option("--plot", help="Draw the update's size by layer and expert.")] = False,
    image: Annotated[Path | None, typer.Option(help="Draw it into this PNG file.", show_default=False)] = None,
    spectrum: Annotated[bool, typer.Option("--spectrum", help="Show how much each rank would keep.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Say what an adapter is, and how we know."""
    with json_errors(as_json):
        opened, sizes = open_adapter(adapter, **options), None
        if plot or image:
            with progress_bar("measuring", "sites") as progress:
                sizes = update_sizes(opened, progress)
        if sizes and image:
            save_heatmap(sizes, local_path(image))
        facts = opened.describe()
        if spectrum:
            with progress_bar("measuring", "sites") as progress:
                facts["spectrum"] = list(map(asdict, spectra(opened, progress)))
    if as_json:
        show_json(facts | {"sizes": asdict(sizes)} if sizes else facts)
        return
    say(*summaries.of_adapter(facts))
    if spectrum:
        say(*summaries.of_spectra(facts["spectrum"]))
    if sizes:
        if not image:
            print_heatmap(sizes)
        say(*zero_report(sizes))


def check_command(
    adapter: Source,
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
        say(*summaries.of_report(report, options.get("consumer")))
    raise typer.Exit(0 if report.ok else 1)


def convert_command(
    source: Source, destination: Destination, force: Force = False, as_json: AsJson = False, **options: Any
) -> None:
    """Write an adapter in another format."""
    started = time.monotonic()
    with json_errors(as_json), progress_bar("converting") as progress:
        done = convert(source, destination, force=force, progress=progress, **options)
    if as_json:
        show_json(done)
    else:
        say(*summaries.of_conversion(done, time.monotonic() - started))


def combine_command(
    adapters: Annotated[list[str], typer.Argument(help="Folders, runs or hub ids.", show_default=False)],
    into: Annotated[Path, typer.Option(help="The folder to write.", show_default=False)],
    weight: Annotated[list[float] | None, typer.Option(help="One for each adapter. By default, the mean.")] = None,
    force: Force = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write the weighted sum of adapters' updates as one adapter."""
    started = time.monotonic()
    with json_errors(as_json), progress_bar("combining") as progress:
        done = combine(adapters, into, weights=weight or None, force=force, progress=progress, **options)
    if as_json:
        show_json(done)
    else:
        say(*summaries.of_conversion(done, time.monotonic() - started))


def diff_command(
    first: Source,
    second: Source,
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
        show_json(difference)
    else:
        say(*summaries.of_difference(difference))
    raise typer.Exit(0 if difference.same else 1)


def merge_command(
    adapter: Source,
    destination: Destination,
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
        say(*summaries.of_merge(done))


@contextmanager
def _torchrun() -> Iterator[Any]:
    """The group of all ranks, or None if torchrun did not start this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield None
        return
    try:  # a rank with few files waits long for the others
        torch.distributed.init_process_group("gloo", timeout=timedelta(hours=6))
    except (RuntimeError, ValueError) as error:
        raise LoraBridgeError(f"the ranks could not meet: {error}") from error
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()
