"""What PEFT 0.22 does with each model type on which it has been run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PeftFacts:
    """What PEFT does on one model type.

    Attributes:
        default_targets: It adapts the queries and the values if `target_modules` is absent.
        linear_router: The router is a linear module, which `target_modules` can name.
    """

    default_targets: bool = False
    linear_router: bool = False


_WITH_DEFAULTS = ("llama", "mistral", "mixtral", "qwen2", "qwen3")
_QWEN3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_OTHERS = ("deepseek_v3", "glm4_moe", "gpt_oss", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe")

# By the config's model_type.
MODELS = {
    **dict.fromkeys((*_OTHERS, *_QWEN3_5), PeftFacts()),
    **dict.fromkeys(_WITH_DEFAULTS, PeftFacts(default_targets=True)),
    **dict.fromkeys(("gemma4", "llama4"), PeftFacts(default_targets=True, linear_router=True)),
    **dict.fromkeys(("gemma4_text", "llama4_text"), PeftFacts(linear_router=True)),
}
