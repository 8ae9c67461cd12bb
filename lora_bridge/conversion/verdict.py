"""What a consumer will do with an adapter. Its writer refuses what it cannot apply, and its verdict names that."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..adapter.adapter import Adapter
from ..adapter.extras import Extra, report_extras
from ..adapter.piece import Piece
from ..architectures.site import EMBEDDINGS, Site
from ..architectures.spec import ModelSpec
from ..common import limits
from ..common.errors import FindingKind, Findings
from ..common.messages import operation, option
from ..storage.documents import read_bounded
from ..storage.file_kinds import CONFIG_FILE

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


# How far a format goes on one model type. docs/tested.md explains each.
Support = Literal["proved", "in part", "unproved", "refused"]


# Given a module of a site: what the consumer does with its adapter, unless it applies it.
Unsupported = Callable[[ModelSpec, Site, str], Problem | None]


def refuse_unsupported(adapter: Adapter, consumer: str, unsupported: Unsupported, held: Sequence[Extra] = ()) -> None:
    """Before writing for a consumer: everything in the adapter must be something that it will apply, or is `held`."""
    findings = Findings()
    report_extras((extra for extra in adapter.extras if extra not in held), consumer, findings)
    for site, piece in adapter.each_piece():
        for leaf, (_, reason) in _problems(adapter, site, piece, unsupported):
            pattern = _pattern(adapter.spec, site, leaf, unsupported)
            findings.add(
                FindingKind.UNSUPPORTED,
                f"{consumer} cannot apply {site.name(leaf)}: {reason}",
                f"Leave it out with {option('exclude', pattern)}, or use merged weights ({operation('merge')}).",
                group=pattern,
            )
    findings.raise_any()


def add_unsupported(verdict: Verdict, adapter: Adapter, site: Site, piece: Piece, unsupported: Unsupported) -> bool:
    """Add what the piece has of such modules to the verdict. Returns whether it has any."""
    problems = list(_problems(adapter, site, piece, unsupported))
    for leaf, problem in problems:
        verdict.add_problem(piece.key, problem)
        verdict.excludes.add(_pattern(adapter.spec, site, leaf, unsupported))
    return bool(problems)


def _pattern(spec: ModelSpec, site: Site, leaf: str, unsupported: Unsupported) -> str:
    """A tower is left out whole only if the consumer takes none of it."""
    beside = (other for other in spec.sites if other.tower == site.tower)
    if site.tower and any(not unsupported(spec, other, other.leaf) for other in beside):
        return site.name_in_layer(leaf)
    return site.pattern(leaf)


def _problems(adapter: Adapter, site: Site, piece: Piece, unsupported: Unsupported) -> Iterator[tuple[str, Problem]]:
    for leaf in site.leaves(piece.layout):
        if adapter.spec.resized_from and site.role in EMBEDDINGS:
            yield leaf, ("refused", "it is for a vocabulary of another size")
        elif problem := unsupported(adapter.spec, site, leaf):
            yield leaf, problem


def add_if_not_whole(verdict: Verdict, adapter: Adapter) -> bool:
    """Add that the consumer refuses all but one file of PEFT's kind, and return whether the adapter is another."""
    is_another = adapter.stored.kind != "whole" or not adapter.stored.like_peft
    if is_another:
        verdict.add("refused", "this folder", "it reads one adapter_model file")
    return is_another


def add_if_not_utf8(verdict: Verdict, adapter: Adapter) -> None:
    """Add that the consumer refuses the config, if it is not UTF-8."""
    folder = adapter.origin.folder
    if folder and (folder / CONFIG_FILE).is_file():
        start = read_bounded(folder / CONFIG_FILE, limits.CONFIG_BYTES)[:4]
        if json.detect_encoding(start) != "utf-8":
            verdict.add("refused", CONFIG_FILE, "it reads only UTF-8, with no byte order mark")


def add_if_another_file(verdict: Verdict, adapter: Adapter, names: Sequence[str]) -> None:
    """Add a problem unless the file that we read is the first of these `names` that the folder has."""
    weights = adapter.origin.weights
    if weights is None:
        return
    taken = next((name for name in names if weights.with_name(name).exists()), None)
    if taken is None:
        verdict.add("refused", weights.name, f"it looks for {' or '.join(names)}")
    elif taken != weights.name:
        verdict.add("misread", "this folder", f"it reads {taken}, and not {weights.name}")


@dataclass(frozen=True)
class Consumer:
    """A server or a trainer, which applies only some of what an adapter can have.

    Attributes:
        name: For messages.
        unsupported: The modules that it cannot adapt.
        holds: Those of an adapter's extras that it takes beside the pairs.
    """

    name: str
    unsupported: Unsupported
    holds: Callable[[Adapter], Sequence[Extra]] = lambda _: ()

    def unheld(self, adapter: Adapter) -> list[Extra]:
        """The extras that it has no place for."""
        held = self.holds(adapter)
        return [extra for extra in adapter.extras if extra not in held]
