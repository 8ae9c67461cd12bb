"""Adding adapters to base matrices, a band of rows at a time."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..adapter import Adapter, refuse_extras
from ..algebra.lora import all_finite
from ..base.errors import Findings, LoraBridgeError
from ..base.lazy import torch
from ..delta import Delta, SiteUpdates, add_once, bands
from ..spec import EMBEDDINGS, ModelSpec, Site
from ..storage.tensors import Tensors
from .checkpoint import Checkpoint
from .fp8 import Scales, find_scales, scheme_of
from .matrices import Matrix, find_matrices

_WORTH_A_NOTE = 0.1


class Band(NamedTuple):
    rows: range
    weight: torch.Tensor
    scales: torch.Tensor | None  # the rows of the grid that cover it


@dataclass
class Loss:
    """Squared norms, a pair for each matrix: of the update, and of what rounding made of it minus the update."""

    squares: list[tuple[float, float]] = field(default_factory=list)

    @property
    def lost(self) -> float:
        update, error = (math.fsum(pair[side] for pair in self.squares) for side in (0, 1))
        return math.sqrt(error / update) if update else 0.0


def rounding_notes(lost: float) -> list[str]:
    """A note, if rounding has cost much of the update."""
    if lost <= _WORTH_A_NOTE:
        return []
    return [f"rounding to the base's dtype is off by {lost:.0%} of the update: serving the adapter is more exact"]


def refuse_unmergeable(adapter: Adapter, tied: bool) -> None:
    refuse_extras(adapter, "a merge")
    for site in adapter.blocks:
        if tied and site.role in EMBEDDINGS:
            (leaf,) = site.modules
            raise LoraBridgeError(
                f"the adapter changes {leaf}, but the model ties lm_head to embed_tokens, so both would change",
                f"Untie them in the base, or pass --exclude {leaf}.",
            )


class Merger:
    """Checks everything from headers when it is made."""

    def __init__(self, base: Tensors, spec: ModelSpec, adapters: Sequence[Adapter]) -> None:
        self.base, self.scheme = base, scheme_of(spec.config)
        self.matrices = find_matrices(base.infos, spec)
        for adapter in adapters:
            if adapter.spec.geometry != spec.geometry:
                raise LoraBridgeError("the adapter was opened for another model than this base", "Check --model.")
            refuse_unmergeable(adapter, spec.tied)
        self._pieces = {
            site: [adapter.blocks.get(adapter.spec.sites[index], ()) for adapter in adapters]
            for index, site in enumerate(spec.sites)
        }
        self._parts = {
            site: {part for pieces in adapters for piece in pieces for part in piece.layout.parts}
            for site, adapters in self._pieces.items()
        }
        self.changed = {
            key: matrix for key, matrix in self.matrices.items() if self._parts[matrix.site] & set(matrix.layout.parts)
        }
        self._check_coverage()
        self.scales = {key: find_scales(matrix, base.infos, self.scheme) for key, matrix in self.changed.items()}
        self._loaded = threading.local()

    def forget_updates(self) -> None:
        """Before another pass: an adapter in memory may have been trained since the last."""
        self._loaded = threading.local()

    def _check_coverage(self) -> None:
        counts: dict[tuple[Site, str], list[int]] = {}
        for matrix in self.changed.values():
            for part in matrix.layout.parts:
                counts.setdefault((matrix.site, part), []).extend(matrix.experts)
        findings = Findings()
        for site, parts in self._parts.items():
            for part in sorted(parts):
                if sorted(counts.get((site, part), [])) != list(range(site.batch)):
                    name = next(site.name(leaf) for leaf, rows in site.separate.items() if part in rows.parts)
                    problem = f"the adapter changes {name}, which the base lacks, has only in part, or has twice"
                    findings.add("coverage", problem, "Give the whole base model.")
        findings.raise_any()

    def merged(self, matrix: Matrix, expert: int, loss: Loss | None = None) -> Iterator[Band]:
        """One expert's matrix, or a dense one, as the base holds it."""
        delta, scales = self._updates(matrix.site).delta(expert, matrix.layout), self.scales[matrix.key]
        grid = None if scales is None else self.grid(matrix, scales, expert)
        held = None if isinstance(self.base, Checkpoint) and not matrix.stacked else self.held(matrix, expert)
        update = error = 0.0
        device_type = "cpu" if held is None else held.device.type
        for rows in bands(*matrix.shape, scales.cell[0] if scales else 1, device_type):
            weight = self.base.read(matrix.key, rows) if held is None else held[rows.start : rows.stop]
            own = None
            if scales and grid is not None:
                own = grid[rows.start // scales.cell[0] : -(-rows.stop // scales.cell[0])]
            band = Band(rows, weight, own)
            if delta:
                band, squares = _add(band, delta, matrix, scales, measure=loss is not None)
                update, error = update + squares[0], error + squares[1]
            yield band
        if loss is not None:
            loss.squares.append((update, error))

    def held(self, matrix: Matrix, expert: int) -> torch.Tensor:
        return (
            self.base.read(matrix.key, range(expert, expert + 1))[0] if matrix.stacked else self.base.read(matrix.key)
        )

    def grid(self, matrix: Matrix, scales: Scales, expert: int) -> torch.Tensor:
        return self.base.read(scales.key, range(expert, expert + 1) if matrix.stacked else None).reshape(scales.grid)

    def _updates(self, site: Site) -> SiteUpdates:
        """Each thread keeps the two sites that it used last: a checkpoint alternates an expert's matrices."""
        recent: dict[Site, SiteUpdates] = vars(self._loaded).setdefault("recent", {})
        if site not in recent:
            if len(recent) == 2:
                del recent[next(iter(recent))]
            recent[site] = SiteUpdates(site, self._pieces[site])
        return recent[site]


def _add(
    band: Band, delta: Delta, matrix: Matrix, scales: Scales | None, measure: bool
) -> tuple[Band, tuple[float, float]]:
    update = delta.tile(slice(band.rows.start, band.rows.stop), slice(None), matrix.transposed, band.weight.device)
    if scales and band.scales is not None:
        before = band.weight.float() * scales.spread(band.scales, update.shape)
        weight, grid = scales.requantise(before + update, band.scales, band.weight.dtype)
        after = weight.float() * scales.spread(grid, update.shape)
    else:
        before = band.weight.to(torch.promote_types(band.weight.dtype, torch.float32))
        weight, grid = add_once(band.weight, update), None
        after = weight.to(before.dtype, copy=True)
    if not all_finite(after):
        raise LoraBridgeError(f"{matrix.key} is not finite after the merge", "The base has NaN, or the sum overflows.")
    if not measure:
        return Band(band.rows, weight, grid), (0.0, 0.0)
    update, gap = update.flatten(), after.sub_(before).sub_(update).flatten()
    return Band(band.rows, weight, grid), (float(update @ update), float(gap @ gap))
