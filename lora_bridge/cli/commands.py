"""The five commands."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..formats.detect import open_adapter
from ..formats.targets import TARGETS
from ..left_out import percent
from ..operations.check import CONSUMERS, check
from ..operations.convert import convert
from ..operations.diff import diff
from ..operations.merge import merge
from ..operations.sizes import update_sizes
from .flags import READING, WRITING, choice, plain, takes
from .heatmap import print_heatmap, save_heatmap, zero_report
from .terminal import json_errors, progress_bar, runs, say, show_findings, show_json, size

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)

Source = Annotated[str, typer.Argument(help="A folder, a weights file in one, or a hub id.", show_default=False)]
Destination = Annotated[Path, typer.Argument(help="The folder to write.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the destination, if it is an adapter or a model.")]
Format: Any = choice("Format", TARGETS)
Consumer: Any = choice("Consumer", CONSUMERS)

_MODULES_SHOWN = 10


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(version("lora-bridge"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Move LoRA adapters between PEFT, Megatron, vLLM and SGLang.

    Exit status: 0 fine, 1 refused or different, 2 usage.
    """


@app.command("inspect")
@takes(reading=READING)
def inspect_command(
    adapter: Source,
    plot: Annotated[bool, typer.Option("--plot", help="Draw the update's size by layer and expert.")] = False,
    image: Annotated[Path | None, typer.Option(help="Draw it into this PNG file.", show_default=False)] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Say what an adapter is, and how we know."""
    with json_errors(as_json):
        opened, sizes = open_adapter(adapter, **plain(options)), None
        if plot or image:
            with progress_bar("measuring", "blocks") as progress:
                sizes = update_sizes(opened, progress)
        if sizes and image:
            save_heatmap(sizes, image)
    facts = opened.describe()
    if as_json:
        show_json(facts, **({"sizes": asdict(sizes)} if sizes else {}))
        return
    say(f"{facts['format']} adapter for {facts['family']}, {facts['parameters']:,} parameters")
    say(*(f"{question}: {answer['value']} ({answer['evidence']})" for question, answer in facts["layout"].items()))
    width = max(len(module["name"]) for module in facts["modules"])
    for module in facts["modules"]:
        where = f"  layers {runs(module['layers'])}" * bool(module["layers"])
        where += f"  {module['experts']} experts" * bool(module["experts"])
        say(f"  {module['name']:{width}}  rank {module['rank']}  scale {module['scale']:.4g}  {module['dtype']}{where}")
    say(*(f"also {kind}: {name}" for kind, name in {other["kind"]: other["name"] for other in facts["other"]}.items()))
    if sizes and not image:
        print_heatmap(sizes)
    say(*(zero_report(sizes) if sizes else ()))


@app.command("check")
@takes(reading=READING)
def check_command(
    adapter: Source,
    consumer: Annotated[Consumer | None, typer.Option("--for", help="Say what this consumer will do with it.")] = None,
    shapes_only: Annotated[bool, typer.Option("--shapes-only", help="Read headers, and no values.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Hold every shape against the model's config, then round-trip the values."""
    with json_errors(as_json), progress_bar("checking", "blocks") as progress:
        options = plain({"consumer": consumer, **options})
        report = check(adapter, shapes_only=shapes_only, progress=progress, **options)
    if as_json:
        show_json(report)
    else:
        show_findings(report.findings, sys.stdout)
        if report.ok:
            error = report.round_trip_error
            trip = "" if error is None else f", and the round trip is {f'off by {error:.2g}' if error else 'exact'}"
            say(f"ok: the shapes fit the model{trip}")
        if report.verdict:
            say(f"verdict for {options['consumer']}: {report.verdict}")
        if report.command:
            say("to mend it:", f"  {report.command}")
    raise typer.Exit(0 if report.ok else 1)


@app.command("convert")
@takes(reading=READING, writing=WRITING)
def convert_command(
    source: Source,
    destination: Destination,
    to: Annotated[Format, typer.Option(help="The format to write.", show_default=False)],
    force: Force = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write an adapter in another format."""
    started = time.monotonic()
    with json_errors(as_json), progress_bar("converting") as progress:
        done = convert(source, destination, force=force, progress=progress, **plain({"to": to, **options}))
    if as_json:
        show_json(done)
        return
    figures = [f"largest relative error {done.error:.2g}"] if done.error else []
    if done.left_out:
        figures.append(f"{percent(done.left_out)} of the update's norm left out")
    how = ", ".join([*done.changes, *figures])
    seconds = time.monotonic() - started
    say(f"wrote {done.path} ({done.format}): {done.tensor_count:,} tensors, {size(done.nbytes)}, {seconds:.1f} s")
    say(f"kept: {done.kept}" + f" ({how})" * bool(how))
    say(*(["next:", *(f"  {line}" for line in done.next_step.split("\n"))] if done.next_step else ()))


@app.command("diff")
@takes(reading=READING)
def diff_command(
    first: Source,
    second: Source,
    tolerance: Annotated[
        float | None, typer.Option(help="Relative. By default, one rounding in the coarser dtype.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Say whether two adapters are the same update, in whatever formats."""
    with json_errors(as_json), progress_bar("comparing", "blocks") as progress:
        result = diff(first, second, tolerance=tolerance, progress=progress, **plain(options))
    if as_json:
        show_json(result)
    else:
        verdict = "same update in all" if result.same else f"different in {len(result.modules)} of"
        figures = f"largest relative error {result.error:.2g}, tolerance {result.tolerance:.2g}"
        say(f"{verdict} {result.compared} modules: {figures}")
        for module in result.modules[:_MODULES_SHOWN]:
            detail = f"only in the {module.only_in}" if module.only_in else f"{module.error:.2g}"
            say(f"  {module.module}: {detail}" + f" (expert {module.expert})" * (module.expert is not None))
        say(*["  ... --json lists them all"] * (len(result.modules) > _MODULES_SHOWN))
    raise typer.Exit(0 if result.same else 1)


@app.command("merge")
@takes(reading=READING)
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
        done = merge(
            [adapter, *(add or ())], destination, force=force, group=group, progress=progress, **plain(options)
        )
    if group is not None and os.environ["RANK"] != "0":
        return
    if as_json:
        show_json(done)
    else:
        say(f"wrote {done.path}: {done.merged:,} tensors merged, {done.copied:,} copied")
        say(f"lost to rounding: {done.lost:.2%} of the update's norm")


@contextmanager
def _torchrun() -> Iterator[Any]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield None
        return
    from datetime import timedelta

    try:  # a rank with few files waits long for the others
        torch.distributed.init_process_group("gloo", timeout=timedelta(hours=6))
    except (RuntimeError, ValueError) as error:
        raise LoraBridgeError(f"the ranks could not meet: {error}") from error
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()
