"""The dense update of a matrix, tile by tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..algebra.layout import Layout
from ..algebra.lora import Lora
from ..algebra.product import exact_product, on_grid, tree_sum
from ..algebra.regroup import Update, regroup
from ..common.lazy import torch
from ..models.site import Site
from .compact import compact_site
from .piece import Piece, load_updates

TILE_ELEMENTS = 2**19  # small enough for the cache, and large enough that threads seldom wait for the GIL


@dataclass(frozen=True)
class DenseUpdate:
    """One matrix's update. It has terms for each adapter that touches it."""

    terms: Sequence[Sequence[Lora]]

    def permuted(self, order: Sequence[int]) -> DenseUpdate:
        """The update whose rows are these of this one."""
        return DenseUpdate([[replace(lora, b=lora.b[:, list(order)]) for lora in adapter] for adapter in self.terms])

    def tile(self, rows: slice, columns: slice, transposed: bool, device: torch.device) -> torch.Tensor:
        """A tile of the update, in float32. If `transposed`, it is of the transposed matrix, whose rows are inputs."""

        def product(lora: Lora) -> torch.Tensor:
            left, right = (lora.a[0].mT, lora.b[0].mT) if transposed else (lora.b[0], lora.a[0])
            return exact_product(left[rows].to(device), right[:, columns].to(device), lora.scale)

        return tree_sum([tree_sum([product(lora) for lora in adapter]) for adapter in self.terms])


class SiteUpdates:
    """What some adapters add to a run of one site's experts. Compacting first makes the bytes blind to the format."""

    def __init__(self, site: Site, adapters: Sequence[Sequence[Piece]], experts: range | None = None) -> None:
        self._experts = experts or range(site.batch)
        self._updates = [
            load_updates(site, compact_site(site, pieces, self._experts), self._experts) for pieces in adapters
        ]

    def on_matrix(self, expert: int, layout: Layout) -> DenseUpdate | None:
        """The update of one expert's matrix with these rows. None if it is zero by construction."""
        own = range(expert - self._experts.start, expert - self._experts.start + 1)
        terms = [
            [regroup([Update(u.layout, on_grid(u.lora.of(own)))], layout) for u in updates if u.layout.overlaps(layout)]
            for updates in self._updates
        ]
        return DenseUpdate([adapter for adapter in terms if adapter]) if any(terms) else None


def row_bands(rows: int, columns: int, multiple_of: int = 1, device_type: str = "cpu") -> list[range]:
    """Runs of rows of about one tile each."""
    elements = TILE_ELEMENTS if device_type == "cpu" else 64 * TILE_ELEMENTS
    height = max(elements // columns // multiple_of, 1) * multiple_of
    return [range(start, min(start + height, rows)) for start in range(0, rows, height)]
