"""What a caller can state about a source, and ask of a target. Each keyword is a flag of the command as well."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import translate
from typing import Any, Literal, TypedDict

from ..base import dtypes, limits
from ..base.errors import LoraBridgeError

Orientation = Literal["standard", "transposed"]


class Hints(TypedDict, total=False):
    model: str | os.PathLike[str] | Mapping[str, Any] | Any  # or a transformers config object
    exclude: Sequence[str] | None
    orientation: Orientation | None
    packing: Literal["rank-major", "by-expert"] | None
    row_order: Literal["hf", "megatron"] | None
    source_alpha: float | None
    source_tp: int | None
    source_etp: int | None
    expert_fc2: Literal["as-trained", "as-stored"] | None


class Wishes(TypedDict, total=False):
    tp: int | None
    ep: int | None
    pp: int | None
    etp: int | None
    rank: int | None
    alpha: float | None
    dtype: str | Any  # or a torch dtype
    lossy: bool | None
    peft_version: str | None
    transformers_version: int | None
    layer_keys: Literal["stacked", "separate"] | None


class Options(Hints, Wishes, total=False):
    pass


CHOICES: Mapping[str, tuple[object, ...]] = {
    "orientation": ("standard", "transposed"),
    "packing": ("rank-major", "by-expert"),
    "row_order": ("hf", "megatron"),
    "expert_fc2": ("as-trained", "as-stored"),
    "transformers_version": (4, 5),
    "layer_keys": ("stacked", "separate"),
}
_COUNTS = {"rank": limits.RANK} | dict.fromkeys(("tp", "ep", "pp", "etp", "source_tp", "source_etp"), limits.SHARDS)


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def is_scale(value: Any) -> bool:
    """Whether this can be an alpha: a number that is neither 0 nor absurd."""
    return type(value) in (int, float) and 1e-30 < abs(value) < 1e30 and math.isfinite(value)


def validate(options: Mapping[str, Any], known: Collection[str]) -> None:
    for keyword, value in options.items():
        if keyword not in known:
            raise TypeError(f"unexpected keyword argument {keyword!r}")
        if value is None:
            continue
        if keyword in CHOICES and value not in CHOICES[keyword]:
            expected = " or ".join(map(str, CHOICES[keyword]))
        elif keyword in _COUNTS and not (type(value) is int and 1 <= value <= _COUNTS[keyword]):
            expected = f"an int from 1 to {_COUNTS[keyword]}"
        elif keyword.endswith("alpha") and not is_scale(value):
            expected = "a number other than 0"
        else:
            if keyword == "dtype":
                dtypes.parse(value)
            continue
        raise LoraBridgeError(f"{flag(keyword)} is {value!r}, but must be {expected}")


def subset(options: Mapping[str, Any], keywords: Collection[str]) -> Any:
    return {key: value for key, value in options.items() if key in keywords and value is not None}


class Exclusions:
    """`--exclude`: whole dotted segments of a name, with `*` as a wildcard. It remembers what it matched."""

    def __init__(self, patterns: Sequence[str] | None) -> None:
        patterns = [patterns] if isinstance(patterns, str) else patterns or []
        self._tests: dict[str, Callable[[str], object]] = {
            pattern: re.compile(translate(f"*.{pattern}.*")).match for pattern in patterns
        }
        self.matched: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._tests)

    def __call__(self, name: str) -> bool:
        hits = [pattern for pattern, test in self._tests.items() if test(f".{name}.")]
        for pattern in hits:
            self.matched.setdefault(pattern, name)
        return bool(hits)

    def notes(self) -> list[str]:
        return [
            f"--exclude {pattern} left out {self.matched[pattern]} and its like"
            if pattern in self.matched
            else f"--exclude {pattern} matches nothing"
            for pattern in self._tests
        ]
