"""vLLM reorders the q and k rows of Llama 4's base weights for its rotary kernel, but not those of an adapter."""

from __future__ import annotations

from ..algebra.layout import Layout
from ..base.lazy import torch
from ..spec import ModelSpec, Site


def is_reordered(spec: ModelSpec, site: Site, layout: Layout) -> bool:
    return bool(spec.consumers.vllm.rotary_head) and site.role == "qkv" and not {"q", "k"}.isdisjoint(layout.parts)


def halve_rotary_rows(spec: ModelSpec, b: torch.Tensor) -> torch.Tensor:
    """`E (head pair 2) r -> E (head 2 pair) r`"""
    return torch.unflatten(b, 1, (-1, spec.consumers.vllm.rotary_head // 2, 2)).transpose(2, 3).flatten(1, 3)


def pair_rotary_rows(spec: ModelSpec, b: torch.Tensor) -> torch.Tensor:
    """`E (head 2 pair) r -> E (head pair 2) r`"""
    return torch.unflatten(b, 1, (-1, 2, spec.consumers.vllm.rotary_head // 2)).transpose(2, 3).flatten(1, 3)
