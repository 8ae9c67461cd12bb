"""vLLM reorders the q and k rows of Llama 4's base weights for its rotary kernel, but not those of an adapter."""

from __future__ import annotations

from dataclasses import replace

from einops import rearrange

from ...adapter import Adapter, Piece
from ...algebra.layout import Layout
from ...algebra.lora import Lora
from ...common.arrays import Array
from ...models.site import Role, Site
from ...models.spec import ModelSpec
from .model_types import forward_pass

_IN_TRANSFORMERS, _IN_VLLM = "expert (head pair two) rank", "expert (head two pair) rank"


def vllm_reorders(spec: ModelSpec, site: Site, rows: Layout) -> bool:
    """Whether vLLM holds these rows in another order than transformers does."""
    if site.role is not Role.QKV or {"q", "k"}.isdisjoint(rows.parts):
        return False
    return (shown := forward_pass(spec)) is not None and shown.reorders_rotary_rows


def to_vllm_order(spec: ModelSpec, site: Site, lora: Lora) -> Array:
    """B, with the first row of each pair in the first half of its head."""
    return rearrange(lora.b, f"{_IN_TRANSFORMERS} -> {_IN_VLLM}", pair=_pairs_in_a_head(spec, site), two=2)


def restore(adapter: Adapter) -> Adapter:
    """An export of ours, with its rows back in transformers' order."""
    pieces = {
        site: [_restored(adapter.spec, site, p) if vllm_reorders(adapter.spec, site, p.layout) else p for p in pieces]
        for site, pieces in adapter.pieces.items()
    }
    return replace(adapter, pieces=pieces)


def _restored(spec: ModelSpec, site: Site, piece: Piece) -> Piece:
    def load(experts: range) -> Lora:
        lora = piece.load(experts)
        b = rearrange(lora.b, f"{_IN_VLLM} -> {_IN_TRANSFORMERS}", pair=_pairs_in_a_head(spec, site), two=2)
        return replace(lora, b=b)

    return replace(piece, read=load, rotary_reordered=True)


def _pairs_in_a_head(spec: ModelSpec, site: Site) -> int:
    return site.outputs.only(["q"]).rows // spec.heads // 2
