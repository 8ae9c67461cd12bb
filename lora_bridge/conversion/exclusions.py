"""Patterns that leave parts of an adapter out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import translate

from ..common.spelling import option


class Exclusions:
    """Tells which names the user has left out. A pattern is whole dotted segments, with `*` as a wildcard.

    >>> excluded = Exclusions(["a.b", "c*"])
    >>> excluded("x.a.b.y"), excluded("x.a.bb"), excluded("x.cc")
    (True, False, True)

    Attributes:
        patterns: As they were given.
        matched: For each pattern that has matched, the first name that it did.
    """

    def __init__(self, patterns: Sequence[str] | None) -> None:
        self.patterns = list(patterns or [])
        self.matched: dict[str, str] = {}
        self._compiled = {pattern: re.compile(translate(f"*.{pattern}.*")) for pattern in self.patterns}

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def __call__(self, name: str) -> bool:
        """Whether the name is left out."""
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
