"""What a server computes with copies of an adapter, and of each kind of its modules, under temporary names."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ...adapter import Adapter
from ...conversion.options import ReadOptions, WriteOptions
from ...conversion.source import WEIGHTS_FILE
from ...conversion.verdict import Verdict
from ...errors import Finding, FindingKind, LoraBridgeError
from ...formats.opening import open_one
from ...formats.table import FORMATS
from ...servers.connection import NoAnswer
from ...servers.server import Export, Server
from ...servers.versions import is_pushed
from ..convert import convert
from .gaps import gap_between, tolerance_for
from .probes import Kind, Probes
from .scores import Scorer, Scores, Served


@dataclass(frozen=True)
class Copies:
    """What the copies showed.

    Attributes:
        whole: The scores with a fresh copy of the whole adapter.
        has_own_file: The server has the adapter's own file, which was therefore the one copied, and not our export.
        noise: The server's, which now includes what an adapter of zeros does to its rounding.
        applied: The kinds of module that have an effect.
        dropped: Those that have none.
    """

    whole: Scores
    has_own_file: bool
    noise: float
    applied: list[str]
    dropped: list[str]


def try_copies(adapter: Adapter, folder: str, scorer: Scorer, served: Served, through: Path) -> Copies:
    """`folder` is the one that the server was given. What a server drops depends on the file, so we copy that file."""
    with _scratch(through) as scratch:

        def score_export(export: Export) -> Scores:
            with scorer.server.temporarily(export) as name:
                return scorer.score(name)

        def score(probes: Probes, kind: Kind) -> Scores:
            export = probes.write(kind, scratch / secrets.token_hex(4))
            scores = score_export(export)
            shutil.rmtree(export.folder)
            return scores

        probes = None if is_pushed(folder) else _own_file(adapter, scorer.server)
        try:
            whole = score(probes, probes.whole) if probes else None
        except NoAnswer:
            raise
        except LoraBridgeError:  # it refuses that file, so it has another
            whole = None
        has_own_file = whole is not None and gap_between(served.adapted, whole).mean <= tolerance_for(
            served.repeat.mean
        )
        if not (probes and whole and has_own_file):
            done = convert(adapter, scratch / "export", to=scorer.server.format)
            whole = score_export(Export(scratch / "export", done.config, adapter))
            exported = open_one(scratch / "export", ReadOptions(model=adapter.spec.config))
            probes = Probes(exported, scratch / "export" / WEIGHTS_FILE)
        if not probes.kinds:
            return Copies(whole, has_own_file, served.repeat.mean, [], [])
        # With any adapter a server may run other kernels, so the control is an adapter too.
        control = score(probes, replace(min(probes.kinds, key=lambda kind: len(kind.keys)), gain=0))
        noise = max(served.repeat.mean, gap_between(control, served.bare).mean)
        effects = {kind.name: gap_between(score(probes, kind), control).mean for kind in probes.kinds}
    applied = [name for name, effect in effects.items() if effect > tolerance_for(noise)]
    return Copies(whole, has_own_file, noise, applied, [name for name in effects if name not in applied])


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
    return Probes(adapter, adapter.origin.weights) if adapter.origin.weights else None


def _predict(adapter: Adapter, server: Server) -> Verdict | None:
    predict = FORMATS[server.format].predict
    return predict(adapter, WriteOptions()) if predict and adapter.origin.weights else None


@contextmanager
def _scratch(through: Path) -> Iterator[Path]:
    """Unlike a temporary folder of the system's, one that a server of another user can read."""
    folder = through / f"verify-{secrets.token_hex(4)}"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
