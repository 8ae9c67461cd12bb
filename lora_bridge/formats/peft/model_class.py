"""PEFT's keys are those of the class that it wrapped, and on any other class it skips them."""

from __future__ import annotations

from dataclasses import replace

from ...adapter import Adapter
from ...spec import ModelSpec
from .keys import PREFIX, in_model


def wrapped_spec(adapter: Adapter) -> ModelSpec:
    """The spec with that class's prefix: the config's own class, or AutoModel for feature extraction."""
    spec = adapter.spec
    headless = adapter.config.get("task_type") == "FEATURE_EXTRACTION" and all(
        site.role != "head" for site in adapter.blocks
    )
    if headless and not (adapter.format == "peft" and has_prefix_of(spec, adapter)):
        return replace(spec, body_prefix=spec.body_prefix.removeprefix("model."))
    return spec


def has_prefix_of(spec: ModelSpec, adapter: Adapter) -> bool:
    """Whether the source's keys are that class's. Those without PEFT's own prefix say nothing against it."""
    return all(
        in_model(piece.name).startswith(spec.body_prefix + "layers.")
        for site, pieces in adapter.blocks.items()
        for piece in pieces
        if site.layer is not None and PREFIX in piece.name
    )


def class_name(spec: ModelSpec) -> str:
    if not spec.body_prefix.startswith(("model.", "language_model.model.")):
        return "AutoModel"
    return "the multimodal class" if spec.multimodal else "the causal language model's class"
