"""How much of an update each rank would keep."""

from __future__ import annotations

from collections.abc import Sequence

from ..common.lazy import torch
from .layout import Layout
from .lora import EXPERTS_AT_ONCE, Lora


def squares_by_rank(lora: Lora, layout: Layout, modules: Sequence[Layout]) -> torch.Tensor:
    """`[module, expert, rank]`: the squared norm that each singular direction has in each module's rows, largest first.

    The directions are orthogonal, so what `truncate` loses of a module is the sum of those that it drops.

    >>> rows, lora = Layout.of(out=2), Lora(torch.eye(2)[None], torch.tensor([[[1.0, 0], [0, 3]]]), 1.0)
    >>> squares_by_rank(lora, rows, [rows]).tolist()
    [[[9.0, 1.0]]]
    """
    found = []
    for start in range(0, lora.experts, EXPERTS_AT_ONCE):
        some = lora.of(range(start, start + EXPERTS_AT_ONCE)).to(torch.float64)
        scaled = (
            some.b @ torch.linalg.qr(some.a.mT).R.mT * some.scale
        )  # the update, in an orthonormal basis of A's rows
        rows = (scaled @ torch.linalg.eigh(scaled.mT @ scaled).eigenvectors.flip(-1)).square()
        by_module = [
            sum(layout.view(rows, part).sum((1, 2)) for part in own.only(layout.parts).parts) for own in modules
        ]
        found.append(torch.stack(list(map(torch.as_tensor, by_module))).cpu())
    return torch.cat(found, 1)


def lost_at_each_rank(squares: torch.Tensor) -> torch.Tensor:
    """From such squares to the relative errors at ranks 1, 2 and so on."""
    dropped = torch.nn.functional.pad(squares.flip(-1).cumsum(-1).flip(-1), (0, 1))
    return (dropped[..., 1:] / dropped[..., :1]).nan_to_num(0).sqrt()
