"""PEFT's keys are those of the transformers class that it wrapped. On any other class, it finds none of them."""

from __future__ import annotations

from dataclasses import replace

from ...adapter import Adapter
from ...models.site import Role
from ...models.spec import ModelSpec
from .names import PREFIX, in_model


def wrapped_spec(adapter: Adapter) -> ModelSpec:
    """The spec with that class's prefix: the config's own class, or AutoModel for feature extraction."""
    spec, adapts_head = adapter.spec, any(site.role is Role.HEAD for site in adapter.pieces)
    if adapter.config.get("task_type") != "FEATURE_EXTRACTION" or adapts_head:
        return spec
    if adapter.format == "peft" and has_prefix_of(spec, adapter):
        return spec
    return replace(spec, prefixes=spec.prefixes.headless)


def has_prefix_of(spec: ModelSpec, adapter: Adapter) -> bool:
    """Whether the source's keys are that class's. Those without PEFT's own prefix say nothing against it."""
    return all(
        in_model(piece.name).startswith(f"{spec.prefixes.body}{site.path.partition('.')[0]}.")
        for site, piece in adapter.each_piece()
        if site.layer is not None and PREFIX in piece.name
    )


def class_name(spec: ModelSpec) -> str:
    """What messages call the model's class."""
    if spec.prefixes.is_headless:
        return "AutoModel"
    return "the multimodal class" if spec.multimodal else "the causal language model's class"
