"""The matrices that a target has, each with the rank, scale and dtype that it will be given."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..adapter import Adapter, Piece
from ..algebra.layout import Layout
from ..algebra.lora import Lora, all_finite, relative_error, truncate
from ..algebra.regroup import Update, regroup
from ..base import dtypes
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..spec import Site
from .options import Wishes


@dataclass(frozen=True, eq=False)
class Slot:
    site: Site
    leaf: str
    layout: Layout
    rank: int  # before `one_rank`, 0 for a gap to fill with zeros
    scale: float
    dtype: str

    @property
    def name(self) -> str:
        return self.site.name(self.leaf)


def slots_of(
    adapter: Adapter,
    modules: Callable[[Site], Mapping[str, Layout]],
    wishes: Wishes,
    required: Callable[[Site], bool] = lambda _: False,
) -> list[Slot]:
    """A slot for each of the target's `modules` that the adapter touches, and for all those of a `required` site."""
    cast = dtypes.parse(wishes["dtype"]) if wishes.get("dtype") else None
    some = next(iter(adapter.blocks.values()))[0]
    slots = []
    for site in adapter.spec.sites:
        pieces: Sequence[Piece] = adapter.blocks.get(site, ())
        fill = required(site)
        for leaf, layout in modules(site).items() if pieces or fill else ():
            touching = [piece for piece in pieces if piece.layout.shares(layout)]
            if touching or fill:
                like = touching or [some]
                dtype = cast or dtypes.widest(piece.dtype for piece in like)
                slots.append(Slot(site, leaf, layout, sum(piece.rank for piece in touching), like[0].scale, dtype))
    return slots


def alpha_of(scale: float, rank: int) -> float:
    """`scale · rank`, as the whole number that it was before a division, if it was one."""
    alpha = scale * rank
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha


def one_rank(slots: Sequence[Slot], wishes: Wishes, multiple_of: int = 1) -> tuple[list[Slot], int, float]:
    """The slots at one rank and one plain alpha, which are returned too. Unless asked, the commonest scale stays."""
    largest = max(slots, key=lambda slot: slot.rank)
    rank = wishes.get("rank") or -(-largest.rank // multiple_of) * multiple_of
    if rank % multiple_of:
        raise LoraBridgeError(f"--rank {rank} cannot be cut {multiple_of} ways", f"Choose a multiple of {multiple_of}.")
    if rank < largest.rank and not wishes.get("lossy"):
        raise LoraBridgeError(
            f"{largest.name} needs rank {largest.rank} in this format, and --rank is {rank}",
            "Raise --rank, or pass --lossy to keep the best approximation and see its error.",
        )
    weights: Counter[float] = Counter()
    for slot in slots:
        weights[slot.scale] += slot.site.batch * slot.layout.rows * slot.rank
    scale = weights.most_common(1)[0][0]
    alpha = wishes.get("alpha") or alpha_of(scale, rank)
    if not math.isclose(alpha / rank, scale, rel_tol=1e-12):
        scale = alpha / rank
    return [replace(slot, rank=rank, scale=scale) for slot in slots], rank, alpha_of(scale, rank)


@dataclass
class Ledger:
    """What was done to the values, and the largest relative error that it caused in any one matrix."""

    changes: set[str] = field(default_factory=set)
    errors: list[float] = field(default_factory=list)
    lossy: bool = False

    @property
    def kept(self) -> str:
        return "lossy" if self.lossy else "same update" if self.changes else "bit-exact"


def fit(updates: Sequence[Update], slot: Slot, ledger: Ledger, device: torch.device) -> Lora:
    """The slot's factors, for every expert that the updates have."""
    touching = [update for update in updates if update.layout.shares(slot.layout)]
    dtype = dtypes.to_torch(slot.dtype)
    if not touching:
        ledger.changes.add("filled with zeros")
        shapes = (1, slot.rank, slot.site.inputs), (1, slot.layout.rows, slot.rank)
        a, b = (torch.zeros(shape, dtype=dtype, device=device) for shape in shapes)
        return Lora(a, b, slot.scale)
    exact = regroup(touching, slot.layout, slot.rank, slot.scale)
    covered = {part for update in touching for part in update.layout.parts}
    done = {
        "fused": len(touching) > 1,
        "filled with zeros": not covered.issuperset(slot.layout.parts),
        "padded": sum(update.lora.rank for update in touching) < slot.rank,
        "rescaled": any(update.lora.scale != slot.scale for update in touching),
        "cast": any(update.lora.a.dtype != dtype for update in touching),
        "truncated": exact.rank > slot.rank,
    }
    ledger.changes.update(change for change, happened in done.items() if happened)
    result = (truncate(exact, slot.rank) if done["truncated"] else exact).to(dtype)
    narrowed = any(dtypes.widest([dtypes.name_of(u.lora.a.dtype), slot.dtype]) != slot.dtype for u in touching)
    if done["rescaled"] or narrowed or done["truncated"]:
        if not (all_finite(result.a) and all_finite(result.b)):
            raise LoraBridgeError(f"{slot.name} overflows {slot.dtype}", "Pass --dtype float32, or a larger --alpha.")
        error = float(relative_error(result, exact).max())
        ledger.errors.append(error)
        asked = done["truncated"] or narrowed
        ledger.lossy |= asked and error > 0
        if not asked and error > 2 * dtypes.EPSILON[slot.dtype] + 1e-6:
            raise LoraBridgeError(
                f"rescaling {slot.name} underflows {slot.dtype}: the error would be {error:.1%}",
                "Pass --dtype float32, or a smaller --alpha.",
            )
    return result
