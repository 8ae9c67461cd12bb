"""Notes, which go into a result and to the log."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Self

from .messages import as_flag, option, printable

_logged: ContextVar[set[str] | None] = ContextVar("logged", default=None)


class NamedOption(NamedTuple):
    """An option in a note, with the value that it had if that matters."""

    keyword: str
    value: object = None


class Note(str):
    """Something worth saying that leaves a result right. `with_flags` is its text as the command would print it.

    >>> note = Note(NamedOption("exclude", "visual"), " matches nothing")
    >>> str(note), note.with_flags
    ('exclude=["visual"] matches nothing', '--exclude visual matches nothing')
    """

    with_flags: str

    def __new__(cls, *parts: str | NamedOption) -> Self:
        """Join the parts, with each option as the caller would type it."""
        note = super().__new__(cls, "".join(part if isinstance(part, str) else option(*part) for part in parts))
        note.with_flags = "".join(
            getattr(part, "with_flags", part) if isinstance(part, str) else as_flag(*part) for part in parts
        )
        return note


@contextmanager
def logging_once() -> Iterator[None]:
    """Within this, no note is logged twice."""
    outer = _logged.get()
    token = _logged.set(set() if outer is None else outer)
    try:
        yield
    finally:
        _logged.reset(token)


def log_notes(notes: Iterable[str]) -> None:
    """Log each as a warning. A public function logs its result's, so call this only to be heard before a long job."""
    for note in notes:
        if note not in (_logged.get() or ()):
            logging.getLogger("lora_bridge").warning("%s", printable(note))
            skip_notes([note])


def skip_notes(notes: Iterable[str]) -> None:
    """Keep these out of the log, since an earlier call or another rank has them in its own."""
    logged = _logged.get()
    if logged is not None:
        logged.update(notes)
