"""A batch of low-rank updates, and what can be computed from its factors alone."""

from __future__ import annotations

from dataclasses import dataclass

from ..common import arrays, dtypes
from ..common.arrays import Array
from ..common.lazy import torch

EXPERTS_AT_ONCE = 16  # bounds the float64 copies


@dataclass(frozen=True)
class Lora:
    """`scale · b @ a`, with `a[E|1, r, in]` and `b[E|1, out, r]`. A leading 1 is shared by all experts."""

    a: Array
    b: Array
    scale: float

    @property
    def rank(self) -> int:
        """The inner size of the product."""
        return int(self.a.shape[1])

    @property
    def experts(self) -> int:
        """How many updates there are."""
        return max(len(self.a), len(self.b))

    def expand(self, experts: int) -> Lora:
        """The same update, with an entry of both factors for every expert, as views."""
        return Lora(arrays.repeated(self.a, experts), arrays.repeated(self.b, experts), self.scale)

    def of(self, experts: range) -> Lora:
        """The updates of a run of experts."""
        a, b = (factor if len(factor) == 1 else factor[experts.start : experts.stop] for factor in (self.a, self.b))
        return Lora(a, b, self.scale)

    def cast(self, dtype: str) -> Lora:
        """The same factors in the dtype of this name. Only a change of dtype makes them torch's."""
        return Lora(arrays.cast(self.a, dtype), arrays.cast(self.b, dtype), self.scale)

    def in_torch(self) -> Lora:
        """The same factors, for arithmetic."""
        return Lora(arrays.as_torch(self.a), arrays.as_torch(self.b), self.scale)

    def to(self, kind: torch.dtype | torch.device) -> Lora:
        """The same factors in torch: in another dtype, or on another device."""
        return Lora(arrays.as_torch(self.a).to(kind), arrays.as_torch(self.b).to(kind), self.scale)

    def norms(self) -> torch.Tensor:
        """Each expert's Frobenius norm, from two r × r products in place of the full matrix."""
        squares = []
        for start in range(0, self.experts, EXPERTS_AT_ONCE):
            some = self.of(range(start, start + EXPERTS_AT_ONCE)).to(torch.float64)
            squares.append(((some.b.mT @ some.b) * (some.a @ some.a.mT)).sum((1, 2)))
        return torch.cat(squares).clamp_min(0).sqrt() * abs(self.scale)


def truncate(lora: Lora, rank: int) -> Lora:
    """The nearest update of a lower rank: the SVD of a small core between the factors' orthonormal bases."""
    wide = lora.in_torch().cast(dtypes.widest([arrays.dtype_of(lora.b), "float32"]))
    left, left_core = torch.linalg.qr(wide.b)
    right, right_core = torch.linalg.qr(wide.a.mT)
    u, values, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
    # B takes the singular values. A stays orthonormal, so an untrained adapter can still be trained.
    a, b = vh[:, :rank] @ right.mT, left @ (u[..., :rank] * values[:, None, :rank])
    missing = rank - a.shape[1]  # a thin matrix has fewer singular values than that
    return Lora(torch.nn.functional.pad(a, (0, 0, 0, missing)), torch.nn.functional.pad(b, (0, missing)), lora.scale)
