"""Checking an adapter's values, a site at a time: each goes to another form and back, and must be the same update."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from ..adapter import Adapter, ExtraTensor, load_updates
from ..adapter.compact import compact, untrained_note
from ..algebra.regroup import Update
from ..common import dtypes
from ..conversion.base_model import BaseModel
from ..conversion.fidelity import Fidelity
from ..conversion.options import ReadOptions, WriteOptions
from ..conversion.reading import Reading
from ..errors import FindingKind, Findings, LoraBridgeError, explain_os_errors
from ..formats.peft.read import read_tensors
from ..formats.peft.write import plan as plan_for_peft
from ..formats.peft.write import plan_plain_pairs
from ..models.site import Site
from ..storage.tasks import Progress
from ..storage.tensors import MemoryTensors
from .diff import compare
from .repeats import Repeats


def check_values(adapter: Adapter, findings: Findings, notes: list[str], progress: Progress | None) -> float:
    """Add to the findings and the notes. Returns the largest relative error of a module."""
    worst, untrained, repeats = 0.0, list[str](), Repeats()
    for done, (site, pieces) in enumerate(adapter.pieces.items(), 1):
        try:
            updates = explain_os_errors(load_updates)(site, pieces)
            error = _round_trip(adapter, site, updates)
        except LoraBridgeError as refusal:
            findings.absorb(refusal)
            continue
        for piece, update in zip(pieces, updates, strict=True):
            repeats.add(site, piece, update.lora)
            if not update.lora.b.any():
                untrained.append(piece.name)
        if error > 2 * dtypes.tolerance(piece.dtype for piece in pieces):
            problem = f"{pieces[0].name} comes back {error:.2g} off"
            findings.add(FindingKind.ROUND_TRIP, problem, "This is a fault of ours.")
        worst = max(worst, error)
        if progress:
            progress(done, len(adapter.pieces))
    for extra in (extra for extra in adapter.extras if isinstance(extra, ExtraTensor)):
        try:
            explain_os_errors(deque)(extra.bands(), maxlen=0)
        except LoraBridgeError as refusal:
            findings.absorb(refusal)
    if untrained:
        notes.append(untrained_note(untrained))
    notes += repeats.notes()
    return worst


def _round_trip(adapter: Adapter, site: Site, updates: Sequence[Update]) -> float:
    """To a pair for each expert, from there to PEFT's fused form, and back to updates."""
    loaded = [replace(piece, read=update.lora.of) for piece, update in zip(adapter.pieces[site], updates, strict=True)]
    # Writers and readers go through all of a spec's sites, which for each site in turn would take quadratic time.
    spec = replace(adapter.spec, sites=tuple(adapter.spec.siblings(site)))
    current, options = (
        Adapter(adapter.format, spec, {site: loaded}),
        ReadOptions(allow=["partial-load"]),
    )  # no PEFT loads it
    for planner in (plan_plain_pairs, plan_for_peft):
        plan = planner(compact(current), WriteOptions(transformers_version=5))
        tensors = MemoryTensors(plan.state_dict(Fidelity(), views=True))
        current = read_tensors(Reading(BaseModel(spec, None, {}), options), tensors, plan.config, plan.marker)
    return max(module.error for module in compare(site, updates, load_updates(site, current.pieces[site])))
