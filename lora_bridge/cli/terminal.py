"""Printing. Results go to stdout; progress and notes go to stderr. Text from a file is always escaped."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, TextIO

from ..common.text import printable
from ..errors import Finding, LoraBridgeError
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


def size(nbytes: float) -> str:
    """A number of bytes, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5 or unit == "GB":
            break
        nbytes /= 1000
    return f"{nbytes:.3g} {unit}"


def runs(numbers: list[int]) -> str:
    """Sorted numbers, with each run as its two ends.

    >>> runs([0, 1, 2, 4])
    '0-2, 4'
    """
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    texts = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return ", ".join(texts) if len(texts) <= 4 else f"{', '.join(texts[:3])} ... {texts[-1]} ({len(numbers)})"
