"""Applying an adapter to the base weights of a model that has no LoRA modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...adapter.adapter import Adapter, edits_of, unties
from ...adapter.extras import BiasUpdate, ExtraTensor, Replacement
from ...architectures.names import ParsedName
from ...architectures.site import EMBEDDINGS, Role, Site
from ...common.arrays import all_finite
from ...common.errors import FindingKind, Findings, LiveModelError, LoraBridgeError
from ...common.lazy import torch
from ...common.messages import operation, option
from ...conversion.options import Rounding
from ...weights.edited import EditedMatrix, placed
from ...weights.matrices import Matrix
from ...weights.rounding import Dither, RoundingCost, to_dtype
from ...weights.trained_model import refuse_unmergeable
from ...weights.update import SiteUpdates, row_bands
from ..names import MegatronModule, weight_attribute
from .fill import FoldedSlice, RankReport, Writes
from .model import ROWS, LocalModel, LocalSlice, SiteModule, TensorGroup, find_slice

# For DoRA: by site, expert and slice, that slice's share of each output's squared norm.
Squares = Mapping[tuple[Site, int, int], "torch.Tensor"]


@dataclass(frozen=True)
class _LocalWeight:
    """This rank's slice of one expert's base matrix, or of a dense one, and what the adapter does to its site."""

    name: str
    values: torch.Tensor
    local: LocalSlice
    held: MegatronModule
    expert: int
    updates: SiteUpdates
    edits: Sequence[ExtraTensor]
    rounding: Rounding

    @property
    def site(self) -> Site:
        """What the matrix is."""
        return self.held.site

    def squares(self) -> torch.Tensor | None:
        """Its share of them, if they are needed."""
        edited = self._edited()
        shares = (edited.squares(self._wide(tile), rows, columns) for tile, rows, columns in self._tiles())
        return torch.stack(list(shares) or [torch.zeros(self.site.outputs.rows)]).sum(0) if edited.needs_norms else None

    def try_out(self, squares: torch.Tensor | None) -> dict[str, FoldedSlice]:
        """Compute the sum without writing it, so that an overflow is refused while every weight is as it was."""
        by_row = self.values.new_zeros((len(self.values), 4), dtype=torch.float64)
        for tile, after, update in self._results(squares):
            if not all_finite(after):
                advice = "The model has NaN, or the sum overflows."
                raise LoraBridgeError(f"{self.name} is not finite after the fold", advice, kind=FindingKind.NOT_FINITE)
            change = after - self._wide(tile)
            update, gap = update.to(change), change - update
            products = (update * update, gap * gap, update * gap, change * change)
            by_row[tile] = torch.stack([product.sum(1) for product in products], 1).double()
        sums = {leaf: rows.sum(0).tolist() for leaf, rows in self._by_module(by_row).items()}
        return {leaf: FoldedSlice(RoundingCost(*cost), change) for leaf, (*cost, change) in sums.items()}

    def write(self, squares: torch.Tensor | None) -> None:
        """Change the model."""
        for tile, after, _ in self._results(squares):
            self.values[tile] = after

    @property
    def _matrix(self) -> Matrix:
        layout = self.held.rows(self.local.count if self.local.axis == ROWS else 1)
        return Matrix(self.name, self.site, layout, range(1), stacked=False, transposed=self.site.is_embedding)

    def _edited(self) -> EditedMatrix:
        update = self.updates.on_matrix(self.expert, self._matrix.layout)
        return EditedMatrix(self._matrix, self.expert, update, self.edits)

    def _wide(self, tile: slice) -> torch.Tensor:
        return self.values[tile].to(torch.promote_types(self.values.dtype, torch.float32))

    def _results(self, squares: torch.Tensor | None) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        edited = self._edited()
        dither = Dither.of_matrix(self._matrix, self.expert) if self.rounding == "dithered" else None
        for tile, rows, columns in self._tiles() if edited else ():
            exact, update = edited.apply(self._wide(tile), rows, columns, squares)
            bits = dither.bits(rows, columns, exact.device) if dither else None
            yield tile, to_dtype(exact, self.values.dtype, bits), update

    def _by_module(self, by_row: torch.Tensor) -> dict[str, torch.Tensor]:
        if len(self.site.separate) == 1:
            return dict.fromkeys(self.site.separate, by_row)
        layout = self._matrix.layout
        whole = by_row.new_zeros((1, layout.rows, by_row.shape[1]))
        self.local.of(whole).copy_(by_row)
        return {
            leaf: torch.cat([layout.view(whole, part).flatten(0, 2) for part in rows.parts])
            for leaf, rows in self.site.separate.items()
        }

    def _tiles(self) -> Iterator[tuple[slice, slice, slice]]:
        """Bands of this rank's rows, each with its rows and columns in the whole matrix."""
        height, width = self.values.shape
        top, left = (self.local.index * height, 0) if self.local.axis == ROWS else (0, self.local.index * width)
        for rows in row_bands(min(height, self._matrix.shape[0] - top), width, device_type=self.values.device.type):
            yield slice(rows.start, rows.stop), slice(top + rows.start, top + rows.stop), slice(left, left + width)


class Folding:
    """The plan for this rank's base weights. They get the bytes of a merge."""

    def __init__(self, adapter: Adapter, model: LocalModel, rounding: Rounding) -> None:
        adapter = replace(adapter, spec=replace(adapter.spec, tied=model.is_tied))
        _refuse_unfoldable(adapter)
        self._writes, self._weights, by_site = Writes(), list[_LocalWeight](), dict[Site, list[SiteModule]]()
        edits: dict[Site, list[tuple[ParsedName, ExtraTensor]]] = {}
        for module, edit in _by_module(adapter):
            edits.setdefault(module.site, []).append((module, edit))
        for place in model.places():
            if place.site in adapter.pieces or place.site in edits:
                by_site.setdefault(place.site, []).append(place)
        for site, places in by_site.items():
            experts, group = range(places[0].experts.start, places[-1].experts.stop), model.tensor_group(site)
            updates, site_edits = SiteUpdates(site, [adapter.pieces.get(site, ())], experts), edits.get(site, [])
            for place in places:
                self._writes.report.add_place(site, site.outputs.parts, place.experts)
                if site.role is Role.HEAD and model.is_tied and getattr(place.module, "weight", None) is None:
                    continue  # it uses the embedding's
                self._weights += _weights(place, updates, [edit for _, edit in site_edits], group, rounding)
                if biases := [(module, edit) for module, edit in site_edits if not edit.module]:
                    self._writes.steps.append(_plan_bias(place, biases, group, rounding))

    def squares(self) -> Squares:
        """Those of this rank's slices."""
        found = {(weight.site, weight.expert, weight.local.index): weight.squares() for weight in self._weights}
        return {key: squares for key, squares in found.items() if squares is not None}

    def writes(self, of_all_ranks: Sequence[Squares]) -> Writes:
        """Raises if a result is not finite."""
        slices = {
            key: squares for of_one_rank in of_all_ranks for key, squares in of_one_rank.items()
        }  # replicas count once
        for weight in self._weights:
            shares = [slices.get((weight.site, weight.expert, index)) for index in range(weight.local.count)]
            squares = torch.stack(found).sum(0) if (found := [share for share in shares if share is not None]) else None
            for leaf, folded in weight.try_out(squares).items():
                self._writes.report.folded[weight.site, leaf, weight.expert, weight.local.index] = folded
            self._writes.steps.append(partial(weight.write, squares))
        return self._writes


def require_edits_placed(adapter: Adapter, everyone: RankReport, findings: Findings) -> None:
    """Add a finding for an edit whose module no rank has."""
    for module, edit in _by_module(adapter):
        if len(everyone.places.get((module.site, module.rows.parts[0]), ())) < module.site.batch:
            findings.add(FindingKind.COVERAGE, f"the model has no place for {edit.name}", "Pass every pipeline chunk.")


def _by_module(adapter: Adapter) -> Iterator[tuple[ParsedName, ExtraTensor]]:
    """Each edit of a weight or a bias, with its module. Any other is refused."""
    for edit in edits_of(adapter):
        of_bias = adapter.spec.names.parse(edit.tensor.removesuffix(".bias")) if edit.tensor.endswith(".bias") else None
        module = edit.module or (of_bias if of_bias and not of_bias.site.experts else None)
        if module is None:
            raise LiveModelError(
                f"{edit.name} is {edit.kind.value}, and its place in Megatron is not known", edit.way_out
            )
        yield module, edit


def _refuse_unfoldable(adapter: Adapter) -> None:
    refuse_unmergeable(adapter)
    if unties(adapter):
        side = next((site.leaf for site in adapter.pieces if site.role in EMBEDDINGS), "NAME")
        raise LiveModelError(
            "the adapter changes only one side of a model that ties its head to its embedding",
            f"Untie them in the model, or pass {option('exclude', side)}.",
        )


def _plan_bias(
    place: SiteModule, edits: Sequence[tuple[ParsedName, ExtraTensor]], group: TensorGroup, rounding: Rounding
) -> partial[torch.Tensor]:
    bias, site = getattr(place.module, "bias", None), place.site
    if not isinstance(bias, torch.Tensor) or not bias.numel():
        raise LiveModelError(f"{edits[0][1].name} changes a bias, but {place.name} has none", edits[0][1].way_out)
    rows = max(site.outputs.rows, len(bias) * group.size) if site.role is Role.HEAD else place.held.layout.rows
    local = find_slice(place.name, bias.data[:, None], (rows, 1), group)
    layout = place.held.rows(local.count)

    def local_values(values: list[tuple[ParsedName, torch.Tensor]]) -> torch.Tensor:
        whole = placed(layout, [(module.rows, vector[:, None]) for module, vector in values], 1)
        return local.of(torch.nn.functional.pad(whole, (0, 0, 0, rows - len(whole)), value=torch.nan))[:, 0]

    new = local_values([(module, edit.load(None)) for module, edit in edits if isinstance(edit, Replacement)])
    added = local_values(
        [(m, edit.load(None).double() * edit.scale) for m, edit in edits if isinstance(edit, BiasUpdate)]
    )
    exact, bits = torch.where(new.isnan(), bias.data.cpu().double(), new) + added.nan_to_num(0), None
    if rounding == "dithered":
        whole = Dither.of_bias(site, layout).bits(slice(None), slice(None), exact.device)
        bits = local.of(torch.nn.functional.pad(whole, (0, 0, 0, rows - len(whole))))
    return partial(bias.data.copy_, to_dtype(exact, bias.dtype, bits))


def _weights(
    place: SiteModule, updates: SiteUpdates, edits: Sequence[ExtraTensor], group: TensorGroup, rounding: Rounding
) -> Iterator[_LocalWeight]:
    site = place.site
    for index, expert in enumerate(place.experts):
        name = weight_attribute(site, index if place.grouped else None)
        weight = getattr(place.module, name, None)
        if not isinstance(weight, torch.Tensor) or weight.ndim != 2:
            raise LiveModelError(f"{place.name} has no 2-D {name}", f"Merge into the checkpoint: {operation('merge')}.")
        rows, columns = (
            (site.inputs, site.outputs.rows) if site.role is Role.EMBEDDING else (place.held.layout.rows, site.inputs)
        )
        if site.role in EMBEDDINGS:  # the vocabulary may be padded
            rows = max(rows, len(weight) * group.size)
        local = find_slice(place.name, weight.data, (rows, columns), group)
        yield _LocalWeight(place.name, weight.data, local, place.held, expert, updates, edits, rounding)
