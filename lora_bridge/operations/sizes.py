"""How large the update is, by layer and expert."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..adapter import Adapter, load_updates
from ..errors import LoraBridgeError, explain_os_errors
from ..models.site import Role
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
        raise LoraBridgeError("the adapter changes no layer, so there is nothing to plot")
    rows = [
        [squares[layer, column] ** 0.5 if (layer, column) in squares else None for column in names]
        for layer in range(spec.layers)
    ]
    return UpdateSizes("expert" if by_expert else "module", list(names.values()), rows)
