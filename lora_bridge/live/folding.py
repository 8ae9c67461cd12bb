"""Adding an adapter to the base weights of a model that has no LoRA modules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..adapter import Adapter
from ..adapter.dense import SiteUpdates, add_once, row_bands
from ..algebra.layout import Layout
from ..algebra.lora import all_finite
from ..common.lazy import torch
from ..common.spelling import operation
from ..errors import LoraBridgeError
from ..formats.megatron.names import row_order, weight_attribute
from ..models.site import EMBEDDINGS, Role, Site
from ..weights.plan import refuse_unmergeable
from ..weights.rounding import Rounding
from .local_slice import ROWS, LocalSlice, find_slice
from .model import LocalModel, Place, TensorGroup
from .writes import FoldedSlice, Writes


@dataclass(frozen=True)
class _LocalWeight:
    """This rank's slice of one expert's base matrix, or of a dense one, and the updates of its site."""

    name: str
    values: torch.Tensor
    local: LocalSlice
    site: Site
    expert: int
    updates: SiteUpdates

    def try_out(self) -> dict[str, FoldedSlice]:
        """Compute the sum without writing it, so that an overflow is refused while every weight is as it was."""
        by_row = self.values.new_zeros((len(self.values), 3), dtype=torch.float64)
        wide = torch.promote_types(self.values.dtype, torch.float32)
        for rows, update in self._tiles():
            after = add_once(self.values[rows], update)
            if not all_finite(after):
                advice = "The model has NaN, or the sum overflows."
                raise LoraBridgeError(f"{self.name} is not finite after the fold", advice)
            change = after.to(wide) - self.values[rows].to(wide)
            norms = [tensor.norm(dim=1) for tensor in (update.to(wide), change - update, change)]
            by_row[rows] = torch.stack(norms, 1).double().square()
        sums = {leaf: squares.sum(0).tolist() for leaf, squares in self._by_module(by_row).items()}
        return {leaf: FoldedSlice(Rounding(update, gap), change) for leaf, (update, gap, change) in sums.items()}

    def add(self) -> None:
        """Write the sum."""
        for rows, update in self._tiles():
            self.values[rows] = add_once(self.values[rows], update)

    @property
    def _layout(self) -> Layout:
        return row_order(self.site, self.local.count if self.local.axis == ROWS else 1)

    def _by_module(self, by_row: torch.Tensor) -> dict[str, torch.Tensor]:
        if len(self.site.separate) == 1:
            return dict.fromkeys(self.site.separate, by_row)
        whole = by_row.new_zeros((1, self._layout.rows, by_row.shape[1]))
        self.local.of(whole).copy_(by_row)
        return {
            leaf: torch.cat([self._layout.view(whole, part).flatten(0, 2) for part in rows.parts])
            for leaf, rows in self.site.separate.items()
        }

    def _tiles(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Bands of this rank's rows, each with its update."""
        update = self.updates.on_matrix(self.expert, self._layout)
        if update is None:
            return
        (height, width), transposed = self.values.shape, self.site.role is Role.EMBEDDING
        top, left = (self.local.index * height, 0) if self.local.axis == ROWS else (0, self.local.index * width)
        unpadded = min(height, (self.site.inputs if transposed else self.site.outputs.rows) - top)
        for rows in row_bands(unpadded, width, device_type=self.values.device.type):
            whole_rows, columns = slice(top + rows.start, top + rows.stop), slice(left, left + width)
            yield slice(rows.start, rows.stop), update.tile(whole_rows, columns, transposed, self.values.device)


def plan_folding(adapter: Adapter, model: LocalModel) -> Writes:
    """Plan adding the update to this rank's base weights. The sums have the bytes of a merge."""
    refuse_unmergeable(adapter, model.is_tied)
    writes, by_site = Writes(), dict[Site, list[Place]]()
    for place in model.places():
        if place.site in adapter.pieces:
            by_site.setdefault(place.site, []).append(place)
    for site, places in by_site.items():
        updates = SiteUpdates(site, [adapter.pieces[site]], range(places[0].experts.start, places[-1].experts.stop))
        for place in places:
            writes.report.add_place(site, site.outputs.parts, place.experts)
            for weight in _weights(place, updates, model.tensor_group(site)):
                for leaf, folded in weight.try_out().items():
                    writes.report.folded[site.name(leaf), weight.expert, weight.local.index] = folded
                writes.steps.append(weight.add)
    return writes


def _weights(place: Place, updates: SiteUpdates, group: TensorGroup) -> Iterator[_LocalWeight]:
    site = place.site
    for index, expert in enumerate(place.experts):
        name = weight_attribute(site, index if place.grouped else None)
        weight = getattr(place.module, name, None)
        if not isinstance(weight, torch.Tensor) or weight.ndim != 2:
            raise LoraBridgeError(
                f"{place.name} has no 2-D {name}", f"Merge into the checkpoint: {operation('merge')}."
            )
        rows, columns = (
            (site.inputs, site.outputs.rows) if site.role is Role.EMBEDDING else (site.outputs.rows, site.inputs)
        )
        if site.role in EMBEDDINGS:  # the vocabulary may be padded
            rows = max(rows, len(weight) * group.size)
        own = find_slice(place.name, weight.data, (rows, columns), group)
        yield _LocalWeight(place.name, weight.data, own, site, expert, updates)
