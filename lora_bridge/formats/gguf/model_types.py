"""What llama.cpp makes of each model type, and which modules it does not adapt."""

from __future__ import annotations

from dataclasses import dataclass

from ...common.spelling import operation
from ...conversion.format import Support
from ...conversion.verdict import Problem
from ...errors import FindingKind, LoraBridgeError
from ...models.site import EMBEDDINGS, Role, Site
from ...models.spec import ModelSpec

_LATENT = frozenset({Role.LATENT_Q, Role.LATENT_Q_DOWN, Role.LATENT_Q_UP, Role.LATENT_KV_DOWN})
_OUTPUTS = frozenset({Role.ATTENTION_OUT, Role.MLP_OUT, Role.SHARED_EXPERT_OUT})


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp's converter holds a base, and what its graph does with an adapter.

    Attributes:
        name: Its `general.architecture`.
        pairs_rotary_rows: In each head of q and k, the two rows that rotate together are adjacent.
        tiles_value_heads: DeltaNet's value heads take the key heads in turn, and are not grouped by them.
        fuses_experts: The experts' gate and up are one tensor.
        never_applied: The sites whose weights it multiplies without their adapters.
        aborts_on: The sites whose adapters make it fail an assertion.
        is_proved: It has given PEFT's log-probabilities with our export.
    """

    name: str
    pairs_rotary_rows: bool = False
    tiles_value_heads: bool = False
    fuses_experts: bool = False
    never_applied: frozenset[Role] = frozenset()
    aborts_on: frozenset[Role] = frozenset()
    is_proved: bool = True


# By the config's model_type.
ARCHITECTURES = {
    "deepseek_v3": Architecture("deepseek2", never_applied=_LATENT | {Role.HEAD}),
    "gemma": Architecture("gemma"),
    "gemma2": Architecture("gemma2"),
    "gemma3": Architecture("gemma3", is_proved=False),
    "gemma3_text": Architecture("gemma3"),
    "gemma4": Architecture("gemma4", fuses_experts=True),
    "gemma4_text": Architecture("gemma4", fuses_experts=True),
    "glm4_moe": Architecture("glm4moe", aborts_on=_OUTPUTS),
    "gpt_oss": Architecture("gpt-oss"),
    "granite": Architecture("granite", pairs_rotary_rows=True),
    "llama": Architecture("llama", pairs_rotary_rows=True),
    "llama4": Architecture("llama4"),
    "llama4_text": Architecture("llama4"),
    "mistral": Architecture("llama", pairs_rotary_rows=True),
    "mixtral": Architecture("llama", pairs_rotary_rows=True),
    "olmo2": Architecture("olmo2"),
    "olmo3": Architecture("olmo2"),
    "olmoe": Architecture("olmoe"),
    "phi3": Architecture("phi3"),
    "qwen2": Architecture("qwen2"),
    "qwen2_5_vl": Architecture("qwen2vl", is_proved=False),
    "qwen2_moe": Architecture("qwen2moe"),
    "qwen2_vl": Architecture("qwen2vl", is_proved=False),
    "qwen3": Architecture("qwen3"),
    "qwen3_5": Architecture("qwen35", tiles_value_heads=True),
    "qwen3_5_moe": Architecture("qwen35moe", tiles_value_heads=True),
    "qwen3_5_moe_text": Architecture("qwen35moe", tiles_value_heads=True),
    "qwen3_5_text": Architecture("qwen35", tiles_value_heads=True),
    "qwen3_moe": Architecture("qwen3moe"),
    "qwen3_next": Architecture("qwen3next"),
    "qwen3_vl": Architecture("qwen3vl", is_proved=False),
    "qwen3_vl_moe": Architecture("qwen3vlmoe"),
    "smollm3": Architecture("smollm3", pairs_rotary_rows=True),
}


def architecture_of(spec: ModelSpec) -> Architecture:
    """Raise for any other model: its converter may reorder rows, which no shape would show."""
    if spec.family not in ARCHITECTURES:
        raise LoraBridgeError(
            f"llama.cpp has no {spec.family} model, or the order in which it holds that model's rows is not known",
            f"If it has one, merge the adapter ({operation('merge')}), and give the result to convert_hf_to_gguf.py.",
            kind=FindingKind.UNSUPPORTED,
        )
    return ARCHITECTURES[spec.family]


def support(model_type: str) -> Support:
    """How far the format goes on this type."""
    if model_type not in ARCHITECTURES:
        return "refused"
    architecture = ARCHITECTURES[model_type]
    if not architecture.is_proved:
        return "unproved"
    return "in part" if architecture.never_applied or architecture.aborts_on else "proved"


def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
    """What llama.cpp does with an adapter of this module, unless it applies it."""
    if site.tower:
        return "refused", "it adapts only the language model"
    if site.role in EMBEDDINGS and spec.tied:
        return "refused", "it holds a tied embedding and head as one tensor"
    if site.role is Role.LATENT_KV_UP:
        return "refused", "it holds that matrix in two parts, and adapts neither"
    architecture = architecture_of(spec)
    if site.role in architecture.aborts_on:
        return "refused", "it aborts as it starts with that adapter"
    if site.role in architecture.never_applied or (site.layer is None and site.role not in EMBEDDINGS):
        return "dropped", "it would load that adapter, and never use it"
    return None
