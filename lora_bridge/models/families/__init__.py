"""A family is a pure function from a model's config to its ModelSpec. Each has a fixture from real PEFT."""

from collections.abc import Callable

from ..config import Config
from ..spec import ModelSpec
from . import deepseek, dense, gemma4, gpt_oss, llama4, mixtral, qwen_hybrid, qwen_moe

# By the config's model_type.
FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma4": gemma4.gemma4,
    "gemma4_text": gemma4.gemma4,
    "glm4_moe": deepseek.glm4_moe,
    "gpt_oss": gpt_oss.gpt_oss,
    "llama": dense.llama,
    "llama4": llama4.llama4,
    "llama4_text": llama4.llama4,
    "mistral": dense.llama,
    "mixtral": mixtral.mixtral,
    "olmoe": mixtral.olmoe,
    "qwen2": dense.llama,
    "qwen2_moe": qwen_moe.qwen2_moe,
    "qwen3": dense.qwen3,
    "qwen3_5": qwen_hybrid.qwen3_5,
    "qwen3_5_moe": qwen_hybrid.qwen3_5_moe,
    "qwen3_5_moe_text": qwen_hybrid.qwen3_5_moe,
    "qwen3_5_text": qwen_hybrid.qwen3_5,
    "qwen3_moe": qwen_moe.qwen3_moe,
    "qwen3_next": qwen_hybrid.qwen3_next,
    "qwen3_vl_moe": qwen_moe.qwen3_vl_moe,
}
