"""vLLM reorders the q and k rows of Llama 4's base weights for its rotary kernel, but not those of an adapter."""

from __future__ import annotations

from ..algebra.layout import Layout
from ..base.lazy import torch
from ..spec import ModelSpec, Site
from .serving.vllm_models import vllm_model


def is_reordered(spec: ModelSpec, site: Site, layout: Layout) -> bool:
    """Whether vLLM holds these rows in another order than transformers does."""
    return site.role == "qkv" and not {"q", "k"}.isdisjoint(layout.parts) and vllm_model(spec).reorders_rotary_rows


def halve_rotary_rows(spec: ModelSpec, b: torch.Tensor) -> torch.Tensor:
    """`E (head pair 2) r -> E (head 2 pair) r`"""
    return torch.unflatten(b, 1, (-1, _pairs_in_a_head(spec), 2)).transpose(2, 3).flatten(1, 3)


def pair_rotary_rows(spec: ModelSpec, b: torch.Tensor) -> torch.Tensor:
    """`E (head 2 pair) r -> E (head pair 2) r`"""
    return torch.unflatten(b, 1, (-1, 2, _pairs_in_a_head(spec))).transpose(2, 3).flatten(1, 3)


def _pairs_in_a_head(spec: ModelSpec) -> int:
    attention = next(site for site in spec.sites if site.role == "qkv")
    return attention.modules["q_proj"].rows // spec.heads // 2
