"""The matrices that a target has, each with the rank, scale and dtype that it will be given."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..adapter import Adapter, Piece
from ..algebra.distance import relative_error
from ..algebra.layout import Layout
from ..algebra.lora import Lora, all_finite, truncate
from ..algebra.regroup import Update, regroup
from ..base import dtypes, limits
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..left_out import Omission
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
                if slots[-1].rank > limits.RANK and not wishes.get("rank"):
                    raise LoraBridgeError(
                        f"{slots[-1].name} needs rank {slots[-1].rank}, which is above the limit of {limits.RANK}",
                        "Merge it, or pass --rank with --lossy.",
                    )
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
    """What was done to the values, and the largest relative error that it caused in any one module."""

    changes: set[str] = field(default_factory=set)
    errors: list[float] = field(default_factory=list)
    lossy: bool = False

    def add_source(self, adapter: Adapter, omission: Omission) -> None:
        """Count what happened to the source on its way in, so that the summary is of all of it."""
        self.changes |= adapter.changes
        if adapter.left_out.updates or omission:
            self.changes.add("modules left out")
        if omission:
            self.errors.append(1.0)
            self.lossy = True

    @property
    def kept(self) -> str:
        return "lossy" if self.lossy else "same update" if self.changes else "bit-exact"


def fit(updates: Sequence[Update], slots: Sequence[Slot], ledger: Ledger, device: torch.device) -> Iterator[Lora]:
    """The factors of some slots of one site, for every expert that the updates have."""
    changes = [_changes(updates, slot) for slot in slots]
    ledger.changes.update(*changes)
    fitted = (_fit(updates, slot, device) for slot in slots)
    narrowed = [_narrows(updates, slot) for slot in slots]
    asked = any(narrowed) or any("truncated" in own for own in changes)
    if not (asked or any("rescaled" in own for own in changes)):
        return fitted
    results = [Update(slot.layout, lora) for slot, lora in zip(slots, fitted, strict=True)]
    _measure(updates, slots, results, ledger, asked)
    return (result.lora for result in results)


def _touching(updates: Sequence[Update], slot: Slot) -> list[Update]:
    return [update for update in updates if update.layout.shares(slot.layout)]


def _changes(updates: Sequence[Update], slot: Slot) -> set[str]:
    touching = _touching(updates, slot)
    covered = {part for update in touching for part in update.layout.parts}
    rank = sum(update.lora.rank for update in touching)
    done = {
        "fused": len(touching) > 1,
        "filled with zeros": not covered.issuperset(slot.layout.parts),
        "padded": 0 < rank < slot.rank,
        "rescaled": any(update.lora.scale != slot.scale for update in touching),
        "cast": any(dtypes.name_of(update.lora.a.dtype) != slot.dtype for update in touching),
        "truncated": rank > slot.rank,
    }
    return {change for change, happened in done.items() if happened}


def _narrows(updates: Sequence[Update], slot: Slot) -> bool:
    held = (dtypes.name_of(update.lora.a.dtype) for update in _touching(updates, slot))
    return dtypes.widest([*held, slot.dtype]) != slot.dtype


def _fit(updates: Sequence[Update], slot: Slot, device: torch.device) -> Lora:
    dtype = dtypes.to_torch(slot.dtype)
    if not _touching(updates, slot):
        shapes = (1, slot.rank, slot.site.inputs), (1, slot.layout.rows, slot.rank)
        a, b = (torch.zeros(shape, dtype=dtype, device=device) for shape in shapes)
        return Lora(a, b, slot.scale)
    exact = regroup(updates, slot.layout, slot.rank, slot.scale)
    return (truncate(exact, slot.rank) if exact.rank > slot.rank else exact).to(dtype)


def _measure(
    updates: Sequence[Update], slots: Sequence[Slot], results: Sequence[Update], ledger: Ledger, asked: bool
) -> None:
    """Module by module, as `diff` would: in a fused matrix, a large module would hide a small one's error."""
    for slot, result in zip(slots, results, strict=True):
        if not (all_finite(result.lora.a) and all_finite(result.lora.b)):
            raise LoraBridgeError(f"{slot.name} overflows {slot.dtype}", "Pass --dtype float32, or a larger --alpha.")
    site, written = slots[0].site, {part for slot in slots for part in slot.layout.parts}
    tolerance = dtypes.tolerance(slot.dtype for slot in slots)
    for leaf, rows in site.separate.items():
        if written.isdisjoint(rows.parts):
            continue
        error = float(relative_error(updates, results, rows.only(written)).max())
        if not asked and error > 2 * tolerance:
            raise LoraBridgeError(
                f"rescaling {site.name(leaf)} underflows {slots[0].dtype}: the error would be {error:.1%}",
                "Pass --dtype float32, or a smaller --alpha.",
            )
        ledger.errors.append(error)
        ledger.lossy |= error > (0 if asked else tolerance)
