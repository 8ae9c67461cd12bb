"""When Bridge 0.5 loads a B for each grouped expert's gate and up, it swaps the middle quarters of its rows.

It does so in silence, and to its own checkpoints too. So for that release we swap them first.
"""

from __future__ import annotations

from dataclasses import replace

from ....adapter import Adapter, Piece
from ....algebra.lora import Lora
from ....common.arrays import Array
from ....common.lazy import torch
from ....models.site import Role, Site

DIFFERENCE = "0.5, which verl pins, loads the rows of the experts' gate and up in another order, with no error"
KEY = "expert_rows"
MARKER = {KEY: "for-0.5", "version": 2}  # a reader of version 1 would take the rows as they are


def touches(site: Site) -> bool:
    """Whether these are experts' gate and up. Experts with no gate are loaded right."""
    return site.role is Role.EXPERTS_IN and "gate" in site.outputs.parts


def as_loaded(b: torch.Tensor) -> torch.Tensor:
    """What that release makes of a stored B.

    >>> as_loaded(torch.arange(6).view(1, 6, 1)).flatten().tolist()
    [0, 1, 3, 4, 2, 5]
    """
    return b[:, _loading_order(b)]


def to_store(lora: Lora) -> Array:
    """The B that it loads as this one's."""
    return lora.b[:, _loading_order(lora.b).argsort()]


def restore(adapter: Adapter) -> Adapter:
    """A checkpoint that we wrote for that release, with its rows back in order."""
    if not adapter.stored.expert_rows_swapped:
        return adapter
    restored = {site: list(map(_restored, adapter.pieces[site])) for site in filter(touches, adapter.pieces)}
    return replace(adapter, pieces={**adapter.pieces, **restored})


def _restored(piece: Piece) -> Piece:
    def load(experts: range) -> Lora:
        lora = piece.load(experts)
        return replace(lora, b=as_loaded(lora.b))

    return replace(piece, read=load)


def _loading_order(b: torch.Tensor) -> torch.Tensor:
    gate, up = torch.arange(b.shape[1]).view(2, -1)
    half = (len(gate) + 1) // 2
    return torch.cat([gate[:half], up[:half], gate[half:], up[half:]])
