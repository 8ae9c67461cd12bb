"""What SGLang 1.0.1's class for each model type does with LoRA."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...spec import ModelSpec, Role


@dataclass(frozen=True)
class SglangModel:
    """The facts about one of SGLang's model classes that its config does not tell."""

    proved: bool = True
    """A forward pass of this class, with our export, has given PEFT's log-probabilities."""

    takes_lora: bool = True
    """SGLang's LoRA fits this class at all."""

    missized: tuple[Role, ...] = ()
    """It cannot size the LoRA buffers of these modules, and raises an error."""

    never_wrapped: tuple[Role, ...] = ()
    """The class hides these modules from the LoRA manager, even if `target_modules` names them."""

    sizes_own_buffers: bool = False
    """The class sizes LoRA buffers itself: it knows DeltaNet, and no attention gate called `self_attn.gate_proj`."""

    always_sparse: bool = False
    """The class builds experts in every layer, whatever `mlp_only_layers` and `decoder_sparse_step` say."""


_PLAIN = SglangModel()
_QWEN_MOE = SglangModel(always_sparse=True)
_HYBRID_TEXT = SglangModel(missized=("qkv", "delta"))
_QWEN3_5_MULTIMODAL = SglangModel(sizes_own_buffers=True)
_NO_LORA = SglangModel(proved=False, takes_lora=False)
_UNKNOWN = SglangModel(proved=False)

_QWEN3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_MODELS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _PLAIN),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "mixtral", "olmoe"), _PLAIN),
    "gpt_oss": SglangModel(never_wrapped=("router",)),
    "qwen2_moe": _QWEN_MOE,
    "qwen3_moe": _QWEN_MOE,
    "qwen3_vl_moe": replace(_QWEN_MOE, never_wrapped=("router",)),
    "qwen3_next": replace(_HYBRID_TEXT, always_sparse=True),
    **dict.fromkeys(_QWEN3_5, _HYBRID_TEXT),
    **dict.fromkeys(("gemma4", "gemma4_text", "llama4", "llama4_text"), _NO_LORA),
}
# Where a config with a `text_config` gets another class.
_MULTIMODAL_MODELS = dict.fromkeys(_QWEN3_5, _QWEN3_5_MULTIMODAL)


def sglang_model(spec: ModelSpec) -> SglangModel:
    """The row for this model. A model type that has none is unproved."""
    if spec.multimodal and spec.family in _MULTIMODAL_MODELS:
        return _MULTIMODAL_MODELS[spec.family]
    return _MODELS.get(spec.family, _UNKNOWN)
