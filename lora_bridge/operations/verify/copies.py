"""What a server computes with copies of an adapter, and of each kind of its modules, under temporary names."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from ...adapter.adapter import Adapter
from ...common.errors import Finding, FindingKind, LoraBridgeError
from ...common.notes import log_notes
from ...conversion.options import WriteOptions, pick
from ...conversion.verdict import Verdict
from ...servers.connection import NoAnswer
from ...servers.server import TEMPORARY, Export, Server
from ...servers.versions import Claims, is_pushed, new_version, through_folder
from ...tools.table import formats
from ..exports import export_for
from .effects import Effects, probes_of
from .probes import Probes
from .scores import Scorer, Scores, Served, gap_between, tolerance_for

_AT_ONCE = 4  # other tests of one server, whose folders are left alone


@dataclass(frozen=True)
class Copies:
    """What the copies showed.

    Attributes:
        whole: The scores with a fresh copy of the whole adapter.
        has_own_file: The server has the adapter's own file, which was therefore the one copied, and not our export.
        noise: The server's, which now includes what an adapter of zeros does to its rounding.
        applied: The kinds of module that have an effect.
        dropped: Those that have none, and the layers and experts in which one of the others has none.
    """

    whole: Scores
    has_own_file: bool
    noise: float
    applied: list[str]
    dropped: list[str]


def try_copies(adapter: Adapter, folder: str, scorer: Scorer, served: Served, through: Path | None) -> Copies:
    """`folder` is the one that the server was given. What a server drops depends on the file, so we copy that file."""
    server = scorer.server
    with ExitStack() as scratches:
        probes, whole = None if is_pushed(folder) else _own_file(adapter, server), None
        try:
            if probes:
                scratch = scratches.enter_context(_scratch_folder(through, server))
                whole = Effects(server, probes, scorer.score, scratch).scores_with(probes.whole)
        except NoAnswer:
            raise
        except LoraBridgeError:  # it refuses that file, so it has another
            pass
        tolerance = tolerance_for(served.repeat.mean)
        has_own_file = whole is not None and gap_between(served.adapted, whole).mean <= tolerance
        if not (probes and whole and has_own_file):
            scratch = scratches.enter_context(scratch_for(through, server))
            export = exported(adapter, server, scratch)
            with server.temporarily(export) as name:
                probes, whole = probes_of(export), scorer.score(name)
        if not probes.kinds:
            return Copies(whole, has_own_file, served.repeat.mean, [], [])
        effects = Effects(server, probes, scorer.score, scratch)
        noise, applied, dropped = effects.measure_noise(served.repeat.mean), [], []
        for kind in probes.kinds:
            if not effects.is_applied(kind):
                dropped.append(kind.name)
                continue
            applied.append(kind.name)
            if not server.reads_back:  # which finds a missing layer or expert exactly, and at less cost
                layers = [part.name for part in probes.by_layer(kind) if not effects.is_applied(part)]
                dropped += layers or [part.name for part in probes.by_experts(kind) if not effects.is_applied(part)]
    return Copies(whole, has_own_file, noise, applied, dropped)


def exported(adapter: Adapter, server: Server, scratch: Path) -> Export:
    """A fresh export for this server."""
    export, notes = export_for(server, adapter, scratch / f"export-{secrets.token_hex(4)}", WriteOptions())
    log_notes(notes)
    return export


def known_faults(adapter: Adapter, server: Server) -> list[Finding]:
    """What `check` says that the server would silently get wrong, if it were given the adapter's file as it stands."""
    verdict = _predict(adapter, server)
    if verdict is None or verdict.outcome == "refused":
        return []
    return [found for found in verdict.findings.all() if found.kind in (FindingKind.DROPPED, FindingKind.MISREAD)]


def _own_file(adapter: Adapter, server: Server) -> Probes | None:
    """None if the server is not known to survive it, or if it holds more than the adapter does."""
    verdict, left_out = _predict(adapter, server), adapter.left_out
    if verdict is None or verdict.outcome in ("refused", "unproved") or left_out.updates or left_out.unmeasured:
        return None
    return Probes.of_file(adapter, adapter.origin.weights) if adapter.origin.weights else None


def _predict(adapter: Adapter, server: Server) -> Verdict | None:
    predict = formats()[server.format].predict
    return predict(adapter, pick(WriteOptions, server.export_options)) if predict and adapter.origin.weights else None


def scratch_for(through: Path | None, server: Server) -> AbstractContextManager[Path]:
    """Where copies for this server go. `through` is the shared folder, if the user has named one."""
    if server.takes_uploads(has_shared_folder=through is not None):
        return nullcontext(server.receipts.path_of(new_version(None), TEMPORARY))
    return _scratch_folder(through, server)


@contextmanager
def _scratch_folder(given: Path | None, server: Server) -> Iterator[Path]:
    """One that a server of another user can read. Those that killed tests have left are removed first."""
    through = through_folder(given)
    claims, version = Claims(through, server.url, TEMPORARY), new_version(None)
    through.mkdir(parents=True, exist_ok=True)
    claims.keep_only((), and_newest=_AT_ONCE)
    try:
        claims.add(version)
        yield through / version
    finally:
        claims.release(version)
