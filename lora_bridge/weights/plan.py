"""The plan of a base's weights with adapters added. A merge writes its blocks to files, and a stream sends them."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from functools import partial

from ..adapter import Adapter
from ..adapter.dense import SiteUpdates, add_once, row_bands
from ..adapter.extras import refuse_extras
from ..algebra.lora import all_finite
from ..common.lazy import torch
from ..common.spelling import option
from ..errors import FindingKind, Findings, LoraBridgeError
from ..models.site import EMBEDDINGS, Site
from ..models.spec import ModelSpec
from ..storage.blocks import AxisPosition, Band, Block, Stack
from ..storage.checkpoint import Checkpoint
from ..storage.tensors import Info, Tensors
from ..storage.writing import copy_of
from .fp8 import Scales, find_scales, scheme_of
from .matrices import Matrix, find_matrices, is_stored
from .rounding import Rounding

_SITES_KEPT = 2  # by each thread: a checkpoint may alternate between an expert's matrices


class WeightPlan:
    """The merged weights, with the base's names, shapes and dtypes. Making it checks everything, from headers.

    Attributes:
        base: The tensors that it starts from.
        matrices: Those that are the model's matrices, by key.
        changed: Those that an adapter changes.
        rounding: For each key and expert that this pass has merged so far, what that has cost.
    """

    def __init__(self, base: Tensors, spec: ModelSpec, adapters: Sequence[Adapter]) -> None:
        self.base, self._adapters, self._scheme = base, adapters, scheme_of(spec.config)
        self.matrices = find_matrices(base.infos, spec)
        adapted: dict[Site, set[str]] = {}
        for adapter in adapters:
            if not adapter.spec.is_same_model(spec):
                advice = f"Check {option('model')}."
                raise LoraBridgeError("the adapter was opened for another model than this base", advice)
            refuse_unmergeable(adapter, spec.tied)
            for site, piece in adapter.each_piece():
                adapted.setdefault(site, set()).update(piece.layout.parts)
        self.changed = {
            key: matrix
            for key, matrix in self.matrices.items()
            if not adapted.get(matrix.site, set()).isdisjoint(matrix.layout.parts)
        }
        self._require_coverage(spec, adapted)
        for matrix in self.changed.values():
            self.scales(matrix)  # raises if they are unusable
        self.start_pass()

    def start_pass(self) -> None:
        """Forget the last one: an adapter in memory may have been trained since."""
        self._loaded = threading.local()
        self.rounding: dict[tuple[str, int], Rounding] = {}

    def scales(self, matrix: Matrix) -> Scales | None:
        """None unless it is quantised."""
        return find_scales(matrix, self.base.infos, self._scheme)

    def copy_block(self, key: str) -> Block:
        """A tensor as it is. From a state dict, it is the base's own."""
        stack = Stack([key], self.base.infos[key], self._file_name(key))
        if isinstance(self.base, Checkpoint):
            file = self.base.file_of[key]
            return copy_of(file.file, file.offsets[key], stack)
        return Block.of_tensors([stack], lambda: [self.base.read(key)])

    def matrix_blocks(self, matrix: Matrix) -> list[Block]:
        """One for each expert that the tensor holds. Each has the matrix and then, if it is quantised, its scales."""
        scales, blocks = self.scales(matrix), []
        for expert in matrix.experts:
            stacks = [self._stack(matrix, key, expert) for key in (matrix.key, *([scales.key] if scales else []))]
            blocks.append(Block(stacks, partial(self._bands, matrix, scales, expert, stacks)))
        return blocks

    def _file_name(self, key: str) -> str:
        return self.base.file_of[key].path.name if isinstance(self.base, Checkpoint) else ""

    def _stack(self, matrix: Matrix, key: str, expert: int) -> Stack:
        dtype, shape = self.base.infos[key]
        if matrix.stacked:
            return Stack([key], Info(dtype, shape[1:]), self._file_name(key), AxisPosition(expert, shape[0]))
        return Stack([key], Info(dtype, shape), self._file_name(key))

    def _bands(self, matrix: Matrix, scales: Scales | None, expert: int, stacks: Sequence[Stack]) -> Iterator[Band]:
        own = range(expert, expert + 1) if matrix.stacked else None
        update = self._updates(matrix.site).on_matrix(expert, matrix.layout) if matrix.key in self.changed else None
        if update is None:
            yield from (Band(stack, 0, self.base.read(stack.names[0], own)) for stack in stacks)
            return
        update = update.permuted(matrix.order) if matrix.order else update
        # A dense matrix in a file may be large, and is read band by band.
        in_bands = isinstance(self.base, Checkpoint) and not matrix.stacked
        whole = None if in_bands else self.base.read(matrix.key, own).reshape(matrix.shape)
        grid = self.base.read(scales.key, own).reshape(scales.grid) if scales else None
        height, shares = scales.cell[0] if scales else 1, []
        for rows in row_bands(*matrix.shape, height, "cpu" if whole is None else whole.device.type):
            weight = self.base.read(matrix.key, rows).flatten(1) if whole is None else whole[rows.start : rows.stop]
            tile = update.tile(slice(rows.start, rows.stop), slice(None), matrix.transposed, weight.device)
            first_cell = rows.start // height
            cells = None if grid is None else grid[first_cell : -(-rows.stop // height)]
            weight, cells, rounding = _add(matrix, weight, tile, scales, cells)
            shares.append(rounding)
            yield Band(stacks[0], rows.start * matrix.shape[1], weight)
            if cells is not None:
                yield Band(stacks[1], first_cell * cells.shape[1], cells)
        self.rounding[matrix.key, expert] = Rounding.total(shares)

    def _updates(self, site: Site) -> SiteUpdates:
        recent: dict[Site, SiteUpdates] = vars(self._loaded).setdefault("recent", {})
        if site not in recent:
            if len(recent) == _SITES_KEPT:
                del recent[next(iter(recent))]
            recent[site] = SiteUpdates(site, [adapter.pieces.get(site, ()) for adapter in self._adapters])
        return recent[site]

    def _require_coverage(self, spec: ModelSpec, adapted: dict[Site, set[str]]) -> None:
        held: dict[tuple[Site, str], list[int]] = {}
        for matrix in self.changed.values():
            for part in matrix.layout.parts:
                held.setdefault((matrix.site, part), []).extend(matrix.experts)
        findings = Findings()
        for site, parts in adapted.items():
            for part in sorted(parts):
                if sorted(held.get((site, part), [])) != list(range(site.batch)):
                    name = next(site.name(leaf) for leaf, rows in site.separate.items() if part in rows.parts)
                    problem = f"the adapter changes {name}, which the base lacks, has only in part, or has twice"
                    advice = "Give the whole base model."
                    if spec.source != "family" and not is_stored(site, [part]):
                        problem = f"the adapter changes {name}, which transformers rearranges as it loads the base"
                        advice = f"Merge it with PEFT, or pass {option('exclude', site.pattern(site.leaf))}."
                    findings.add(FindingKind.COVERAGE, problem, advice)
        findings.raise_any()


def refuse_unmergeable(adapter: Adapter, tied: bool) -> None:
    """Raise unless adding its pairs to the base's matrices gives the model that was trained."""
    refuse_extras(adapter.extras, "a merge")
    for site in adapter.pieces:
        if site.shares_weights and site.role not in EMBEDDINGS:
            raise LoraBridgeError(
                f"the adapter changes {site.name(site.leaf)}, whose weight another module has too",
                f"Serve the adapter, or pass {option('exclude', site.pattern(site.leaf))}.",
            )
        if (tied or site.shares_weights) and site.role in EMBEDDINGS:
            raise LoraBridgeError(
                f"the adapter changes {site.leaf}, but the model ties its head to its embedding, so both would change",
                f"Untie them in the base, or pass {option('exclude', site.leaf)}.",
            )


def _add(
    matrix: Matrix, weight: torch.Tensor, update: torch.Tensor, scales: Scales | None, cells: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, Rounding]:
    """A band of weights plus its update, its scales if it has any, and what rounding has cost."""
    if scales and cells is not None:
        before = weight.float() * scales.spread(cells, update.shape)
        weight, cells = scales.requantise(before + update, cells, weight.dtype)
        after = weight.float() * scales.spread(cells, update.shape)
    else:
        before = weight.to(torch.promote_types(weight.dtype, torch.float32))
        weight = add_once(weight, update)
        after = weight.to(before.dtype, copy=True)
    if not all_finite(after):
        raise LoraBridgeError(f"{matrix.key} is not finite after the merge", "The base has NaN, or the sum overflows.")
    gap, update = after.sub_(before).sub_(update).flatten(), update.flatten()
    return weight, cells, Rounding(float(update @ update), float(gap @ gap))
