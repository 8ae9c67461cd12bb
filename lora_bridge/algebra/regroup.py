"""The central operation: express updates, grouped one way, as one update of a matrix with another row order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..common.lazy import torch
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
            return Lora(first.lora.a, first.layout.view(first.lora.b, layout.parts[0]).flatten(1, 2), scale)

    loras = [update.lora for update in touching]
    total = max(rank, sum(lora.rank for lora in loras))
    if len(loras) == 1 and total == first.lora.rank:
        a = first.lora.a
    else:
        a = _zeros([lora.a for lora in loras], total, first.lora.a.shape[2])
    b = _zeros([lora.b for lora in loras], layout.rows, total)
    start = 0
    for update in touching:
        columns = slice(start, start + update.lora.rank)
        start = columns.stop
        if a is not update.lora.a:
            a[:, columns] = update.lora.a
        layout.place(b[..., columns], update.layout, update.lora.b)
    return Lora(a, b, scale)


def _rescale(lora: Lora, scale: float) -> Lora:
    if lora.scale == scale:
        return lora
    return Lora(lora.a, lora.b.to(torch.promote_types(lora.b.dtype, torch.float32)) * (lora.scale / scale), scale)


def _zeros(factors: Sequence[torch.Tensor], rows: int, columns: int) -> torch.Tensor:
    dtype = functools.reduce(torch.promote_types, (factor.dtype for factor in factors))
    return factors[0].new_zeros((max(map(len, factors)), rows, columns), dtype=dtype)
