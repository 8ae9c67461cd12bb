"""Whether some of an adapter's modules have an effect in a server, when they are loaded alone."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from ...common.errors import FindingKind, LoraBridgeError
from ...common.messages import listing, operation
from ...conversion.options import ReadOptions
from ...servers.server import Export, Server
from ...sources.opening import open_one
from ...storage.file_kinds import WEIGHTS_FILE
from ...storage.tensors import MemoryTensors
from .probes import Kind, Probes, kinds_in, names_in
from .reference import prompts_for
from .scores import Scorer, Scores, gap_between, tolerance_for

_LOUDER = 30  # deep in a large model, a module's output is small beside what the layers before it have added up
_SHORT = 12  # tokens in each of a push's prompts
DROPPED_ADVICE = "Start it with a --lora-target-modules that has them, or serve merged weights ({merge})."


class Effects:
    """Loads parts of one export under temporary names. `score` gives the server's scores with an adapter, or none."""

    def __init__(self, server: Server, probes: Probes, score: Callable[[str | None], Scores], scratch: Path) -> None:
        self._server, self._probes, self._score, self._scratch = server, probes, score, scratch
        self._control: Scores = ()
        self._tolerance, self._numbers = 0.0, itertools.count()

    def scores_with(self, kind: Kind) -> Scores:
        """With these modules alone."""
        # Pushes to several servers run side by side.
        server_tag = hashlib.sha256(self._server.url.encode()).hexdigest()[:8]
        path = self._scratch / f"probe-{server_tag}-{next(self._numbers)}"
        with self._probes.exported(kind, path) as export, self._server.temporarily(export) as name:
            return self._score(name)

    def measure_noise(self, at_least: float = 0) -> float:
        """With any adapter a server may run other kernels, so the control is an adapter too. Call this first."""
        self._control = self.scores_with(replace(min(self._probes.kinds, key=lambda kind: len(kind.keys)), gain=0))
        noise = max(at_least, gap_between(self._control, self._score(None)).mean)
        self._tolerance = tolerance_for(noise)
        return noise

    def is_applied(self, kind: Kind) -> bool:
        """Whether these modules move the scores by more than the noise."""
        tries = (kind, replace(kind, gain=kind.gain * _LOUDER))
        return any(gap_between(self.scores_with(attempt), self._control).mean > self._tolerance for attempt in tries)


def probes_of(export: Export) -> Probes:
    """Those of an export of ours."""
    options = ReadOptions(model=export.adapter.spec.config)
    if export.tensors is None:
        return Probes.of_file(open_one(export.path, options), export.path / WEIGHTS_FILE)
    return Probes(open_one(export.tensors, options, export.config), MemoryTensors(export.tensors), export.config)


def require_effects(server: Server, export: Export, known: Collection[str]) -> set[str]:
    """Raise unless each trained kind of module has an effect, or is `known` to. Returns the kinds newly shown to."""
    if kinds_in(export.adapter).issubset(known):
        return set()
    probes = probes_of(export)
    kinds = [kind for kind in probes.kinds if not names_in(kind).issubset(known)]
    if not kinds:
        return set()
    prompts = [prompt[:_SHORT] for prompt in prompts_for(export.adapter.spec, server.context)]
    effects = Effects(server, probes, Scorer(server, prompts, None).any_scores, export.path.parent)
    effects.measure_noise()
    if dropped := [kind.name for kind in kinds if not effects.is_applied(kind)]:
        raise LoraBridgeError(
            f"{server} would drop {listing(dropped)}: loaded alone, these modules have no effect",
            DROPPED_ADVICE.format(merge=operation("merge")),
            kind=FindingKind.DROPPED,
        )
    return {name for kind in kinds for name in names_in(kind)}
