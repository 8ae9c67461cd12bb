"""How faithful a result is to its source."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from ..adapter import Adapter, Change
from ..adapter.left_out import Omission

Kept = Literal["bit-exact", "same update", "lossy"]


@dataclass
class Fidelity:
    """A record that grows as values are written.

    Attributes:
        changes: What was done to them, besides moving them.
        errors: The relative error of each module that was rounded or truncated.
        lossy: Some of the update was given up.
    """

    changes: set[Change] = field(default_factory=set)
    errors: list[float] = field(default_factory=list)
    lossy: bool = False

    @staticmethod
    def combined(records: Iterable[Fidelity]) -> Fidelity:
        """The fidelity of a whole, from those of its shares."""
        total = Fidelity()
        for record in records:
            total.changes |= record.changes
            total.errors += record.errors
            total.lossy |= record.lossy
        return total

    def add_source(self, adapter: Adapter, omission: Omission) -> None:
        """Count what happened to the source on its way in, so that the summary is of all of it."""
        self.changes |= adapter.changes
        if adapter.left_out.updates or omission:
            self.changes.add("modules left out")
        if omission:
            self.errors.append(1.0)
            self.lossy = True

    @property
    def error(self) -> float:
        """That of the worst module."""
        return max(self.errors, default=0.0)

    @property
    def kept(self) -> Kept:
        """What was kept, in a word."""
        if self.lossy:
            return "lossy"
        return "same update" if self.changes else "bit-exact"
