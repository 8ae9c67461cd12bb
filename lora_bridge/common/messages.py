"""Putting names, numbers, options and command lines into messages.

Advice names an option as its reader would type it: as a keyword in Python, and as a flag in the command.
"""

import json
import os
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_LONGEST_LINE = 1000


def is_printable(text: str) -> bool:
    """As `str.isprintable`, but with the wide and unbreakable spaces that names of folders have."""
    return text.isprintable() or all(c.isprintable() or unicodedata.category(c) == "Zs" for c in text)


def printable(text: object, whole: bool = False) -> str:
    """One line in which control characters, which a file may hold, are escaped and cannot drive the terminal."""
    line = str(text)
    if len(line) > _LONGEST_LINE and not whole:
        line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    return line if is_printable(line) else "".join(c if is_printable(c) else ascii(c)[1:-1] for c in line)


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and a count of the rest.

    >>> listing(range(5), most=2)
    '0, 1 and 3 more'
    """
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def percent(share: float) -> str:
    """A percentage, with enough digits that a small share does not read as none.

    >>> percent(0.00042)
    '0.042%'
    """
    return f"{100 * share:.3g}%"


def byte_size(nbytes: float) -> str:
    """A number of bytes, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5 or unit == "GB":
            break
        nbytes /= 1000
    return f"{nbytes:.3g} {unit}"


def number_runs(numbers: list[int]) -> str:
    """Sorted numbers, with each run as its two ends.

    >>> number_runs([0, 1, 2, 4])
    '0-2, 4'
    """
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    texts = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return ", ".join(texts) if len(texts) <= 4 else f"{', '.join(texts[:3])} ... {texts[-1]} ({len(numbers)})"


def shell_word(word: str) -> str:
    """One word for the shell. What a terminal must not be sent is spelled as bytes, which bash and zsh read."""
    if is_printable(word):
        return shlex.quote(word)
    spelled = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(spelled)}'"


def shell_line(words: Iterable[str]) -> str:
    """A command in which each word stays one."""
    return " ".join(map(shell_word, words))


_in_command = ContextVar("in_command", default=False)
_taken_elsewhere: ContextVar[Mapping[str, str] | None] = ContextVar("taken_elsewhere", default=None)
_FLAGS = {"consumer": "--for", "weights": "--weight"}
_TAKE_LISTS = ("exclude", "include", "allow")


@contextmanager
def as_flags() -> Iterator[None]:
    """Within this, options are spelled as the command's flags."""
    token = _in_command.set(True)
    try:
        yield
    finally:
        _in_command.reset(token)


@contextmanager
def lacking(owners: Mapping[str, str]) -> Iterator[None]:
    """Within this, advice sends its reader to another operation for these options. `owners` names one for each."""
    is_outermost = _taken_elsewhere.get() is None  # the user knows only the call that they made
    token = _taken_elsewhere.set(owners if is_outermost else _taken_elsewhere.get())
    try:
        yield
    finally:
        _taken_elsewhere.reset(token)


def flag(keyword: str) -> str:
    """The command's flag for a keyword."""
    return _FLAGS.get(keyword, "--" + keyword.replace("_", "-"))


def option(keyword: str, value: object = None) -> str:
    """An option, with the value to give it if there is one.

    >>> option("source_alpha", 16), option("lossy", True), option("exclude", "visual")
    ('source_alpha=16', 'lossy=True', 'exclude=["visual"]')
    >>> with as_flags():
    ...     option("source_alpha", 16), option("lossy", True), option("exclude", "visual")
    ('--source-alpha 16', '--lossy', '--exclude visual')
    """
    owner = (_taken_elsewhere.get() or {}).get(keyword)
    if _in_command.get():
        return as_flag(keyword, value) + (f" (to {operation(owner)})" if owner else "")
    if isinstance(value, str):
        value = json.dumps([value] if keyword in _TAKE_LISTS else value)
    if owner:
        return f"{owner}(..., {keyword}={'...' if value is None else value})"
    return f"`{keyword}`" if value is None else f"{keyword}={value}"


def as_flag(keyword: str, value: object) -> str:
    """An option and its value, as the command takes them."""
    return flag(keyword) if value is None or value is True else f"{flag(keyword)} {value}"


def operation(name: str) -> str:
    """A command, or the function of the same name."""
    return f"lora-bridge {name}" if _in_command.get() else f"lora_bridge.{name}"
