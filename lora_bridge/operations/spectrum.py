"""Choosing a rank: what each would keep of an adapter, and the least that meets a bound."""

from __future__ import annotations

from dataclasses import dataclass

from ..adapter import Adapter, load_updates
from ..algebra.regroup import regroup
from ..algebra.spectrum import lost_at_each_rank, squares_by_rank
from ..common import dtypes
from ..common.lazy import torch
from ..conversion.plan import Plan
from ..errors import explain_os_errors
from ..storage.tasks import Progress


@dataclass(frozen=True)
class Spectrum:
    """For one kind of module, at ranks 1, 2 and so on.

    Attributes:
        name: As in any layer.
        kept: The share of their update's norm that the best approximation keeps, over all layers and experts.
        error: The relative error of the worst one.
    """

    name: str
    kept: list[float]
    error: list[float]


@explain_os_errors
def spectra(adapter: Adapter, progress: Progress | None = None) -> list[Spectrum]:
    """With each module truncated alone. This reads every value."""
    by_kind: dict[str, list[torch.Tensor]] = {}
    for done, (site, pieces) in enumerate(adapter.pieces.items(), 1):
        updates = load_updates(site, pieces)
        for leaf, rows in site.separate.items():
            if any(update.layout.overlaps(rows) for update in updates):
                (squares,) = squares_by_rank(regroup(updates, rows).expand(site.batch), rows, [rows])
                by_kind.setdefault(site.name_in_layer(leaf), []).append(squares)
        if progress:
            progress(done, len(adapter.pieces))
    return [_spectrum(name, found) for name, found in by_kind.items()]


def _spectrum(name: str, found: list[torch.Tensor]) -> Spectrum:
    rank = max(own.shape[1] for own in found)
    squares = torch.cat([torch.nn.functional.pad(own, (0, rank - own.shape[1])) for own in found])
    kept = (1 - lost_at_each_rank(squares.sum(0)).square()).sqrt()
    return Spectrum(name, kept.tolist(), lost_at_each_rank(squares).amax(0).tolist())


def least_rank(plan: Plan, max_error: float) -> int:
    """The least at which no module is further off than this, with the pairs that the plan has."""
    least = 1
    for slot in plan.outputs:
        updates = load_updates(slot.site, plan.adapter.pieces.get(slot.site, ()))
        if not any(update.layout.overlaps(slot.layout) for update in updates):
            continue
        modules = [rows for rows in slot.site.separate.values() if rows.overlaps(slot.layout)]
        errors = lost_at_each_rank(squares_by_rank(regroup(updates, slot.layout), slot.layout, modules)).amax((0, 1))
        # New factors are rounded. At its own rank a pair is only moved.
        too_far = (errors[:-1].square() + dtypes.tolerance([slot.dtype]) ** 2).sqrt() > max_error
        least = max(least, 1 + int(too_far.sum()))
    return least
