"""PEFT's regular expressions over module names, under a time limit."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ...common import limits
from ...errors import LoraBridgeError

_PLAIN_NAME = re.compile(r"\^?(?:\w|\\?\.)+")
_FEW = 64


def suffixes(name: str) -> Iterator[str]:
    """Each dotted ending of a name, shortest first."""
    start = len(name)
    while start >= 0:
        start = name.rfind(".", 0, start)
        yield name[start + 1 :]


class Patterns:
    """The keys of `rank_pattern` or `alpha_pattern`, or with `whole`, a `target_modules` string."""

    def __init__(self, field: str, patterns: Iterable[str], whole: bool = False) -> None:
        self._field, self._seconds_left = field, limits.PATTERN_SECONDS
        self._patterns = list(patterns)
        self._plain: dict[str, int] = {}
        self._compiled: list[tuple[int, Any]] = []
        for index, pattern in enumerate(self._patterns):
            # A long table lists modules one by one, and looking those up beats trying each on every name.
            if len(self._patterns) > _FEW and _PLAIN_NAME.fullmatch(pattern):
                self._plain.setdefault(pattern.replace("\\", ""), index)
            else:
                self._compiled.append((index, self._compile(pattern, whole)))

    def first(self, name: str) -> str | None:
        """The first pattern that matches the end of the name, from a dot on."""
        best = len(self._patterns)
        if self._plain:
            best = min(self._plain.get(ending, best) for ending in (f"^{name}", *suffixes(name)))
        for index, compiled in self._compiled:
            if index > best:
                break
            started = time.monotonic()
            try:
                matched = compiled.match(name, timeout=self._seconds_left)
            except (TimeoutError, MemoryError):
                matched, self._seconds_left = None, 0
            self._spend(started, self._patterns[index])
            if matched:
                return self._patterns[index]
        return self._patterns[best] if best < len(self._patterns) else None

    def _compile(self, pattern: str, whole: bool) -> Any:
        import regex  # unlike `re`, it can time out

        started = time.monotonic()
        if len(pattern) > limits.PATTERN_LENGTH:
            raise self._refusal(pattern, f"is longer than the limit of {limits.PATTERN_LENGTH} characters")
        counts = ("".join(filter(str.isdigit, count)) for count in re.findall(r"\{([^{},]*)", pattern))
        if math.prod(max(int(count), 1) for count in counts if count.isdecimal()) > limits.PATTERN_REPEATS:
            raise self._refusal(pattern, f"repeats more than the limit of {limits.PATTERN_REPEATS} times")
        try:
            compiled = regex.compile(rf"(?:{pattern})\Z" if whole else rf"(.*\.)?({pattern})$")
        except Exception as error:  # besides regex.error, its parser lets others escape
            raise self._refusal(pattern, f"is no regular expression ({error})") from None
        self._spend(started, pattern)
        return compiled

    def _spend(self, started: float, pattern: str) -> None:
        self._seconds_left -= time.monotonic() - started
        if self._seconds_left <= 0:
            raise self._refusal(pattern, f"takes longer than the limit of {limits.PATTERN_SECONDS:g} seconds")

    def _refusal(self, pattern: str, why: str) -> LoraBridgeError:
        return LoraBridgeError(f"{self._field} has {pattern!r}, which {why}", "Mend it in adapter_config.json.")
