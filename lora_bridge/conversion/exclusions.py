"""Patterns that name parts of an adapter."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import translate

from ..common import limits
from ..common.spelling import option

_RANGE = re.compile(r"(?<![^.])(\d{1,9})-(\d{1,9})(?![^.])")


class Exclusions:
    """Tells which names the user has left out, or kept. A pattern is whole dotted segments, with wildcards and ranges.

    >>> excluded = Exclusions(["a.b", "c*"])
    >>> excluded("x.a.b.y"), excluded("x.a.bb"), excluded("x.cc")
    (True, False, True)
    >>> [Exclusions(["n.2-10"])(f"x.n.{number}.y") for number in (1, 2, 10, 100)]
    [False, True, True, False]

    Attributes:
        patterns: As they were given.
        matched: For each pattern that has matched, the first name that it did.
    """

    def __init__(self, patterns: Sequence[str] | None) -> None:
        self.patterns = list(patterns or [])
        self.matched: dict[str, str] = {}
        self._compiled = {pattern: _compiled(pattern) for pattern in self.patterns}

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def __call__(self, name: str) -> bool:
        """Whether a pattern names this."""
        hits = [pattern for pattern, compiled in self._compiled.items() if compiled.match(f".{name}.")]
        for pattern in hits:
            self.matched.setdefault(pattern, name)
        return bool(hits)

    def notes(self) -> list[str]:
        """A note on what each pattern has matched."""
        return [
            f"{option('exclude', pattern)} left out {self.matched[pattern]} and its like"
            if pattern in self.matched
            else f"{option('exclude', pattern)} matches nothing"
            for pattern in self._compiled
        ]


def _compiled(pattern: str) -> re.Pattern[str]:
    expression = translate(f"*.{_RANGE.sub(chr(0), pattern)}.*")
    for match in _RANGE.finditer(pattern):
        numbers = range(int(match[1]), min(int(match[2]), limits.EXPERTS) + 1)
        expression = expression.replace(chr(0), f"(?:{'|'.join([match[0], *map(str, numbers)])})", 1)
    return re.compile(expression)
