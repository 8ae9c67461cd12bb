"""The matrices that a target has, fitting a site's updates into them, and measuring what that costs."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ..adapter.adapter import Adapter, Omission
from ..adapter.piece import Change, load_updates
from ..algebra.layout import Layout
from ..algebra.lora import Lora, Update, regroup, truncate
from ..algebra.measures import lost_at_each_rank, relative_error, squares_by_rank
from ..architectures.site import Site
from ..common import arrays, dtypes, limits
from ..common.arrays import all_finite
from ..common.errors import LimitError, TargetError
from ..common.lazy import torch
from ..common.messages import option
from .options import WriteOptions


@dataclass(frozen=True, eq=False)
class Slot:
    """A pair of factors that a target holds, for one module or for one module of every expert.

    Attributes:
        site: The site whose rows it has.
        leaf: The module's name under the site's parent.
        layout: The rows of its B, in the target's order.
        rank: Its rank. Before `at_one_rank`, that is 0 for a gap to fill with zeros.
        scale: What the target multiplies its product by.
        dtype: The dtype that it is written in.
    """

    site: Site
    leaf: str
    layout: Layout
    rank: int
    scale: float
    dtype: str

    @property
    def name(self) -> str:
        """The module's name, without the model's prefix."""
        return self.site.name(self.leaf)


class Uniform(NamedTuple):
    """Slots that all have this rank, and the scale `alpha / rank`."""

    slots: list[Slot]
    rank: int
    alpha: float


def slots_of(
    adapter: Adapter,
    modules: Callable[[Site], Mapping[str, Layout]],
    options: WriteOptions,
    required: Callable[[Site], bool] = lambda _: False,
) -> list[Slot]:
    """A slot for each of the target's `modules` that the adapter touches, and for all those of a `required` site."""
    _, first_piece = next(adapter.each_piece())
    slots = []
    for site in adapter.spec.sites:
        pieces, is_required = adapter.pieces.get(site, ()), required(site)
        if not (pieces or is_required):
            continue
        for leaf, layout in modules(site).items():
            touching = [piece for piece in pieces if piece.layout.overlaps(layout)]
            if not (touching or is_required):
                continue
            rank, alike = sum(piece.rank for piece in touching), touching or [first_piece]
            if rank > limits.RANK and not options.get("rank"):
                raise LimitError(
                    f"{site.name(leaf)} needs rank {rank}, which is above the limit of {limits.RANK}",
                    f"Merge it, or pass {option('rank')} with {option('lossy', True)}.",
                )
            dtype = dtypes.parse(options.get("dtype")) or dtypes.widest(piece.dtype for piece in alike)
            slots.append(Slot(site, leaf, layout, rank, alike[0].scale, dtype))
    return slots


def at_one_rank(slots: Sequence[Slot], options: WriteOptions, multiple_of: int = 1) -> Uniform:
    """Bring all slots to one rank and one plain alpha. Unless another is asked for, the commonest scale stays."""
    largest = max(slots, key=lambda slot: slot.rank)
    rank = options.get("rank") or math.ceil(largest.rank / multiple_of) * multiple_of
    if rank % multiple_of:
        problem = f"{option('rank', rank)} cannot be cut {multiple_of} ways"
        raise TargetError(problem, f"Choose a multiple of {multiple_of}.")
    if rank < largest.rank and not options.get("lossy"):
        raise TargetError(
            f"{largest.name} needs rank {largest.rank} in this format, which is more than {option('rank', rank)}",
            f"Raise the rank, or pass {option('lossy', True)} to keep the best approximation and see its error.",
        )
    elements_at: Counter[float] = Counter()
    for slot in slots:
        elements_at[slot.scale] += slot.site.batch * slot.layout.rows * slot.rank
    scale = elements_at.most_common(1)[0][0]
    alpha = options.get("alpha")
    if alpha and not math.isclose(alpha / rank, scale, rel_tol=1e-12):
        scale = alpha / rank
    return Uniform([replace(slot, rank=rank, scale=scale) for slot in slots], rank, alpha_of(scale, rank))


def least_rank(adapter: Adapter, slot: Slot, max_error: float) -> int:
    """The least at which none of the slot's modules is further off than this. It reads the slot's values."""
    updates = _touching(load_updates(slot.site, adapter.pieces.get(slot.site, ())), slot)
    if not updates:
        return 1
    modules = [rows for rows in slot.site.separate.values() if rows.overlaps(slot.layout)]
    errors = lost_at_each_rank(squares_by_rank(regroup(updates, slot.layout), slot.layout, modules)).amax((0, 1))
    # New factors are rounded. At its own rank a pair is only moved.
    too_far = (errors[:-1].square() + dtypes.tolerance([slot.dtype]) ** 2).sqrt() > max_error
    return 1 + int(too_far.sum())


def alpha_of(scale: float, rank: int) -> float:
    """`scale · rank`, as the whole number that it was before a division, if it was one."""
    alpha = scale * rank
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha


Kept = Literal["bit-exact", "same update", "lossy"]


@dataclass
class Fidelity:
    """A record that grows as values are written.

    Attributes:
        changes: What was done to them, besides moving them.
        errors: The relative error of each module that was rounded or truncated.
        lossy: Some of the update was given up.
    """

    changes: set[Change] = field(default_factory=set)
    errors: list[float] = field(default_factory=list)
    lossy: bool = False

    @staticmethod
    def combined(records: Iterable[Fidelity]) -> Fidelity:
        """The fidelity of a whole, from those of its shares."""
        total = Fidelity()
        for record in records:
            total.changes |= record.changes
            total.errors += record.errors
            total.lossy |= record.lossy
        return total

    def add_source(self, adapter: Adapter, omission: Omission) -> None:
        """Count what happened to the source on its way in, so that the summary is of all of it."""
        self.changes |= adapter.changes
        if adapter.left_out.updates or omission:
            self.changes.add("modules left out")
        if omission:
            self.errors.append(1.0)
            self.lossy = True

    @property
    def error(self) -> float:
        """That of the worst module."""
        return max(self.errors, default=0.0)

    @property
    def kept(self) -> Kept:
        """What was kept, in a word."""
        if self.lossy:
            return "lossy"
        return "same update" if self.changes else "bit-exact"


def fit(
    updates: Sequence[Update], slots: Sequence[Slot], fidelity: Fidelity, device: torch.device | None
) -> Iterator[Lora]:
    """The factors of some slots of one site, for every expert that the updates have. `device` is for gaps."""
    changes = [_changes(updates, slot) for slot in slots]
    fidelity.changes.update(*changes)
    fitted = _fit_each(updates, slots, device)
    narrowed = [_narrows(updates, slot) for slot in slots]
    loss_was_asked_for = any(narrowed) or any("truncated" in change for change in changes)
    if not (loss_was_asked_for or any("rescaled" in change for change in changes)):
        return fitted
    results = [Update(slot.layout, lora) for slot, lora in zip(slots, fitted, strict=True)]
    _measure(updates, slots, results, fidelity, loss_was_asked_for)
    return (result.lora for result in results)


def _fit_each(updates: Sequence[Update], slots: Sequence[Slot], device: torch.device | None) -> Iterator[Lora]:
    yield from (_fit(updates, slot, device) for slot in slots[:-1])
    last, updates = _fit(updates, slots[-1], device), ()
    yield last


def _touching(updates: Sequence[Update], slot: Slot) -> list[Update]:
    return [update for update in updates if update.layout.overlaps(slot.layout)]


def _changes(updates: Sequence[Update], slot: Slot) -> set[Change]:
    touching = _touching(updates, slot)
    covered = {part for update in touching for part in update.layout.parts}
    rank = sum(update.lora.rank for update in touching)
    done: dict[Change, bool] = {
        "fused": len(touching) > 1,
        "filled with zeros": not covered.issuperset(slot.layout.parts),
        "padded": 0 < rank < slot.rank,
        "rescaled": any(update.lora.scale != slot.scale for update in touching),
        "cast": any(arrays.dtype_of(update.lora.a) != slot.dtype for update in touching),
        "truncated": rank > slot.rank,
    }
    return {change for change, happened in done.items() if happened}


def _narrows(updates: Sequence[Update], slot: Slot) -> bool:
    held = (arrays.dtype_of(update.lora.a) for update in _touching(updates, slot))
    return dtypes.widest([*held, slot.dtype]) != slot.dtype


def _fit(updates: Sequence[Update], slot: Slot, device: torch.device | None) -> Lora:
    if not _touching(updates, slot):
        shapes = (1, slot.rank, slot.site.inputs), (1, slot.layout.rows, slot.rank)
        a, b = (arrays.new(shape, slot.dtype, zeroed=True) for shape in shapes)
        return Lora(a, b, slot.scale).to(device) if device else Lora(a, b, slot.scale)
    exact = regroup(updates, slot.layout, slot.rank, slot.scale)
    return (truncate(exact, slot.rank) if exact.rank > slot.rank else exact).cast(slot.dtype)


def _measure(
    updates: Sequence[Update],
    slots: Sequence[Slot],
    results: Sequence[Update],
    fidelity: Fidelity,
    loss_was_asked_for: bool,
) -> None:
    """Module by module, as `diff` would: in a fused matrix, a large module would hide a small one's error."""
    for slot, result in zip(slots, results, strict=True):
        if not (all_finite(result.lora.a) and all_finite(result.lora.b)):
            raise TargetError(
                f"{slot.name} overflows {slot.dtype}",
                f"Pass {option('dtype', 'float32')}, or a larger {option('alpha')}.",
            )
    site, written = slots[0].site, {part for slot in slots for part in slot.layout.parts}
    tolerance = dtypes.tolerance(slot.dtype for slot in slots)
    for leaf, rows in site.separate.items():
        if written.isdisjoint(rows.parts):
            continue
        error = float(relative_error(updates, results, rows.only(written)).max())
        if not loss_was_asked_for and error > 2 * tolerance:
            raise TargetError(
                f"rescaling {site.name(leaf)} underflows {slots[0].dtype}: the error would be {error:.1%}",
                f"Pass {option('dtype', 'float32')}, or a smaller {option('alpha')}.",
            )
        fidelity.errors.append(error)
        fidelity.lossy |= error > (0 if loss_was_asked_for else tolerance)


def seeded(lora: Lora, slot: Slot) -> Lora:
    """These factors, with A as a new LoRA has it wherever rank is spare. They are the same object if none is."""
    first_inputs = lora.a[:, :, :8].reshape(len(lora.a) * lora.rank, -1)
    if all(arrays.any_nonzero(first_inputs, (1,))):
        return lora
    whole = lora.in_torch().expand(slot.site.batch)
    spare = ~(whole.a.any(2) | whole.b.any(1))
    if not spare.any():
        return lora
    generator = torch.Generator().manual_seed(zlib.crc32(slot.name.encode()))
    bound = slot.site.inputs**-0.5  # that of Kaiming's uniform start, which PEFT and ART use
    values = torch.empty(int(spare.sum()), slot.site.inputs).uniform_(-bound, bound, generator=generator)
    a = whole.a.clone(memory_format=torch.contiguous_format)
    a[spare] = values.to(a)
    return Lora(a, whole.b, whole.scale)
