"""Fitting a site's updates into a target's slots, and measuring what that costs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..adapter import Change
from ..algebra.distance import relative_error
from ..algebra.lora import Lora, truncate
from ..algebra.regroup import Update, regroup
from ..common import arrays, dtypes
from ..common.arrays import all_finite
from ..common.lazy import torch
from ..common.spelling import option
from ..errors import LoraBridgeError
from .fidelity import Fidelity
from .slots import Slot


def fit(
    updates: Sequence[Update], slots: Sequence[Slot], fidelity: Fidelity, device: torch.device | None
) -> Iterator[Lora]:
    """The factors of some slots of one site, for every expert that the updates have. `device` is for gaps."""
    changes = [_changes(updates, slot) for slot in slots]
    fidelity.changes.update(*changes)
    fitted = (_fit(updates, slot, device) for slot in slots)
    narrowed = [_narrows(updates, slot) for slot in slots]
    asked = any(narrowed) or any("truncated" in own for own in changes)
    if not (asked or any("rescaled" in own for own in changes)):
        return fitted
    results = [Update(slot.layout, lora) for slot, lora in zip(slots, fitted, strict=True)]
    _measure(updates, slots, results, fidelity, asked)
    return (result.lora for result in results)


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
    updates: Sequence[Update], slots: Sequence[Slot], results: Sequence[Update], fidelity: Fidelity, asked: bool
) -> None:
    """Module by module, as `diff` would: in a fused matrix, a large module would hide a small one's error."""
    for slot, result in zip(slots, results, strict=True):
        if not (all_finite(result.lora.a) and all_finite(result.lora.b)):
            raise LoraBridgeError(
                f"{slot.name} overflows {slot.dtype}",
                f"Pass {option('dtype', 'float32')}, or a larger {option('alpha')}.",
            )
    site, written = slots[0].site, {part for slot in slots for part in slot.layout.parts}
    tolerance = dtypes.tolerance(slot.dtype for slot in slots)
    for leaf, rows in site.separate.items():
        if written.isdisjoint(rows.parts):
            continue
        error = float(relative_error(updates, results, rows.only(written)).max())
        if not asked and error > 2 * tolerance:
            raise LoraBridgeError(
                f"rescaling {site.name(leaf)} underflows {slots[0].dtype}: the error would be {error:.1%}",
                f"Pass {option('dtype', 'float32')}, or a smaller {option('alpha')}.",
            )
        fidelity.errors.append(error)
        fidelity.lossy |= error > (0 if asked else tolerance)
