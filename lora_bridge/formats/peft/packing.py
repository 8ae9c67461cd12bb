"""How PEFT packs the factors of fused experts into two matrices, and which way round each release holds them.

Stored A is `[(E r), ·]`, expert slowest. Stored B is `[·, (r E)]`, expert fastest; Unsloth wrote `[·, (E r)]`.
Standard: stored A spans the input. Transposed: it spans the output, so each expert's A is Bᵀ and its B is Aᵀ.
"""

from __future__ import annotations

from ...base.lazy import torch
from ...spec import ExpertStorage
from ..options import Orientation


def unpack_a(stored: torch.Tensor, rank: int) -> torch.Tensor:
    """`(E r) n -> E r n`"""
    return torch.unflatten(stored, 0, (-1, rank))


def unpack_b(stored: torch.Tensor, rank: int, by_expert: bool) -> torch.Tensor:
    """`n (r E) -> E n r`, or `n (E r) -> E n r`"""
    if by_expert:
        return torch.unflatten(stored, 1, (-1, rank)).permute(1, 0, 2)
    return torch.unflatten(stored, 1, (rank, -1)).permute(2, 0, 1)


def pack_b(b: torch.Tensor) -> torch.Tensor:
    """`E n r -> n r E`"""
    return b.permute(1, 2, 0)


def orient(a: torch.Tensor, b: torch.Tensor, orientation: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Between unpacked stored factors and true ones, in either direction."""
    return (a, b) if orientation == "standard" else (b.mT, a.mT)


def orientation_of(peft: tuple[int, int, int], storage: ExpertStorage, transformers: int = 5) -> Orientation:
    """What this PEFT reads and writes. It is standard where PEFT assumes the axes that the model really has."""
    flagged = storage.flagged and transformers == 5
    # 0.19.0 read the flag the wrong way round.
    assumes_in_out = peft < (0, 19, 0) or flagged != (peft == (0, 19, 0))
    holds_in_out = storage.transposed if transformers == 5 else storage.hub_transposed
    return "standard" if assumes_in_out == holds_in_out else "transposed"
