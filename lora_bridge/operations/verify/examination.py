"""The tests that `verify` makes of one adapter in one server."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...adapter.adapter import Adapter, squared_norm
from ...architectures.site import Site
from ...common.errors import Finding, FindingKind, LoraBridgeError, explain_os_errors
from ...common.messages import listing, operation, option
from ...conversion.options import ReadOptions
from ...servers.connection import NoAnswer
from ...servers.versions import is_pushed, through_folder, version_in
from ...sources.opening import open_one
from ..combine import weighted_sum
from ..diff import diff
from .copies import Copies, exported, known_faults, scratch_for, try_copies
from .judgement import Judgement, judge, push_it
from .probes import group_of
from .reference import PeftReference, Reference, counted
from .scores import Scorer, Served, gap_between, tolerance_for

# A few tokens give only a rough measure of the noise, so a stale cache must also be this far off.
_SHARE_OF_EFFECT = 0.1


class Examination:
    """`through` is the folder that the user has given, if any."""

    def __init__(
        self, adapter: Adapter, scorer: Scorer, served: Served, through: str | os.PathLike[str] | None
    ) -> None:
        self._adapter, self._scorer, self._served = adapter, scorer, served
        self._server, self._needs_copies = scorer.server, through is not None
        self._through = None if through is None else through_folder(through)

    def judge(self, folder: str, reference: Reference | None) -> tuple[Judgement, Copies | None]:
        """`folder` is the one that the server was given."""
        adapter, served = self._adapter, self._served
        faults = [] if is_pushed(folder) else known_faults(adapter, self._server)
        is_served_from_source = adapter.origin.folder is not None and os.path.normpath(folder) == os.path.abspath(
            adapter.origin.folder
        )
        found = judge(served, reference, None, faults, is_served_from_source)
        if reference and not self._needs_copies and found.outcome in ("applied", "cannot tell"):
            return found, None
        try:
            self._server.require_takes(adapter)
            copies = try_copies(adapter, folder, self._scorer, served, self._through)
        except LoraBridgeError as error:
            if self._needs_copies or isinstance(error, NoAnswer):
                raise
            return (found if reference else replace(found, findings=[*found.findings, _cannot_tell(error)])), None
        return judge(served, reference, copies, faults, copies.has_own_file), copies

    def read_back(self, folder: str) -> list[Finding]:
        """Where the workers hold something else than the adapter, if the server can tell."""
        if not self._server.reads_back:
            return []
        with scratch_for(self._through, self._server) as scratch:
            export = exported(self._adapter, self._server, scratch)
        # Another's file may hold the same update in other factors.
        return self._server.differences(self._served.name, export, is_exact=is_pushed(folder))

    def stale_cache(self, gap: float, found: Judgement) -> Finding | None:
        """`gap` is the adapter's, between scores through the prefix cache and without it."""
        if gap <= max(found.tolerance, _SHARE_OF_EFFECT * found.effect):
            return None
        if gap <= tolerance_for(self._scorer.cache_gap(None)):
            return None
        problem = f"the prefix cache has what an earlier {self._served.name} made of a prompt: the gap is {gap:.2g}"
        advice = f"Load the adapter under a name that the server has not had, with {operation('push')}."
        return Finding(problem, (advice,), kind=FindingKind.MISREAD)

    def misapplied_place(self, peft: PeftReference, copies: Copies, found: Judgement) -> Finding | None:
        """Where the server computes something else than PEFT, even with a fresh copy."""
        if found.gap is None or found.gap.mean <= found.tolerance:
            return None
        if gap_between(copies.whole, self._served.adapted).mean > found.tolerance:
            return None

        def differs(part: Adapter) -> bool:
            expected = peft.with_adapter(part).adapted
            with self._server.temporarily(exported(part, self._server, scratch)) as name:
                return gap_between(self._scorer.score(name), counted(expected, expected)).mean > found.tolerance

        with scratch_for(self._through, self._server) as scratch:
            place = find_place(self._adapter, differs)
        advice = f"Serve merged weights ({operation('merge')}), or merge just those modules."
        problem = f"the server applies {place} otherwise than PEFT does, even when that is loaded alone"
        return Finding(problem, (advice,), kind=FindingKind.MISREAD) if place else None


def _cannot_tell(error: LoraBridgeError) -> Finding:
    cause = error.findings[0]
    problem = f"the test cannot tell whether all of it is served, since it could load no copy: {cause.problem}"
    advice = f"Or compare with PEFT, by {option('against', 'peft')}."
    return Finding(problem, (*cause.advice, advice), kind=FindingKind.UNPROVED)


_SAME_BUT_FOR_SCALE = 0.01  # a rescaling may have been rounded


def cause_in_files(adapter: Adapter, folder: str) -> Finding | None:
    """How the folder that the server was given differs from the adapter. None if it does not, or cannot be read."""
    if not (os.path.isabs(folder) and os.path.isdir(folder)):
        return None
    try:
        served = open_one(folder, ReadOptions(model=adapter.spec.config, allow=["missing-layers"]))
        difference = explain_os_errors(diff)(adapter, served)
    except LoraBridgeError:
        return None
    if difference.same:
        return None
    has, modules = f"the server has {version_in(folder)}", difference.modules
    are_one_sided = len(modules) < difference.compared and all(math.isclose(module.error, 1) for module in modules)
    if are_one_sided and _adds_nothing(adapter, served):
        problem = f"{has}, which lacks {listing([module.module for module in modules], 4)}"
        return Finding(problem, (push_it(),), kind=FindingKind.DROPPED)
    ratio = math.sqrt(squared_norm(served) / (squared_norm(adapter) or math.inf))
    if abs(ratio - 1) > _SAME_BUT_FOR_SCALE / 2 and _is_scaled(adapter, served, ratio):
        advice = f"Check lora_alpha on both sides, and any {option('source_alpha')}."
        problem = f"{has}, which is this adapter at {ratio:.3g} times its scale"
        return Finding(problem, (advice, push_it()), kind=FindingKind.MISREAD)
    problem = f"{has}, which is another step or another adapter: {len(modules)} of {difference.compared} modules differ"
    return Finding(problem, (push_it(),), kind=FindingKind.MISREAD)


def _adds_nothing(adapter: Adapter, served: Adapter) -> bool:
    """If the server's is a part of it, that part and the rest add up to the whole."""
    rest = weighted_sum([adapter, served], [1, -1])
    return math.isclose(squared_norm(served) + squared_norm(rest), squared_norm(adapter), rel_tol=1e-3)


def _is_scaled(adapter: Adapter, served: Adapter, ratio: float) -> bool:
    return ratio > 0 and diff(weighted_sum([adapter], [ratio]), served, tolerance=_SAME_BUT_FOR_SCALE).same


def find_place(adapter: Adapter, differs: Callable[[Adapter], bool]) -> str | None:
    """By halves, one layer's kind of module that alone makes the server differ from the reference."""
    groups: dict[tuple[int | None, str], list[Site]] = {}
    for site in adapter.pieces:
        groups.setdefault((site.layer, group_of(site)), []).append(site)

    def part(places: Sequence[tuple[int | None, str]]) -> Adapter:
        pieces = {site: adapter.pieces[site] for place in places for site in groups[place]}
        return replace(adapter, pieces=pieces, extras=())

    places = list(groups)
    while len(places) > 1:
        halves = places[: len(places) // 2], places[len(places) // 2 :]
        places = next((half for half in halves if differs(part(half))), [])
    for layer, kind in places:
        return kind.rstrip(".") + ("" if layer is None else f" in layer {layer}")
    return None
