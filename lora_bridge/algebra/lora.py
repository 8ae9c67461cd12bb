"""A batch of low-rank updates, and what can be computed from its factors alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..common.lazy import torch

EXPERTS_AT_ONCE = 16  # bounds the float64 copies


@dataclass(frozen=True)
class Lora:
    """`scale · b @ a`, with `a[E|1, r, in]` and `b[E|1, out, r]`. A leading 1 is shared by all experts."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float

    @property
    def rank(self) -> int:
        """The inner size of the product."""
        return self.a.shape[1]

    @property
    def experts(self) -> int:
        """How many updates there are."""
        return max(len(self.a), len(self.b))

    def expand(self, experts: int) -> Lora:
        """The same update, with an entry of both factors for every expert, as views."""
        return Lora(self.a.expand(experts, -1, -1), self.b.expand(experts, -1, -1), self.scale)

    def of(self, experts: range) -> Lora:
        """The updates of a run of experts."""
        a, b = (factor if len(factor) == 1 else factor[experts.start : experts.stop] for factor in (self.a, self.b))
        return Lora(a, b, self.scale)

    def to(self, kind: torch.dtype | torch.device) -> Lora:
        """The same factors in another dtype, or on another device."""
        return Lora(self.a.to(kind), self.b.to(kind), self.scale)

    def norms(self) -> torch.Tensor:
        """Each expert's Frobenius norm, from two r × r products in place of the full matrix."""
        squares = []
        for start in range(0, self.experts, EXPERTS_AT_ONCE):
            some = self.of(range(start, start + EXPERTS_AT_ONCE)).to(torch.float64)
            squares.append(((some.b.mT @ some.b) * (some.a @ some.a.mT)).sum((1, 2)))
        return torch.cat(squares).clamp_min(0).sqrt() * abs(self.scale)


def truncate(lora: Lora, rank: int) -> Lora:
    """The nearest update of a lower rank: the SVD of a small core between the factors' orthonormal bases."""
    wide = lora.to(torch.promote_types(lora.b.dtype, torch.float32))
    left, left_core = torch.linalg.qr(wide.b)
    right, right_core = torch.linalg.qr(wide.a.mT)
    u, values, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
    # B takes the singular values. A stays orthonormal, so an untrained adapter can still be trained.
    a, b = vh[:, :rank] @ right.mT, left @ (u[..., :rank] * values[:, None, :rank])
    missing = rank - a.shape[1]  # a thin matrix has fewer singular values than that
    return Lora(torch.nn.functional.pad(a, (0, 0, 0, missing)), torch.nn.functional.pad(b, (0, missing)), lora.scale)


def all_finite(tensor: torch.Tensor) -> bool:
    """Whether it has neither NaN nor infinity."""
    # A sum is one fast pass, and is finite unless an element isn't or it overflows.
    return math.isfinite(tensor.sum()) or bool(tensor.isfinite().all())
