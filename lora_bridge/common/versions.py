"""Releases of other tools, and choosing the one that a result is for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .errors import FindingKind, LoraBridgeError
from .messages import listing, option

Version = tuple[int, int, int]


def parse_version(stamp: object) -> Version | None:
    """The numbers of a release: `0.18.2.dev0@1a2b3c` is (0, 18, 2)."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", stamp.strip()) if isinstance(stamp, str) else None
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


def installed_version(package: str) -> str | None:
    """The release of a package in this environment. It is not imported."""
    import importlib.metadata

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed_transformers() -> int:
    """4 or 5. A later one is taken to be like 5."""
    return min((parse_version(installed_version("transformers")) or (5,))[0], 5)


def dotted(version: tuple[int, ...]) -> str:
    """A release as its users write it."""
    return ".".join(map(str, version))


class ChosenRelease(NamedTuple):
    """A release. `is_assumed` means that nothing told which, so it is the newest that we test."""

    version: Version
    is_assumed: bool = False

    def __str__(self) -> str:
        return dotted(self.version)


def choose_release(named: str | None, package: str, newest: Version) -> ChosenRelease:
    """The one that the user names, or else the one that is installed here, or else the newest that we test."""
    version = parse_version(named or installed_version(package))
    return ChosenRelease(version) if version else ChosenRelease(newest, is_assumed=True)


def release_needed(tool: str, keyword: str, difference: str, choices: Sequence[str]) -> LoraBridgeError:
    """The refusal for when the release is assumed, and another one would do something else with no error."""
    return LoraBridgeError(
        f"{tool} is not installed here, and its release matters: {difference}",
        f"Give {option(keyword)} the release that is to load it: {listing(choices, len(choices))}.",
        kind=FindingKind.RELEASE,
    )
