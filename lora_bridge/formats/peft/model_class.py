"""PEFT's keys are those of the transformers class that it wrapped. On any other class, it finds none of them."""

from __future__ import annotations

from dataclasses import replace

from ...adapter import Adapter
from ...adapter.edits import edits_of
from ...common.spelling import option
from ...conversion.options import ModelClass
from ...errors import LoraBridgeError
from ...models.names import Prefixes
from ...models.site import Role
from ...models.spec import ModelSpec
from .names import PREFIX, in_model


def wrapped_spec(adapter: Adapter, asked: ModelClass | None = None) -> ModelSpec:
    """The spec of the class that is asked for, or else that PEFT wrapped, or else that the model's config names."""
    specs = _specs_by_class(adapter)
    if asked and asked not in specs:
        problem = f"this {adapter.spec.family} model has no {asked} class with all the modules that the adapter changes"
        raise LoraBridgeError(problem, f"Give {option('model_class')} {' or '.join(specs)}.")
    if asked:
        return specs[asked]
    fitting = [spec for spec in specs.values() if adapter.format == "peft" and has_prefix_of(spec, adapter)]
    if fitting and (adapter.stored.saved_by_peft or fitting[0] is adapter.spec):
        return fitting[0]
    is_headless = adapter.config.get("task_type") == "FEATURE_EXTRACTION"
    return specs.get("headless", adapter.spec) if is_headless else adapter.spec


def _specs_by_class(adapter: Adapter) -> dict[ModelClass, ModelSpec]:
    """Those that have every module which the adapter changes, the config's own first."""
    spec = adapter.spec
    specs: dict[ModelClass, ModelSpec] = {"multimodal" if spec.multimodal else "text": spec}
    sites = [*adapter.pieces, *(edit.module.site for edit in edits_of(adapter) if edit.module)]
    if spec.multimodal and not any(site.tower for site in sites):
        specs["text"] = replace(spec, prefixes=Prefixes())
    if not any(site.role is Role.HEAD for site in adapter.pieces):
        specs["headless"] = replace(spec, prefixes=spec.prefixes.headless)
    return specs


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
    is_whole = spec.multimodal and spec.prefixes.body != Prefixes().body
    return "the multimodal class" if is_whole else "the causal language model's class"
