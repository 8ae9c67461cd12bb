"""Measuring an adapter: its size by layer and expert, and what each rank would keep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..adapter.adapter import Adapter
from ..adapter.piece import load_updates
from ..algebra.lora import regroup
from ..algebra.measures import lost_at_each_rank, squares_by_rank
from ..architectures.site import Role
from ..common.errors import AdapterError, explain_os_errors
from ..common.lazy import torch
from ..storage.tasks import Progress


@dataclass(frozen=True)
class UpdateSizes:
    """A table with a row for each layer.

    Attributes:
        axis: What a column is: an expert or, for an adapter without experts, a kind of module.
        columns: Their names.
        rows: The Frobenius norm of the update in each. None where the model has nothing.
    """

    axis: Literal["expert", "module"]
    columns: list[str]
    rows: list[list[float | None]]


@explain_os_errors
def update_sizes(adapter: Adapter, progress: Progress | None = None) -> UpdateSizes:
    """The update's norm, by layer and expert. This reads every value of the layers."""
    spec, by_expert = adapter.spec, adapter.adapts_experts
    sites = [site for site in spec.sites if site.layer is not None and bool(site.experts) == by_expert]
    squares: dict[tuple[int | None, int | Role], float] = {}
    names: dict[int | Role, str] = {}  # of the columns that any layer adapts
    for done, site in enumerate(sites, 1):
        columns: Sequence[int | Role] = range(site.experts) if by_expert else [site.role]
        for column in columns:
            squares.setdefault((site.layer, column), 0.0)
        for update in load_updates(site, adapter.pieces.get(site, ())):
            for column, norm in zip(columns, update.lora.norms().expand(site.batch).tolist(), strict=True):
                squares[site.layer, column] += norm**2
                names[column] = str(column) if by_expert else "+".join(site.modules)
        if progress:
            progress(done, len(sites))
    if not names:
        raise AdapterError("the adapter changes no layer, so there is nothing to plot")
    rows = [
        [squares[layer, column] ** 0.5 if (layer, column) in squares else None for column in names]
        for layer in range(spec.layers)
    ]
    return UpdateSizes("expert" if by_expert else "module", list(names.values()), rows)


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
    rank = max(spectrum.shape[1] for spectrum in found)
    squares = torch.cat([torch.nn.functional.pad(spectrum, (0, rank - spectrum.shape[1])) for spectrum in found])
    kept = (1 - lost_at_each_rank(squares.sum(0)).square()).sqrt()
    return Spectrum(name, kept.tolist(), lost_at_each_rank(squares).amax(0).tolist())
