"""The model types that Megatron is known to build from the modules in `names.py`, with one row of facts for each."""

from dataclasses import dataclass

from ..architectures.spec import ModelSpec
from ..conversion.verdict import Support


@dataclass(frozen=True)
class MegatronModel:
    """What is particular to one model type.

    Attributes:
        may_be_hybrid: Bridge 0.8 builds it as a HybridModel, in which attention and the MLP each count as a layer.
            Nemotron-H is one too, but has a single block to a layer in transformers as well, so its numbers never
            differ.
        has_expert_bias: Its routers balance their experts by a bias.
        overlaps_shared_experts: Bridge builds it with the overlap of shared experts on.
        has_recipe: Bridge can build it from transformers' config. If not, its LoRA is judged in plain megatron-core.
        is_proved: A forward pass has shown how its modules hold an adapter.
    """

    may_be_hybrid: bool = False
    has_expert_bias: bool = False
    overlaps_shared_experts: bool = False
    has_recipe: bool = True
    is_proved: bool = True


MEGATRON_MODELS = {
    "deepseek_v3": MegatronModel(has_expert_bias=True, overlaps_shared_experts=True),
    "deepseek_v32": MegatronModel(has_expert_bias=True, has_recipe=False),
    "glm4_moe": MegatronModel(has_expert_bias=True, overlaps_shared_experts=True),
    "glm_moe_dsa": MegatronModel(may_be_hybrid=True, has_expert_bias=True, overlaps_shared_experts=True),
    "gpt_oss": MegatronModel(),
    "llama": MegatronModel(),
    "minimax_m2": MegatronModel(has_expert_bias=True),
    "mistral": MegatronModel(),
    "mixtral": MegatronModel(has_recipe=False),
    "nemotron_h": MegatronModel(has_expert_bias=True, overlaps_shared_experts=True),
    "olmoe": MegatronModel(),
    "qwen2": MegatronModel(),
    "qwen2_moe": MegatronModel(has_recipe=False),
    "qwen3": MegatronModel(),
    "qwen3_5": MegatronModel(may_be_hybrid=True),
    "qwen3_5_moe": MegatronModel(may_be_hybrid=True),
    "qwen3_5_moe_text": MegatronModel(may_be_hybrid=True),
    "qwen3_5_text": MegatronModel(may_be_hybrid=True),
    "qwen3_moe": MegatronModel(),
    "qwen3_next": MegatronModel(),
    "qwen3_vl": MegatronModel(),
    "qwen3_vl_moe": MegatronModel(),
}


def megatron_model(model_type: str) -> MegatronModel:
    """Its row. One that has none is unproved."""
    return MEGATRON_MODELS.get(model_type, MegatronModel(is_proved=False))


def megatron_support(model_type: str) -> Support:
    """Without a row, the names of its modules are not known."""
    return "proved" if megatron_model(model_type).is_proved else "refused"


def has_router_biases(spec: ModelSpec) -> bool:
    """Whether the model's routers balance their experts by a bias."""
    return megatron_model(spec.family).has_expert_bias and spec.experts > 0
