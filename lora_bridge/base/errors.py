"""The one exception that users see, and the findings that it carries."""

import functools
import logging
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

LONGEST_LINE = 1000


def is_printable(text: str) -> bool:
    """As `str.isprintable`, but with the wide and unbreakable spaces that names of folders have."""
    return text.isprintable() or all(c.isprintable() or unicodedata.category(c) == "Zs" for c in text)


def printable(text: object, whole: bool = False) -> str:
    """One line in which control characters, which a file may hold, are escaped and cannot drive the terminal."""
    line = str(text)
    if len(line) > LONGEST_LINE and not whole:
        line = f"{line[: LONGEST_LINE // 2]} ... {line[-LONGEST_LINE // 2 :]}"
    return line if is_printable(line) else "".join(c if is_printable(c) else ascii(c)[1:-1] for c in line)


def listing(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


@dataclass(frozen=True)
class Finding:
    """One problem, shown by its first example, and the number of places that have it."""

    problem: str
    advice: tuple[str, ...] = ()
    count: int = 1
    kind: str = ""

    def __str__(self) -> str:
        more = [f"{self.count - 1} more have the same problem."] if self.count > 1 else []
        return "\n  ".join(printable(line) for line in (self.problem, *self.advice, *more))


class LoraBridgeError(Exception):
    """Input that cannot be converted correctly. The message names the cause and the way out."""

    def __init__(self, problem: str | Sequence[Finding], *advice: str) -> None:
        self.findings = (Finding(problem, advice),) if isinstance(problem, str) else tuple(problem)
        super().__init__(self.findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def warn(notes: Iterable[str]) -> None:
    """Notes reach stderr unless the program that calls us has set up logging to do something else."""
    for note in notes:
        logging.getLogger("lora_bridge").warning("%s", printable(note))


class Findings:
    """Collects problems by kind, so that one run reports them all and a repeated one takes one line."""

    def __init__(self) -> None:
        self._by_kind: dict[str, Finding] = {}

    def add(self, kind: str, problem: str, *advice: str) -> None:
        first = self._by_kind.get(kind)
        self._by_kind[kind] = replace(first, count=first.count + 1) if first else Finding(problem, advice, kind=kind)

    def absorb(self, kind: str, error: LoraBridgeError) -> None:
        for index, finding in enumerate(error.findings):
            self.add(f"{kind} {index}", finding.problem, *finding.advice)

    def has(self, kind: str) -> bool:
        return kind in self._by_kind

    def all(self) -> tuple[Finding, ...]:
        return tuple(self._by_kind.values())

    def raise_any(self) -> None:
        if self._by_kind:
            raise LoraBridgeError(self.all())


def explain_os_errors(function: Callable[P, R]) -> Callable[P, R]:
    """A full disk or an unreadable file is bad input like any other."""

    @functools.wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise LoraBridgeError(
                f"{where}{error.strerror or error}", "Check the path, its permissions and the free space."
            ) from error

    return explained
