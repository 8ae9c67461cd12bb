"""The central operation: express updates, grouped one way, as one update of a matrix with another row order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..common import arrays, dtypes
from ..common.arrays import Array
from .layout import Layout
from .lora import Lora


@dataclass(frozen=True)
class Update:
    """Rows that share one A. Updates of one matrix add up."""

    layout: Layout
    lora: Lora


def regroup(updates: Sequence[Update], layout: Layout, rank: int = 0, scale: float | None = None) -> Lora:
    """The sum of `updates` on the rows of `layout`, padded with zeros to at least `rank`.

    It splits, permutes, fuses (ranks add and B is block-diagonal) and fills gaps. Values are moved, never changed,
    unless a scale differs from `scale`: then the ratio is folded into B, which comes back in float32 or wider for the
    caller to round. The result is a view wherever one will do. At least one update must touch the layout.

    >>> gate = Update(Layout.of(gate=2), Lora(torch.ones(1, 1, 3), torch.tensor([[[1.0], [2.0]]]), 1.0))
    >>> up = Update(Layout.of(up=2), Lora(torch.ones(1, 1, 3), torch.tensor([[[3.0], [4.0]]]), 1.0))
    >>> regroup([gate, up], Layout.of(2, gate=1, up=1)).b[0].tolist()
    [[1.0, 0.0], [0.0, 3.0], [2.0, 0.0], [0.0, 4.0]]
    """
    touching = [update for update in updates if update.layout.overlaps(layout)]
    scale = touching[0].lora.scale if scale is None else scale
    touching = [Update(update.layout, _rescale(update.lora, scale)) for update in touching]
    first = touching[0]
    if len(touching) == 1 and rank <= first.lora.rank:
        if first.layout == layout:
            return first.lora
        if len(layout.parts) == 1:
            return Lora(
                first.lora.a,
                first.layout.view(first.lora.b, layout.parts[0]).reshape(len(first.lora.b), layout.rows, -1),
                scale,
            )

    all_a, all_b = arrays.alike([own.lora.a for own in touching]), arrays.alike([own.lora.b for own in touching])
    total = max(rank, sum(update.lora.rank for update in touching))
    keeps_a = len(touching) == 1 and total == first.lora.rank
    a = all_a[0] if keeps_a else _zeros(all_a, total, first.lora.a.shape[2])
    b, start = _zeros(all_b, layout.rows, total), 0
    for update, own_a, own_b in zip(touching, all_a, all_b, strict=True):
        columns = slice(start, start + update.lora.rank)
        start = columns.stop
        if not keeps_a:
            a[:, columns] = own_a
        layout.place(b[..., columns], update.layout, own_b)
    return Lora(a, b, scale)


def _rescale(lora: Lora, scale: float) -> Lora:
    if lora.scale == scale:
        return lora
    wide = arrays.as_torch(arrays.cast(lora.b, dtypes.widest([arrays.dtype_of(lora.b), "float32"])))
    return Lora(arrays.as_torch(lora.a), wide * (lora.scale / scale), scale)


def _zeros(factors: Sequence[Array], rows: int, columns: int) -> Array:
    return arrays.new_like(factors[0], (max(map(len, factors)), rows, columns), zeroed=True)
