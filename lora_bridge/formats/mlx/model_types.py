"""The model types that mlx-lm has, and which of their modules it does not adapt."""

from __future__ import annotations

from ...common.spelling import option
from ...conversion.format import Support
from ...conversion.verdict import Problem
from ...errors import FindingKind, LoraBridgeError
from ...models.site import EMBEDDINGS, Role, Site
from ...models.spec import ModelSpec

# fmt: off
# It has given PEFT's logits on these.
PROVED = frozenset({
    "deepseek_v3", "gemma", "gemma2", "gemma3_text", "gemma4", "gemma4_text", "glm4_moe", "gpt_oss", "granite", "llama",
    "llama4", "mistral", "mixtral", "olmo2", "olmo3", "olmoe", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_5",
    "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe", "smollm3",
})
# Its models of these have modules of the names and shapes that we write, and it loads their weights unchanged.
UNPROVED = frozenset({
    "cohere", "cohere2", "ernie4_5", "gemma3", "glm", "glm4", "gptj", "helium", "internlm3", "iquestcoder", "jamba",
    "llava", "ministral3", "mistral3", "phi", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "seed_oss", "stablelm",
    "starcoder2",
})
# fmt: on
# It has no LoRA layer for the kind of module that holds these.
_NOT_LINEAR = {"deepseek_v3": {Role.ROUTER, Role.LATENT_KV_UP}, "glm4_moe": {Role.ROUTER}}


def support(model_type: str) -> Support:
    """How far the format goes on this type."""
    if model_type in PROVED:
        return "in part" if model_type in _NOT_LINEAR else "proved"
    return "unproved" if model_type in UNPROVED else "refused"


def require_known(spec: ModelSpec, way_out: str) -> None:
    """Raise for any other model. Names and shapes are not enough: it rescales Falcon-H1's weights as it loads them."""
    if support(spec.family) != "refused":
        return
    if (whole := spec.family.removesuffix("_text")) in PROVED:
        way_out = f"It has {whole}, the multimodal model that this is part of. Pass that as {option('model')}."
    problem = f"mlx-lm has no {spec.family} model, or how it holds that model's weights is not known"
    raise LoraBridgeError(problem, way_out, kind=FindingKind.UNSUPPORTED)


def caveats(spec: ModelSpec) -> list[str]:
    """The note for a type that it has not been run on."""
    note = f"mlx-lm's LoRA is unproved on {spec.family}: compare its output with PEFT's"
    return [] if spec.family in PROVED else [note]


def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
    """What mlx-lm does with an adapter of this module, unless it applies it."""
    if site.tower:
        return "refused", "it has only the language model"
    if site.role in EMBEDDINGS and spec.tied:
        return "misread", "it has one adapter for a tied embedding and head, and applies that to both"
    if site.role in _NOT_LINEAR.get(spec.family, ()):
        return "refused", "it has no LoRA layer for that module"
    return None
