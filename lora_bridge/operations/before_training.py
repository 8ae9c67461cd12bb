"""What is better learnt before a training run than after it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from ..adapter import Adapter
from ..algebra.layout import Layout
from ..common.spelling import operation
from ..common.text import listing, percent
from ..conversion.plan import Plan
from ..conversion.slots import Slot
from ..formats.table import FORMATS
from ..models.site import Site
from ..models.spec import ModelSpec


def training_notes(plan: Plan) -> list[str]:
    """Notes on a plan that a trainer is to start from."""
    trained = [(slot.site, slot.layout) for slot in plan.outputs]
    return [*serving_notes(plan.adapter.spec, trained), *_rank_notes(plan.adapter, plan.outputs.keys())]


def serving_notes(spec: ModelSpec, trained: Iterable[tuple[Site, Layout]]) -> Iterator[str]:
    """A note for each server that could not apply some of these rows, once they are trained."""
    modules = {site.pattern(leaf): (site, leaf) for site, rows in trained for leaf in site.leaves(rows)}
    for server in (format.server for format in FORMATS.values()):
        if server is None or spec.family not in server.families:
            continue
        if lost := [name for name, (site, leaf) in modules.items() if server.unsupported(spec, site, leaf)]:
            yield (
                f"{server.name} cannot apply an adapter on {listing(lost)}: "
                f"once trained, that is served whole only as merged weights ({operation('merge')})"
            )


def _rank_notes(adapter: Adapter, slots: Collection[Slot]) -> Iterator[str]:
    pieces = {
        slot: [piece for piece in adapter.pieces.get(slot.site, ()) if piece.layout.overlaps(slot.layout)]
        for slot in slots
    }
    fused = max(slots, key=lambda slot: sum(piece.rank for piece in pieces[slot]))
    before = max(piece.rank for _, piece in adapter.each_piece())
    if sum(piece.rank for piece in pieces[fused]) > before:
        yield (
            f"rank {before} became {fused.rank}{_on_experts(slots, fused)}: {fused.site.name_in_layer(fused.leaf)} "
            f"is one matrix there, and the ranks of its {len(pieces[fused])} pairs add up"
        )
    total = padding = 0
    for slot in slots:
        used = sum(piece.rank * (slot.site.batch - piece.absent_experts) for piece in pieces[slot])
        width = slot.site.inputs + slot.layout.rows
        total += slot.site.batch * slot.rank * width
        padding += max(slot.site.batch * slot.rank - used, 0) * width
    if padding:
        yield (
            f"{percent(padding / total)} of the parameters are padding, which is zero in both A and B and so can "
            "never learn. load_into_megatron keeps the model's own A there, and then it can"
        )


def _on_experts(slots: Collection[Slot], fused: Slot) -> str:
    rank = max((slot.rank for slot in slots if slot.site.experts), default=0)
    if rank == fused.rank:
        return ", on the experts too"
    return f", and {rank} on the experts" if rank else ""
