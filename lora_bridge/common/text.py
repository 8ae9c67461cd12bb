"""Putting names and numbers into messages."""

import unicodedata
from collections.abc import Iterable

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
