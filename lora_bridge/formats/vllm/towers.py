"""LoRA on a vision tower and its connector, which vLLM applies only if it is started for that."""

from __future__ import annotations

from ...adapter import Adapter
from ...conversion.verdict import Problem
from ...models.mtp import MTP
from ...models.site import Site
from ...models.spec import ModelSpec
from .model_types import IGNORES_TOWER_QKV, SEEN_WITH_IMAGES, forward_pass, vllm_class
from .names import TOWER_QKV

TOWER_FLAG = "--enable-tower-connector-lora"


def tower_problem(spec: ModelSpec, site: Site) -> Problem | None:
    """Why a module of a tower cannot be exported. A class that adapts its tower may still skip some of its modules."""
    if not vllm_class(spec).tower:
        return "dropped", "it adapts the language model alone"
    if spec.family not in SEEN_WITH_IMAGES or forward_pass(spec) is None:
        return "dropped", f"that needs {TOWER_FLAG}, and it is not on record what that adapts in this tower"
    if site.kernel or site.is_embedding:
        return "refused", "in a tower it adapts only linear modules"
    if spec.family in IGNORES_TOWER_QKV and site.leaf == TOWER_QKV:
        return "dropped", "it loads the tensors, but this model class has no place for them"
    return None


def adapts_a_tower(adapter: Adapter) -> bool:
    """Whether it has a pair outside the language model."""
    return any(site.tower not in (None, MTP) for site in adapter.pieces)
