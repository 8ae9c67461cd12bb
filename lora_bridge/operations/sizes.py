"""How large the update is, by layer and expert."""

from __future__ import annotations

from dataclasses import dataclass

from ..adapter import Adapter, load_updates, module_names
from ..base.errors import LoraBridgeError, explain_os_errors
from ..storage.tasks import Progress


@dataclass(frozen=True)
class Sizes:
    axis: str  # what a column is: "expert", or "module" for an adapter without experts
    columns: list[str]
    rows: list[list[float | None]]  # a Frobenius norm for each layer and column; None where the model has nothing


@explain_os_errors
def update_sizes(adapter: Adapter, progress: Progress | None = None) -> Sizes:
    spec, by_expert = adapter.spec, any(site.experts for site in adapter.blocks)
    sites = [site for site in spec.sites if site.layer is not None and bool(site.experts) == by_expert]
    squares: dict[tuple[int | None, str], float] = {}
    used = {}
    for index, site in enumerate(sites):
        labels = [str(expert) for expert in range(site.experts)] or [site.megatron.replace("self_attention.", "")]
        for label in labels:
            squares.setdefault((site.layer, label), 0.0)
        for update in load_updates(site, adapter.blocks.get(site, ())):
            for label, norm in zip(labels, update.lora.norms().expand(site.batch).tolist(), strict=True):
                squares[site.layer, label] += norm**2
                used[label] = (
                    label if by_expert else "+".join(n.rpartition(".")[2] for n in module_names(site, site.fused))
                )
        if progress:
            progress(index + 1, len(sites))
    if not used:
        raise LoraBridgeError("the adapter changes no layer, so there is nothing to plot")
    rows = [
        [squares[layer, label] ** 0.5 if (layer, label) in squares else None for label in used]
        for layer in range(spec.layers)
    ]
    return Sizes("expert" if by_expert else "module", list(used.values()), rows)
