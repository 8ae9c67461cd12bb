"""Adding an adapter to the base weights of a model that has no LoRA modules."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..adapter import Adapter
from ..algebra.layout import Layout
from ..algebra.lora import all_finite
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
                squares = _try_out(place.name, weight, updates, site, expert, cut)
                writes.squares |= {(site.name(leaf), expert, cut.index): own for leaf, own in squares.items()}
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


def _try_out(
    name: str, weight: torch.Tensor, updates: SiteUpdates, site: Site, expert: int, cut: Cut
) -> dict[str, tuple[float, float, float]]:
    """Compute the sum without writing it, so that an overflow is refused while every weight is as it was."""
    by_row = weight.new_zeros((len(weight), 3), dtype=torch.float64)
    for rows, update in _tiles(weight, updates, site, expert, cut):
        after = add_once(weight[rows], update)
        if not all_finite(after):
            raise LoraBridgeError(f"{name} is not finite after the fold", "The model has NaN, or the sum overflows.")
        wide = torch.promote_types(weight.dtype, torch.float32)
        became = after.to(wide) - weight[rows].to(wide)
        by_row[rows] = torch.stack([x.norm(dim=1) for x in (update.to(wide), became, became - update)], 1).double() ** 2
    if len(site.separate) == 1:
        return {leaf: tuple(by_row.sum(0).tolist()) for leaf in site.separate}
    layout, whole = _rows(site, cut), by_row.new_zeros((1, site.fused.rows, 3))
    whole.chunk(cut.count, 1)[cut.index].copy_(by_row)
    by_part = {part: layout.view(whole, part).sum((0, 1, 2)) for part in layout.parts}
    return {
        leaf: tuple(torch.stack([by_part[part] for part in rows.parts]).sum(0).tolist())
        for leaf, rows in site.separate.items()
    }


def _add(weight: torch.Tensor, updates: SiteUpdates, site: Site, expert: int, cut: Cut) -> None:
    for rows, update in _tiles(weight, updates, site, expert, cut):
        weight[rows] = add_once(weight[rows], update)


def _rows(site: Site, cut: Cut) -> Layout:
    return site.megatron_rows(cut.count if cut.axis == -2 else 1)


def _tiles(
    weight: torch.Tensor, updates: SiteUpdates, site: Site, expert: int, cut: Cut
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Bands of this rank's rows, each with its update."""
    delta = updates.delta(expert, _rows(site, cut))
    if delta is None:
        return
    top, left = (cut.index * len(weight), 0) if cut.axis == -2 else (0, cut.index * weight.shape[1])
    transposed = site.role == "embedding"
    real = min(len(weight), (site.inputs if transposed else site.fused.rows) - top)
    for rows in bands(real, weight.shape[1], device_type=weight.device.type):
        whole_rows, columns = slice(top + rows.start, top + rows.stop), slice(left, left + weight.shape[1])
        yield slice(rows.start, rows.stop), delta.tile(whole_rows, columns, transposed, weight.device)
