"""PiSSA and OLoRA take their first factors out of the base. With the base at hand, each is a plain LoRA of rank 2r."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ..adapter import Adapter, ExtraKind, Piece
from ..algebra.lora import Lora
from ..common import dtypes
from ..common.lazy import torch
from ..errors import LoraBridgeError
from ..models.site import Site
from .base import BaseWeights

# From a weight, a rank and a scale to the first A and B.
_Decomposition = Callable[["torch.Tensor", int, float], tuple["torch.Tensor", "torch.Tensor"]]


def without_start(adapter: Adapter, base: BaseWeights) -> Adapter:
    """The same trained model, as an update of the base as it was published. No value is read yet."""
    init = next((extra for extra in adapter.extras if extra.kind is ExtraKind.DECOMPOSING_INIT), None)
    if init is None:
        return adapter
    decompose = _qr if init.settings["init_lora_weights"].lower() == "olora" else _svd
    pieces = dict(adapter.pieces)
    # PEFT initialises embeddings and convolutions as usual.
    for site in (site for site in adapter.pieces if not (site.is_embedding or site.kernel)):
        if site.shares_weights or any(piece.form == "fused" or piece.absent_experts for piece in pieces[site]):
            problem = f"{init.name} cannot be undone for {site.name(site.leaf)}, whose weight is shared or stacked"
            raise LoraBridgeError(problem, init.way_out)
        pieces[site] = [_plain(site, piece, base, decompose) for piece in pieces[site]]
    return replace(
        adapter,
        pieces=pieces,
        extras=[extra for extra in adapter.extras if extra is not init],
        config={**adapter.config, "init_lora_weights": True},
        changes=adapter.changes | {"start subtracted"},
    )


def _plain(site: Site, piece: Piece, base: BaseWeights, decompose: _Decomposition) -> Piece:
    dtype = dtypes.widest([piece.dtype, "float32"])

    @cache
    def start(expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        return decompose(base.module(site, piece.layout, expert).double(), piece.rank, piece.scale)

    def load(experts: range) -> Lora:
        trained = piece.load(experts).expand(len(experts)).to(torch.float64)
        a, b = (torch.stack(factors).to(trained.a.device) for factors in zip(*map(start, experts), strict=True))
        signs = torch.where((a * trained.a).sum(2, keepdim=True) < 0, -1, 1)  # a decomposition leaves these open
        a, b = a * signs, b * signs.mT
        # B·A - B₀·A₀ = B·(A - A₀) + (B - B₀)·A₀, in which no two large terms cancel when a server rounds them.
        plain = Lora(torch.cat([trained.a - a, a], 1), torch.cat([trained.b, trained.b - b], 2), trained.scale)
        return plain.to(dtypes.to_torch(dtype))

    return replace(piece, rank=2 * piece.rank, dtype=dtype, read=load)


def _svd(weight: torch.Tensor, rank: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The largest singular vectors, from the smaller Gram matrix, which is much quicker than a whole SVD."""
    if len(weight) > weight.shape[1]:
        b, a = _svd(weight.T, rank, scale)
        return a.T, b.T
    squares, vectors = torch.linalg.eigh(weight @ weight.T)
    left, values = vectors.flip(1)[:, :rank], squares.flip(0)[:rank].clamp_min(1e-200).sqrt()
    root = (values / abs(scale)).sqrt()
    return _padded(left.T @ weight / (scale * root[:, None]), left * root, rank)


def _qr(weight: torch.Tensor, rank: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The first columns of Q depend only on the first of the weight."""
    left = torch.linalg.qr(weight[:, :rank]).Q
    return _padded(left.T @ weight, left, rank)


def _padded(a: torch.Tensor, b: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    missing = rank - len(a)
    return torch.nn.functional.pad(a, (0, 0, 0, missing)), torch.nn.functional.pad(b, (0, missing))
