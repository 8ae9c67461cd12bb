"""What SGLang 1.0.1's class for each model type does with LoRA.

`./dev servers` writes model_types.json from what SGLang's loader does. What its engine has shown is written here.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import msgspec

from ...architectures.site import DELTA_NET, Role
from ...architectures.spec import ModelSpec
from ...conversion.survey import Survey, row_of
from ...conversion.verdict import Support

RECORD = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class SglangModel:
    """One of SGLang's model classes.

    Attributes:
        takes_lora: SGLang's LoRA fits this class at all.
        missized: It cannot size the LoRA buffers of these modules, and raises an error.
        never_wrapped: The class hides these modules from the LoRA manager, even if `target_modules` names them.
        sizes_own_buffers: The class sizes LoRA buffers itself. It knows DeltaNet, and no separate attention gate.
        always_sparse: The class builds experts in every layer, whatever the config says.
    """

    takes_lora: bool = True
    missized: Collection[Role] = ()
    never_wrapped: Collection[Role] = ()
    sizes_own_buffers: bool = False
    always_sparse: bool = False


_PLAIN = SglangModel()
_QWEN_MOE = SglangModel(always_sparse=True)
_HYBRID_TEXT = SglangModel(missized={Role.QKV, *DELTA_NET})
_QWEN3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")

# By the config's model_type. A forward pass has proved each that takes LoRA.
MODELS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _PLAIN),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "mixtral", "olmoe"), _PLAIN),
    "gpt_oss": SglangModel(never_wrapped=[Role.ROUTER]),
    "qwen2_moe": _QWEN_MOE,
    "qwen3_moe": _QWEN_MOE,
    "qwen3_vl_moe": replace(_QWEN_MOE, never_wrapped=[Role.ROUTER]),
    "qwen3_next": replace(_HYBRID_TEXT, always_sparse=True),
    **dict.fromkeys(_QWEN3_5, _HYBRID_TEXT),
    **dict.fromkeys(("gemma4", "gemma4_text", "llama4", "llama4_text"), SglangModel(takes_lora=False)),
}
# Where a config with a `text_config` gets another class.
_MULTIMODAL_MODELS = dict.fromkeys(_QWEN3_5, SglangModel(sizes_own_buffers=True))


@cache
def table() -> dict[str, Survey]:
    """By model type, for those that `MODELS` lacks."""
    return msgspec.json.decode(RECORD.read_bytes(), type=dict[str, Survey])


def sglang_class(spec: ModelSpec) -> Survey:
    """The class that SGLang serves this model with. Its row is empty if none is on record."""
    return row_of(table(), spec) or Survey()


def sglang_model(spec: ModelSpec) -> SglangModel:
    """The row for this model. One that has none is written as a plain class would take it, and is unproved."""
    if spec.multimodal and spec.family in _MULTIMODAL_MODELS:
        return _MULTIMODAL_MODELS[spec.family]
    return MODELS.get(spec.family, _PLAIN)


def support_of(model_type: str) -> Support:
    """How far SGLang's LoRA goes on this type."""
    if model_type in MODELS:
        return "proved" if MODELS[model_type].takes_lora else "refused"
    return "unproved" if table().get(model_type, Survey()).takes_lora else "refused"
