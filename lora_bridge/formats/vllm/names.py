"""vLLM's name table: the paths under which it finds an adapter's modules, and the names of base weights."""

from __future__ import annotations

from ...adapter import Piece
from ...models.names import EXPERTS, start_of_experts, with_expert
from ...models.site import EMBEDDINGS, Role, Site
from ...models.spec import ModelSpec
from ..peft.names import INNER, PREFIX
from .model_types import vllm_model

FUSED_EXPERTS_TARGET = EXPERTS
CLASSIFIER_HEADS = ("classifier", "score")
DELTA_NET_PAIR = ("in_proj_qkv", "in_proj_z")

_MULTIMODAL_PREFIXES = ("model.", "language_model.model.")
# The first of transformers' modules that it holds as one with this.
_FUSED_WITH = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "in_proj_z": "in_proj_qkv",
    "in_proj_a": "in_proj_b",
    "kv_a_proj_with_mqa": "q_a_proj",
}


def parent_of(piece: Piece) -> str:
    """The parent module that vLLM takes the piece's keys to name."""
    name = piece.name.removeprefix(PREFIX).replace(".attn.", ".self_attn.").removesuffix(INNER)
    return name if piece.form == "fused" else name.rpartition(".")[0]


def known_parents(spec: ModelSpec, site: Site) -> list[str]:
    """The names under which it finds the site's parent module. The first is transformers' own."""
    own = spec.names.name(site, site.leaf, legacy=True).rpartition(".")[0]
    if site.role is Role.HEAD:
        return [own]
    prefixes = (*vllm_model(spec).other_prefixes, *(_MULTIMODAL_PREFIXES if spec.multimodal else ()))
    path = f"{own}.".removeprefix(spec.prefixes.body)
    return [own, *((prefix + path).rstrip(".") for prefix in prefixes)]


def has_text_prefix(site: Site, parent: str) -> bool:
    """Whether a layer's module is named as in a text-only model."""
    return site.layer is not None and parent == _MULTIMODAL_PREFIXES[0] + site.path


def served_module(key: str) -> str:
    """A name that all the base weights, biases and scales of one of vLLM's modules share."""
    if start := start_of_experts(key):
        return f"{key[:start]}.{EXPERTS}"
    parent, _, leaf = key.rpartition(".")[0].rpartition(".")
    return f"{parent}.{_FUSED_WITH.get(leaf, leaf)}"


def served_weight_name(spec: ModelSpec, key: str, lora_enabled: bool) -> str:
    """What `load_weights` calls a base tensor: the checkpoint's spelling, within LoRA's wrapper where it needs that."""
    name, _, parameter = key.rpartition(".")
    if not (module := spec.names.parse(name)) or module.site.tower:
        return key
    if stored := next((own for own, rows in module.site.older_names.items() if rows == module.rows), None):
        name = with_expert(stored, module.expert)
    if lora_enabled and (
        module.site.experts or (vllm_model(spec).wraps_weights and module.site.role not in EMBEDDINGS)
    ):
        name += INNER
    return f"{name}.{parameter}"


def expert_weight_name(stacked_key: str, expert: int, leaf: str, parameter: str) -> str:
    """The checkpoint's name for a parameter of one projection of one expert, given that of the stacked weight."""
    parent = stacked_key.removesuffix(".weight").rpartition(".")[0]
    return with_expert(f"{parent}.{leaf}.{parameter}", expert)
