"""What vLLM 0.35's class for each model type does with an adapter, and with base weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ...common.spelling import operation
from ...errors import LoraBridgeError
from ...models.site import EMBEDDINGS, Role
from ...models.spec import ModelSpec


@dataclass(frozen=True)
class VllmModel:
    """One of vLLM's model classes.

    Attributes:
        fused_experts: It wants PEFT's fused experts, and not a pair for each expert.
        refuses: It raises an error on an adapter for these.
        ignores: It loads an adapter for these, but its forward pass does not use it.
        weights_expert_inputs: The router's score multiplies an expert's input. The experts' LoRA takes it to multiply
            the output, so gate and up miss the score, and down has it twice. The score differs from token to token,
            and so no file can make up for that.
        other_prefixes: What may stand before a layer's name in a key, besides transformers' own prefix.
        reorders_rotary_rows: It reorders the base rows of q and k within each head, but not those of an adapter.
        stacked_weights: `load_weights` takes the experts of a layer as one tensor.
        wraps_weights: With LoRA enabled, `load_weights` wants `.base_layer` in the name of every linear.
    """

    fused_experts: bool = False
    refuses: Collection[Role] = ()
    ignores: Collection[Role] = ()
    weights_expert_inputs: bool = False
    other_prefixes: tuple[str, ...] = ()
    reorders_rotary_rows: bool = False
    stacked_weights: bool = True
    wraps_weights: bool = False


_GEMMA4 = VllmModel(fused_experts=True, refuses=EMBEDDINGS, other_prefixes=("model.language_model.",))
_LLAMA = VllmModel(other_prefixes=("",))
_LLAMA4 = VllmModel(weights_expert_inputs=True, reorders_rotary_rows=True, wraps_weights=True)
_QWEN3_5 = VllmModel(ignores=[Role.ROUTER], other_prefixes=("model.language_model.",))

# By the config's model_type.
MODELS: Mapping[str, VllmModel] = {
    "deepseek_v3": VllmModel(refuses=EMBEDDINGS, ignores=[Role.ROUTER], stacked_weights=False, wraps_weights=True),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm4_moe": VllmModel(refuses=EMBEDDINGS),
    "gpt_oss": VllmModel(fused_experts=True, refuses=EMBEDDINGS, wraps_weights=True),
    "llama": _LLAMA,
    "llama4": _LLAMA4,
    "llama4_text": _LLAMA4,
    "mistral": VllmModel(refuses=EMBEDDINGS),
    "mixtral": VllmModel(stacked_weights=False),
    "olmoe": VllmModel(ignores=[Role.ROUTER], other_prefixes=("",)),
    "qwen2": _LLAMA,
    "qwen2_moe": VllmModel(refuses=[Role.SHARED_EXPERT_GATE], ignores=[Role.ROUTER], other_prefixes=("",)),
    "qwen3": VllmModel(),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, fused_experts=True),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": VllmModel(ignores=[Role.ROUTER]),
    "qwen3_next": VllmModel(refuses=EMBEDDINGS, ignores=[Role.ROUTER]),
    "qwen3_vl_moe": VllmModel(fused_experts=True, ignores=[Role.ROUTER]),
}


def vllm_model(spec: ModelSpec) -> VllmModel:
    """The class that vLLM serves this model with. Nothing is assumed of a model type that it has not been run on."""
    if spec.family not in MODELS:
        raise LoraBridgeError(
            f"what vLLM does with a {spec.family} model is not known", f"Serve merged weights ({operation('merge')})."
        )
    return MODELS[spec.family]
