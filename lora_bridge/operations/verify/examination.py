"""The tests that `verify` makes of one adapter in one server."""

from __future__ import annotations

import os
from dataclasses import replace

from ...adapter import Adapter
from ...common.spelling import operation, option
from ...errors import Finding, FindingKind, LoraBridgeError
from ...servers.connection import NoAnswer
from ...servers.versions import is_pushed, through_folder
from .causes import find_place
from .copies import Copies, exported, known_faults, scratch_folder, try_copies
from .gaps import gap_between, tolerance_for
from .judgement import Judgement, judge
from .reference import PeftReference, Reference, counted
from .scores import Scorer, Served

# A few tokens give only a rough measure of the noise, so a stale cache must also be this far off.
_SHARE_OF_EFFECT = 0.1


class Examination:
    """`through` is the folder that the user has given, if any."""

    def __init__(
        self, adapter: Adapter, scorer: Scorer, served: Served, through: str | os.PathLike[str] | None
    ) -> None:
        self._adapter, self._scorer, self._served = adapter, scorer, served
        self._server, self._through, self._needs_copies = scorer.server, through_folder(through), through is not None

    def judge(self, folder: str, reference: Reference | None) -> tuple[Judgement, Copies | None]:
        """`folder` is the one that the server was given."""
        adapter, served = self._adapter, self._served
        faults = [] if is_pushed(folder) else known_faults(adapter, self._server)
        is_own = adapter.origin.folder is not None and os.path.normpath(folder) == os.path.abspath(
            adapter.origin.folder
        )
        found = judge(served, reference, None, faults, is_own)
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

        with scratch_folder(self._through, self._server) as scratch:
            place = find_place(self._adapter, differs)
        advice = f"Serve merged weights ({operation('merge')}), or merge just those modules."
        problem = f"the server applies {place} otherwise than PEFT does, even when that is loaded alone"
        return Finding(problem, (advice,), kind=FindingKind.MISREAD) if place else None


def _cannot_tell(error: LoraBridgeError) -> Finding:
    cause = error.findings[0]
    problem = f"the test cannot tell whether all of it is served, since it could load no copy: {cause.problem}"
    advice = f"Or compare with PEFT, by {option('against', 'peft')}."
    return Finding(problem, (*cause.advice, advice), kind=FindingKind.UNPROVED)
