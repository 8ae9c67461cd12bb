"""Printing. Results go to stdout; progress and notes go to stderr. Text from a file is always escaped."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, TextIO

from ..common.errors import Finding, LoraBridgeError
from ..common.messages import printable
from ..operations.display import largest_size, size_colour
from ..operations.measures import UpdateSizes
from ..storage.tasks import Progress


class NoteHandler(logging.Handler):
    """Prints the library's notes."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the record to stderr."""
        with suppress(OSError):  # a full log must not stop the work
            print(f"note: {record.getMessage()}", file=sys.stderr)


def say(*lines: str) -> None:
    """Print to stdout."""
    for line in lines:
        print(printable(line, whole=True))


def show_findings(findings: Iterable[Finding], stream: TextIO) -> None:
    """Print each finding as an error."""
    for finding in findings:
        print(f"error: {finding}", file=stream)


def show_json(result: Any, indent: int | None = 2) -> None:
    """A result, or a dict. With no indent it takes one line."""
    fields = result if isinstance(result, dict) else asdict(result)
    if findings := fields.get("findings"):
        fields = {"kind": findings[0]["kind"], **fields}
    print(json.dumps({key: value for key, value in fields.items() if key != "tensors"}, indent=indent, default=str))


@contextmanager
def json_errors(as_json: bool) -> Iterator[None]:
    """With --json, stdout is one JSON object even when the input is refused."""
    try:
        yield
    except LoraBridgeError as error:
        if as_json:
            show_json(as_refusal(error))
        raise


def as_refusal(error: LoraBridgeError) -> dict[str, Any]:
    """What --json prints for an error."""
    return {"ok": False, "findings": [asdict(finding) for finding in error.findings]}


@contextmanager
def progress_bar(title: str, unit: str = "bytes") -> Iterator[Progress | None]:
    """Yield the function that moves a bar, or None if stderr is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as rich
    from rich.console import Console

    amount: list[rich.ProgressColumn] = [rich.DownloadColumn(), rich.TransferSpeedColumn()]
    if unit != "bytes":
        amount = [rich.MofNCompleteColumn(), rich.TaskProgressColumn("", show_speed=True), rich.TimeElapsedColumn()]
    columns = [rich.TextColumn(title), rich.BarColumn(), *amount, rich.TimeRemainingColumn()]
    with rich.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


_SHADES = "▁▂▃▄▅▆▇█"


def print_heatmap(sizes: UpdateSizes) -> None:
    """Print the sizes as a grid, as wide as the terminal allows."""
    from rich.console import Console
    from rich.text import Text

    console, top, count = Console(highlight=False), largest_size(sizes), len(sizes.columns)
    room = max(console.width - 6, 8)
    together = 1 << max((count - 1) // room, 0).bit_length()
    wide = min(max(room // count, 1), 4)
    console.print(Text(f"norm of the update by layer and {sizes.axis}: {_SHADES} up to {top:.3g}, x for zero"))
    if together > 1:
        console.print(Text(f"each cell shows the smallest of {together} experts"))
    if sizes.axis == "expert":
        every = -(-8 // wide)
        ticks = "".join(str(column).ljust(every * wide) for column in range(0, count, every * together))
        console.print(Text(f"     {ticks}".rstrip()), crop=True, no_wrap=True)
    else:
        console.print(Text(f"columns: {', '.join(sizes.columns)}"))
    for layer, row in enumerate(sizes.rows):
        line = Text(f"{layer:4} ")
        for start in range(0, count, together):
            value = min((v for v in row[start : start + together] if v is not None), default=None)
            mark = " " if value is None else _SHADES[min(int(value / top * 8), 7)] if value else "x"
            colour = "rgb({},{},{})".format(*size_colour(value, top))
            line.append(mark * wide, style=f"{colour} reverse" if value == 0 else colour)
        console.print(line)
