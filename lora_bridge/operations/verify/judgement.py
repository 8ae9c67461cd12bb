"""From log-probabilities to a verdict. Every gap is held against the noise that was measured beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...common.errors import Finding, FindingKind
from ...common.messages import operation
from .copies import Copies
from .effects import DROPPED_ADVICE
from .reference import Reference, counted
from .scores import Gap, Scores, Served, gap_between, tolerance_for

Outcome = Literal["applied", "dropped", "different", "cannot tell"]

_OUTCOMES: dict[FindingKind, Outcome] = {  # the first that any finding has
    FindingKind.DROPPED: "dropped",
    FindingKind.MISREAD: "different",
    FindingKind.UNPROVED: "cannot tell",
}


_OTHER_BASE = 0.3  # a mean gap between bare models that no rounding explains


@dataclass(frozen=True)
class Judgement:
    """The figures, as `Verification` describes them, and what is wrong."""

    effect: float
    noise: float
    tolerance: float
    gap: Gap | None
    bare_gap: Gap | None
    findings: Sequence[Finding] = ()

    @property
    def outcome(self) -> Outcome:
        """All that in a word."""
        kinds = {finding.kind for finding in self.findings}
        return next((outcome for kind, outcome in _OUTCOMES.items() if kind in kinds), "applied")


def judge(
    served: Served, reference: Reference | None, copies: Copies | None, faults: Sequence[Finding], has_own_file: bool
) -> Judgement:
    """`faults` are those that the adapter's own file is known to have in this server, which may have that file."""
    noise = copies.noise if copies else served.repeat.mean
    if reference:
        bare = None if reference.bare is None else counted(reference.bare, reference.adapted)
        found = _compare(served, noise, reference.title, counted(reference.adapted, reference.adapted), bare)
    elif copies:
        found = _compare(served, noise, "a fresh copy", copies.whole, served.bare)
        found = replace(found, bare_gap=served.repeat)
    else:
        found = Judgement(gap_between(served.adapted, served.bare).mean, noise, tolerance_for(noise), None, None)
        found = replace(found, findings=[_no_effect(served.name, found)] if found.effect <= found.tolerance else [])
    findings = [*found.findings, *(_kind_dropped(kind, has_own_file) for kind in (copies.dropped if copies else ()))]
    if has_own_file:
        findings += [replace(fault, advice=(push_it(),)) for fault in faults]
    elif faults and not copies and found.outcome in ("dropped", "different"):
        suspicions = (f"If it was given this file as it stands: {fault.problem}." for fault in faults)
        findings[0] = replace(findings[0], advice=(*suspicions, *findings[0].advice))
    return replace(found, findings=findings)


def _compare(served: Served, reference_noise: float, title: str, adapted: Scores, bare: Scores | None) -> Judgement:
    gap, bare_gap = gap_between(served.adapted, adapted), gap_between(served.bare, bare) if bare else None
    noise = max(reference_noise, bare_gap.mean if bare_gap else 0)
    found = Judgement(gap_between(served.adapted, served.bare).mean, noise, tolerance_for(noise), gap, bare_gap)
    due = gap_between(adapted, bare or served.bare).mean  # the effect that it should have
    figures = f"a mean gap of {gap.mean:.2g}, where noise explains {found.tolerance:.2g}"
    if noise > max(_OTHER_BASE, tolerance_for(reference_noise)):
        problem = f"the server has another base: with no adapter, its mean gap to {title} is {noise:.2g}"
        finding = Finding(
            problem, ("Start it with the base that the adapter was trained on.",), kind=FindingKind.MISREAD
        )
    elif gap.mean > found.tolerance and bare is None:
        problem = f"the test cannot tell whether {served.name} is another adapter, or the trainer only rounds otherwise"
        advice = f"To {title} it has {figures}. Save base_logprobs too, which show the trainer's share of the noise."
        finding = Finding(problem, (advice,), kind=FindingKind.UNPROVED)
    elif gap.mean > found.tolerance and found.effect <= tolerance_for(reference_noise):
        finding = _no_effect(served.name, found)
    elif gap.mean > found.tolerance:
        problem = f"{served.name} does not compute what {title} does: {figures}"
        advice = "It may be another step, at another scale, or applied in part."
        finding = Finding(problem, (advice, push_it()), kind=FindingKind.MISREAD)
    elif due <= 2 * found.tolerance:  # then a server without the adapter might have come this far too
        problem = f"the test cannot tell: this adapter moves log-probabilities by {due:.2g}, and noise by {noise:.2g}"
        advice = "Verify a step that has been trained for longer. If the noise is large, the server has another base."
        finding = Finding(problem, (advice,), kind=FindingKind.UNPROVED)
    else:
        return found
    return replace(found, findings=[finding])


def _no_effect(name: str, found: Judgement) -> Finding:
    problem = f"{name} has no effect: it moves log-probabilities by {found.effect:.2g}, which is within the noise"
    advice = [push_it()]
    if found.gap is None:
        advice.append("One that has hardly been trained does the same.")
    return Finding(problem, tuple(advice), kind=FindingKind.DROPPED)


def _kind_dropped(kind: str, has_own_file: bool) -> Finding:
    flags = DROPPED_ADVICE.format(merge=operation("merge"))
    problem = f"the server drops {kind}: loaded alone, these modules have no effect"
    return Finding(problem, (push_it() if has_own_file else flags,), kind=FindingKind.DROPPED)


def push_it() -> str:
    """The remedy for most causes."""
    return f"Load the adapter with {operation('push')}, which converts it for this server."
