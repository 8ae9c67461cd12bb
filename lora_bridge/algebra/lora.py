"""A batch of low-rank updates, and the central operation: regrouping their rows for another matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias

from typing_extensions import TypeVar

from ..common import arrays, dtypes
from ..common.arrays import Array
from ..common.lazy import torch
from .layout import Layout

EXPERTS_AT_ONCE = 16  # bounds the float64 copies


# A bare `Lora` has factors that may be in numpy, and can only be moved. Arithmetic needs a `Lora[torch.Tensor]`.
Factor = TypeVar("Factor", bound=Array, default=Array, covariant=True)


@dataclass(frozen=True)
class Lora(Generic[Factor]):
    """`scale · b @ a`, with `a[E|1, r, in]` and `b[E|1, out, r]`. A leading 1 is shared by all experts."""

    a: Factor
    b: Factor
    scale: float

    @property
    def rank(self) -> int:
        """The inner size of the product."""
        return int(self.a.shape[1])

    @property
    def experts(self) -> int:
        """How many updates there are."""
        return max(len(self.a), len(self.b))

    def expand(self, experts: int) -> Lora[Factor]:
        """The same update, with an entry of both factors for every expert, as views."""
        return Lora(arrays.repeated(self.a, experts), arrays.repeated(self.b, experts), self.scale)

    def of(self, experts: range) -> Lora[Factor]:
        """The updates of a run of experts."""
        a, b = (factor if len(factor) == 1 else factor[experts.start : experts.stop] for factor in (self.a, self.b))
        return Lora(a, b, self.scale)

    def cast(self, dtype: str) -> Lora:
        """The same factors in the dtype of this name. Only a change of dtype makes them torch's."""
        return Lora(arrays.cast(self.a, dtype), arrays.cast(self.b, dtype), self.scale)

    def in_torch(self) -> TorchLora:
        """The same factors, for arithmetic."""
        return Lora(arrays.as_torch(self.a), arrays.as_torch(self.b), self.scale)

    def to(self, kind: torch.dtype | torch.device) -> TorchLora:
        """The same factors in torch: in another dtype, or on another device."""
        return Lora(arrays.as_torch(self.a).to(kind), arrays.as_torch(self.b).to(kind), self.scale)

    def norms(self) -> torch.Tensor:
        """Each expert's Frobenius norm, from two r × r products in place of the full matrix."""
        squares = []
        for start in range(0, self.experts, EXPERTS_AT_ONCE):
            some = self.of(range(start, start + EXPERTS_AT_ONCE)).to(torch.float64)
            squares.append(((some.b.mT @ some.b) * (some.a @ some.a.mT)).sum((1, 2)))
        return torch.cat(squares).clamp_min(0).sqrt() * abs(self.scale)


TorchLora: TypeAlias = Lora["torch.Tensor"]


def truncate(lora: Lora, rank: int) -> TorchLora:
    """The nearest update of a lower rank: the SVD of a small core between the factors' orthonormal bases."""
    wide = lora.cast(dtypes.widest([arrays.dtype_of(lora.b), "float32"])).in_torch()
    left, left_core = torch.linalg.qr(wide.b)
    right, right_core = torch.linalg.qr(wide.a.mT)
    u, values, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
    # B takes the singular values. A stays orthonormal, so an untrained adapter can still be trained.
    a, b = vh[:, :rank] @ right.mT, left @ (u[..., :rank] * values[:, None, :rank])
    missing = rank - a.shape[1]  # a thin matrix has fewer singular values than that
    return Lora(torch.nn.functional.pad(a, (0, 0, 0, missing)), torch.nn.functional.pad(b, (0, missing)), lora.scale)


@dataclass(frozen=True)
class Update(Generic[Factor]):
    """Rows that share one A. Updates of one matrix add up."""

    layout: Layout
    lora: Lora[Factor]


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
    first = touching[0]
    if len(touching) == 1 and rank <= first.lora.rank:
        lora = _rescale(first.lora, scale)
        if first.layout == layout:
            return lora
        if len(layout.parts) == 1:
            return Lora(lora.a, first.layout.view(lora.b, layout.parts[0]).reshape(len(lora.b), layout.rows, -1), scale)

    loras, total = [update.lora for update in touching], max(rank, sum(update.lora.rank for update in touching))
    keeps_a = len(touching) == 1 and total == first.lora.rank
    rescaled = ["float32" for lora in loras if lora.scale != scale]
    a = first.lora.a if keeps_a else _zeros([lora.a for lora in loras], total, first.lora.a.shape[2])
    b, start = _zeros([lora.b for lora in loras], layout.rows, total, *rescaled), 0
    for update in touching:
        lora, columns = update.lora, slice(start, start + update.lora.rank)
        start = columns.stop
        if not keeps_a:
            a[:, columns] = _placeable(lora.a, a)
        layout.place(b[..., columns], update.layout, _placeable(lora.b, b))
        if lora.scale != scale:
            for part in set(layout.parts).intersection(update.layout.parts):
                arrays.as_torch(layout.view(b[..., columns], part)).mul_(lora.scale / scale)
    return Lora(arrays.as_torch(a) if rescaled else a, b, scale)


def _rescale(lora: Lora, scale: float) -> Lora:
    if lora.scale == scale:
        return lora
    wide = arrays.as_torch(arrays.cast(lora.b, dtypes.widest([arrays.dtype_of(lora.b), "float32"])))
    return Lora(arrays.as_torch(lora.a), wide * (lora.scale / scale), scale)


def _zeros(factors: Sequence[Array], rows: int, columns: int, *other_dtypes: str) -> Array:
    """In a dtype that holds them all. Copying into it casts, so that no wider copy of each is needed."""
    found, count = [arrays.dtype_of(factor) for factor in factors], max(map(len, factors))
    dtype, is_numpy = dtypes.widest([*found, *other_dtypes]), all(map(arrays.is_numpy, factors))
    like = factors[0] if is_numpy and {dtype} == set(found) and not other_dtypes else arrays.as_torch(factors[0])
    if len(factors) > 1 and all(map(arrays.has_experts_last, factors)):  # as PEFT packs B, and may want it again
        return arrays.new_like(like, (rows, columns, count), True, dtype).swapaxes(1, 2).swapaxes(0, 1)
    return arrays.new_like(like, (count, rows, columns), True, dtype)


def _placeable(factor: Array, target: Array) -> Array:
    """In the target's kind of array, and in its order in memory if the two differ."""
    if arrays.has_experts_last(factor) and not arrays.has_experts_last(target):
        factor = arrays.contiguous(factor)
    return factor if arrays.is_numpy(target) else arrays.as_torch(factor)
