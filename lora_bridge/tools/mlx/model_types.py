"""The model types that mlx-lm has, its names for their modules, and which of those it does not adapt."""

from __future__ import annotations

from dataclasses import dataclass

from ...architectures.names import ParsedName, Prefixes
from ...architectures.site import EMBEDDINGS, Role, Site
from ...architectures.spec import ModelSpec
from ...common.errors import FindingKind, LoraBridgeError
from ...common.messages import option
from ...conversion.verdict import Problem, Support


@dataclass(frozen=True)
class MlxModel:
    """A model of mlx-lm's that has modules of the names and shapes that we write, and loads their weights unchanged.

    Attributes:
        is_proved: It has given PEFT's logits.
        not_linear: It has no LoRA layer for the kind of module that holds these.
    """

    is_proved: bool = False
    not_linear: tuple[Role, ...] = ()


# By the config's model_type.
MLX_MODELS = {
    "cohere": MlxModel(),
    "cohere2": MlxModel(),
    "deepseek_v3": MlxModel(is_proved=True, not_linear=(Role.ROUTER, Role.LATENT_KV_UP)),
    "ernie4_5": MlxModel(),
    "gemma": MlxModel(is_proved=True),
    "gemma2": MlxModel(is_proved=True),
    "gemma3": MlxModel(),
    "gemma3_text": MlxModel(is_proved=True),
    "gemma4": MlxModel(is_proved=True),
    "gemma4_text": MlxModel(is_proved=True),
    "glm": MlxModel(),
    "glm4": MlxModel(),
    "glm4_moe": MlxModel(is_proved=True, not_linear=(Role.ROUTER,)),
    "gpt_oss": MlxModel(is_proved=True),
    "gptj": MlxModel(),
    "granite": MlxModel(is_proved=True),
    "helium": MlxModel(),
    "internlm3": MlxModel(),
    "iquestcoder": MlxModel(),
    "jamba": MlxModel(),
    "llama": MlxModel(is_proved=True),
    "llama4": MlxModel(is_proved=True),
    "llava": MlxModel(),
    "ministral3": MlxModel(),
    "mistral": MlxModel(is_proved=True),
    "mistral3": MlxModel(),
    "mixtral": MlxModel(is_proved=True),
    "olmo2": MlxModel(is_proved=True),
    "olmo3": MlxModel(is_proved=True),
    "olmoe": MlxModel(is_proved=True),
    "phi": MlxModel(),
    "phi3": MlxModel(is_proved=True),
    "qwen2": MlxModel(is_proved=True),
    "qwen2_5_vl": MlxModel(),
    "qwen2_moe": MlxModel(is_proved=True),
    "qwen2_vl": MlxModel(),
    "qwen3": MlxModel(is_proved=True),
    "qwen3_5": MlxModel(is_proved=True),
    "qwen3_5_moe": MlxModel(is_proved=True),
    "qwen3_moe": MlxModel(is_proved=True),
    "qwen3_next": MlxModel(is_proved=True),
    "qwen3_vl": MlxModel(),
    "qwen3_vl_moe": MlxModel(is_proved=True),
    "seed_oss": MlxModel(),
    "smollm3": MlxModel(is_proved=True),
    "stablelm": MlxModel(),
    "starcoder2": MlxModel(),
}


def support(model_type: str) -> Support:
    """How far the format goes on this type."""
    model = MLX_MODELS.get(model_type)
    if model is None:
        return "refused"
    if not model.is_proved:
        return "unproved"
    return "in part" if model.not_linear else "proved"


def require_known(spec: ModelSpec, way_out: str) -> None:
    """Raise for any other model. Names and shapes are not enough: it rescales Falcon-H1's weights as it loads them."""
    if support(spec.family) != "refused":
        return
    if (whole := spec.family.removesuffix("_text")) in MLX_MODELS:
        way_out = f"It has {whole}, the multimodal model that this is part of. Pass that as {option('model')}."
    problem = f"mlx-lm has no {spec.family} model, or how it holds that model's weights is not known"
    raise LoraBridgeError(problem, way_out, kind=FindingKind.UNSUPPORTED)


def caveats(spec: ModelSpec) -> list[str]:
    """The note for a type that it has not been run on."""
    note = f"mlx-lm's LoRA is unproved on {spec.family}: compare its output with PEFT's"
    return [] if MLX_MODELS[spec.family].is_proved else [note]


def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
    """What mlx-lm does with an adapter of this module, unless it applies it."""
    if site.tower:
        return "refused", "it has only the language model"
    if site.role in EMBEDDINGS and spec.tied:
        return "misread", "it has one adapter for a tied embedding and head, and applies that to both"
    if site.role in MLX_MODELS[spec.family].not_linear:
        return "refused", "it has no LoRA layer for that module"
    return None


MLX_WEIGHTS = "adapters.safetensors"
A, B, MAGNITUDE = "lora_a", "lora_b", "m"  # the last segment of a key

_MULTIMODAL = Prefixes("language_model.model.", "language_model.")
# By model type: how the path of a layer's router and experts differs from transformers'.
_SWITCH_MLP = {".experts": ".switch_mlp"}
_RENAMED: dict[str, dict[str, str]] = {
    "gemma4": {".experts": ".experts.switch_glu"},
    "gemma4_text": {".experts": ".experts.switch_glu"},
    "gpt_oss": {},
    "llama4": {},
    "mixtral": {".mlp": ".block_sparse_moe", **_SWITCH_MLP},
}


def mlx_name(spec: ModelSpec, site: Site, leaf: str) -> str:
    """The full name of one of `site.separate`."""
    name = site.name(leaf)
    if site.experts or site.role is Role.ROUTER:
        for old, new in _RENAMED.get(spec.family, _SWITCH_MLP).items():
            name = name.replace(f"{old}.", f"{new}.")
    return (_MULTIMODAL if spec.multimodal else Prefixes()).of(site, name)


class MlxNames:
    """The inverse of `module_name`, for one model."""

    def __init__(self, spec: ModelSpec) -> None:
        self._canonical = spec.names.canonical
        self._modules = {
            self._canonical(mlx_name(spec, site, leaf)): ParsedName(site, rows)
            for site in spec.sites
            if not site.tower
            for leaf, rows in site.separate.items()
        }

    def parse(self, name: str) -> ParsedName | None:
        """The module that a name means, with any prefix."""
        return self._modules.get(self._canonical(name))


def factor_shapes(site: Site, rows: int, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of A and B. They are the transposes of PEFT's, except in experts."""
    if site.experts:
        return (site.experts, rank, site.inputs), (site.experts, rows, rank)
    return (site.inputs, rank), (rank, rows)
