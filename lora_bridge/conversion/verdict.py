"""What a consumer will do with an adapter as it stands."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..errors import FindingKind, Findings

# From worst to best. A refusal stops the whole load, so it outranks the silent ones.
Outcome = Literal["refused", "misread", "dropped", "unproved", "applied"]
Problem = tuple[Outcome, str]  # what a consumer does, and why

_FINDINGS: dict[Outcome, tuple[FindingKind, str]] = {
    "refused": (FindingKind.REFUSED, "refuses"),
    "misread": (FindingKind.MISREAD, "silently misreads"),
    "dropped": (FindingKind.DROPPED, "silently drops"),
    "unproved": (FindingKind.UNPROVED, "is not proved to apply"),
}


@dataclass
class Verdict:
    """A format's `predict` fills one in.

    Attributes:
        consumer: Its name, for messages.
        findings: One for each reason why it does not apply the adapter.
        notes: For the user.
        excludes: Patterns for what even a conversion must leave out.
        mendable: False if the cause lies outside the adapter, so that no conversion helps.
    """

    consumer: str
    findings: Findings = field(default_factory=Findings)
    notes: list[str] = field(default_factory=list)
    excludes: set[str] = field(default_factory=set)
    mendable: bool = True
    _outcomes: set[Outcome] = field(default_factory=set)

    def add(self, outcome: Outcome, subject: str, reason: str) -> None:
        """Say what the consumer does with `subject`: a tensor, a field or a file."""
        self._outcomes.add(outcome)
        kind, verb = _FINDINGS[outcome]
        self.findings.add(kind, f"{self.consumer} {verb} {subject}: {reason}", group=reason)

    def add_problem(self, subject: str, problem: Problem | None) -> None:
        """As `add`, if there is a problem."""
        if problem:
            outcome, reason = problem
            self.add(outcome, subject, reason)

    def add_unproved(self, family: str) -> None:
        """Say that the consumer's own code has not been run on this model type."""
        self.add("unproved", "this adapter", f"it has not been run on a {family} model")
        self.mendable = False

    @property
    def outcome(self) -> Outcome:
        """The worst that happens to any part of the adapter."""
        return worst(self._outcomes)


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """The worst of these outcomes, or "applied" if there are none."""
    return min(outcomes, key=get_args(Outcome).index, default="applied")
