"""Adding an adapter to the base weights of a model that has no LoRA modules."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..adapter import Adapter
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..delta import SiteUpdates, add_once, bands
from ..spec import EMBEDDINGS, Site
from ..weights.merger import refuse_unmergeable
from .fill import Writes
from .model import Cut, LocalModel, Place, find_cut


def plan_fold(adapter: Adapter, model: LocalModel) -> Writes:
    refuse_unmergeable(adapter, adapter.spec.tied or getattr(model.root, "share_embeddings_and_output_weights", False))
    writes, by_site = Writes(), dict[Site, list[Place]]()
    for place in model.places():
        if place.site in adapter.blocks:
            by_site.setdefault(place.site, []).append(place)
    for site, places in by_site.items():
        experts = range(places[0].experts.start, places[-1].experts.stop)
        updates, position = SiteUpdates(site, [adapter.blocks[site]], experts), model.position(site)
        for place in places:
            for expert, weight in _weights(place):
                whole = (site.inputs, site.fused.rows) if site.role == "embedding" else (site.fused.rows, site.inputs)
                if site.role in EMBEDDINGS:  # the vocabulary may be padded
                    whole = (max(whole[0], len(weight) * position[1]), whole[1])
                cut = find_cut(place.name, weight, whole, position)
                writes.steps.append(partial(_add, weight, updates, site, expert, cut))
            writes.cover(site, site.fused.parts, place.experts)
            writes.filled.append(place.name)
    return writes


def _weights(place: Place) -> Iterator[tuple[int, torch.Tensor]]:
    grouped = bool(place.site.experts) and "local_experts" not in place.name
    for index, expert in enumerate(place.experts):
        name = f"weight{index}" if grouped else "gate_weight" if place.site.role == "shared_gate" else "weight"
        weight = getattr(place.module, name, None)
        if not isinstance(weight, torch.Tensor) or weight.ndim != 2:
            raise LoraBridgeError(f"{place.name} has no 2-D {name}", "Merge into the checkpoint: lora-bridge merge.")
        yield expert, weight.data


def _add(weight: torch.Tensor, updates: SiteUpdates, site: Site, expert: int, cut: Cut) -> None:
    delta = updates.delta(expert, site.megatron_rows(cut.count if cut.axis == -2 else 1))
    top, left = (cut.index * len(weight), 0) if cut.axis == -2 else (0, cut.index * weight.shape[1])
    transposed = site.role == "embedding"
    real = min(len(weight), (site.inputs if transposed else site.fused.rows) - top)
    for rows in bands(real, weight.shape[1], device_type=weight.device.type):
        if delta:
            columns = slice(left, left + weight.shape[1])
            update = delta.tile(slice(top + rows.start, top + rows.stop), columns, transposed, weight.device)
            weight[rows.start : rows.stop] = add_once(weight[rows.start : rows.stop], update)
