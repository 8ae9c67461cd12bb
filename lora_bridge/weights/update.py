"""The dense update of a matrix, tile by tile. Its bits depend on no thread count, tiling, padding or order of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..adapter.compact import compact_site
from ..adapter.piece import Piece, load_updates
from ..algebra.layout import Layout
from ..algebra.lora import Lora, TorchLora, Update, regroup
from ..architectures.site import Site
from ..common.arrays import contiguous, has_experts_last
from ..common.lazy import torch

_FLOAT64_BITS = 53
_GRID_BITS = 22
_LOW_RANK = 256  # above it, the product is nearly all the work, and torch is best at that
_EXACT_TERMS = 2 ** (_FLOAT64_BITS - 2 * _GRID_BITS)


def tree_sum(terms: Sequence[torch.Tensor]) -> torch.Tensor:
    """The sum as a balanced tree of adjacent pairs: ((0 + 1) + (2 + 3)) + 4."""
    while len(terms) > 1:
        terms = [terms[i] + terms[i + 1] if i + 1 < len(terms) else terms[i] for i in range(0, len(terms), 2)]
    return terms[0]


def on_grid(lora: TorchLora) -> TorchLora:
    """The factors in float64, each row of B and column of A rounded to 22 bits of its largest element.

    A sum of up to 512 products of such numbers fits float64 exactly, so the matrix product has one possible result.
    """
    return Lora(_snap(lora.a.double(), 1), _snap(lora.b.double(), 2), lora.scale)


def exact_product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    """`scale · left @ right` in float32, for slices of factors that are `on_grid`."""
    if len(right) <= _EXACT_TERMS:
        return (left @ right).float().mul_(scale)
    pairs = zip(left.split(_EXACT_TERMS, -1), right.split(_EXACT_TERMS, -2), strict=True)
    return tree_sum([x @ y for x, y in pairs]).float().mul_(scale)


def _snap(factor: torch.Tensor, axis: int) -> torch.Tensor:
    peak = factor.abs().amax(axis, keepdim=True).clamp_min(1e-200)
    mantissa, _ = torch.frexp(peak)
    step = peak / mantissa * 2.0**-_GRID_BITS  # the quotient is the power of two above the peak, exactly
    return (factor / step).round_().mul_(step)


TILE_ELEMENTS = 2**19  # small enough for the cache, and large enough that threads seldom wait for the GIL


@dataclass(frozen=True)
class DenseUpdate:
    """One matrix's update. It has terms for each adapter that touches it."""

    terms: Sequence[Sequence[TorchLora]]

    def permuted(self, order: Sequence[int]) -> DenseUpdate:
        """The update whose rows are these of this one."""
        return DenseUpdate([[replace(lora, b=lora.b[:, list(order)]) for lora in adapter] for adapter in self.terms])

    @property
    def in_sequence(self) -> list[TorchLora] | None:
        """The terms, if adding each to the sum of those before it is what `tile` does, and their rank is low."""
        first, *others = self.terms
        terms = [term for adapter in self.terms for term in adapter]
        is_chain = len(first) <= 3 and len(others) <= 2 and all(len(adapter) == 1 for adapter in others)
        return terms if is_chain and sum(term.rank for term in terms) <= _LOW_RANK else None

    def tile(self, rows: slice, columns: slice, transposed: bool, device: torch.device) -> torch.Tensor:
        """A tile of the update, in float32. If `transposed`, it is of the transposed matrix, whose rows are inputs."""

        def product(lora: TorchLora) -> torch.Tensor:
            left, right = sides(lora, transposed)
            return exact_product(left[rows].to(device), right[:, columns].to(device), lora.scale)

        return tree_sum([tree_sum([product(lora) for lora in adapter]) for adapter in self.terms])


def sides(lora: TorchLora, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The factors of one matrix, in the order of their product."""
    return (lora.a[0].mT, lora.b[0].mT) if transposed else (lora.b[0], lora.a[0])


def _by_expert(update: Update[torch.Tensor]) -> Update[torch.Tensor]:
    """PEFT interleaves the experts' Bs, and picking out one at a time would read them all for each."""
    lora = update.lora
    return Update(update.layout, replace(lora, b=contiguous(lora.b))) if has_experts_last(lora.b) else update


class SiteUpdates:
    """What some adapters add to a run of one site's experts. Compacting first makes the bytes blind to the format."""

    def __init__(self, site: Site, adapters: Sequence[Sequence[Piece]], experts: range | None = None) -> None:
        self._experts = experts or range(site.batch)
        self._updates = [
            list(map(_by_expert, load_updates(site, compact_site(site, pieces, self._experts), self._experts)))
            for pieces in adapters
        ]

    def on_matrix(self, expert: int, layout: Layout) -> DenseUpdate | None:
        """The update of one expert's matrix with these rows. None if it is zero by construction."""
        position = range(expert - self._experts.start, expert - self._experts.start + 1)
        terms = [
            [
                regroup([Update(u.layout, on_grid(u.lora.of(position)))], layout).in_torch()
                for u in updates
                if u.layout.overlaps(layout)
            ]
            for updates in self._updates
        ]
        return DenseUpdate([adapter for adapter in terms if adapter]) if any(terms) else None


def row_bands(rows: int, columns: int, multiple_of: int = 1, device_type: str = "cpu", tiles: int = 1) -> list[range]:
    """Runs of rows of about so many tiles each."""
    elements = tiles * TILE_ELEMENTS if device_type == "cpu" else 64 * TILE_ELEMENTS
    height = max(elements // columns // multiple_of, 1) * multiple_of
    return [range(start, min(start + height, rows)) for start in range(0, rows, height)]
