"""Which release of another tool a result is for. Every tool's is chosen in this way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..common.spelling import option
from ..common.text import listing
from ..common.versions import Version, dotted, installed_version, parse_version
from ..errors import FindingKind, LoraBridgeError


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
