"""SGLang's names for a model's modules, and which of them it can adapt. The export and the verdict share this."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ...adapter import Adapter
from ...base.errors import LoraBridgeError
from ...spec import ModelSpec, Role, Site
from ..verdict import Outcome
from .sglang_models import sglang_model

# What SGLang does, and why.
Problem = tuple[Outcome, str]

DELTA_NET_PARTS = ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z")
LATENT_PAIR = ("q_a_proj", "kv_a_proj_with_mqa")
MLP_TARGETS = frozenset({"gate_up_proj", "down_proj"})
EMBEDDING_TARGETS = frozenset({"embed_tokens", "lm_head"})
NO_FUSION_FLAG = "--disable-shared-experts-fusion"

# Its one target in which the parent counts: an attention gate, which none of our families has.
_ATTENTION_GATE = "self_attn.gate_proj"
_TARGET_OF_NAME = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(LATENT_PAIR, "fused_qkv_a_proj_with_mqa"),
    **dict.fromkeys(("vocab_emb", "embeddings", "word_embeddings"), "embed_tokens"),
    **dict.fromkeys(("output", "unembed_tokens"), "lm_head"),
}
# Tensors may go by these names, but target_modules may not.
_TARGET_OF_TENSOR = {
    **_TARGET_OF_NAME,
    **dict.fromkeys(DELTA_NET_PARTS, "in_proj_qkvz"),
    **dict.fromkeys(("w1", "w3"), "gate_up_proj"),
    "w2": "down_proj",
}


def targets_named(names: Iterable[str]) -> set[str]:
    """The modules that these entries of `target_modules` enable."""
    return {
        _ATTENTION_GATE if f".{name}".endswith(f".{_ATTENTION_GATE}") else _TARGET_OF_NAME.get(leaf, leaf)
        for name in names
        for leaf in [name.rpartition(".")[2]]
    }


def target_of(leaf: str) -> str:
    """The module into which SGLang packs a tensor of this name."""
    return _TARGET_OF_TENSOR.get(leaf, leaf)


def has_role(spec: ModelSpec, role: Role) -> bool:
    """Whether any layer of the model has such a module."""
    return any(site.role == role for site in spec.sites)


def has_alternating_rows(site: Site) -> bool:
    """Whether these are experts whose gate and up rows alternate, as gpt-oss's do."""
    return bool(site.experts) and next(iter(site.modules.values())).repeats > 1


def sized_targets(spec: ModelSpec) -> set[str]:
    """The targets for which SGLang can make LoRA buffers on this model."""
    targets = {"qkv_proj", "o_proj", *MLP_TARGETS, *EMBEDDING_TARGETS}
    if has_role(spec, "latent"):
        targets |= {"fused_qkv_a_proj_with_mqa", "q_b_proj", "kv_b_proj"}
    return targets | ({"in_proj_qkvz", "out_proj"} if sglang_model(spec).sizes_own_buffers else {_ATTENTION_GATE})


def all_linear_targets(spec: ModelSpec) -> set[str]:
    """The targets that SGLang finds in the model for `all-linear`."""
    targets = sized_targets(spec) - {_ATTENTION_GATE}
    if has_role(spec, "delta"):
        return targets | {"in_proj_qkvz", "out_proj"}
    return targets - {"lm_head"} if spec.tied else targets  # a tied head is no module of its own


def wraps_a_layer(spec: ModelSpec, targets: Collection[str]) -> bool:
    """Whether any of these targets names a module within a layer. Only then does SGLang size buffers for them."""
    names = set[str]()
    for site in spec.sites:
        if site.layer is not None and site.role not in sglang_model(spec).never_wrapped:
            names.update(site.path.split(".")[2:])
            if not site.experts:
                names.update(map(target_of, (*site.modules, *site.aliases)))
    return wraps_experts(spec, targets) or not names.isdisjoint(targets)


def wraps_experts(spec: ModelSpec, targets: Collection[str]) -> bool:
    """Whether the routed experts run on SGLang's LoRA path, as they do even if the adapter has nothing for them."""
    return bool(spec.experts) and MLP_TARGETS.issubset(targets)


def needs_unfused_shared_expert(spec: ModelSpec, targets: Collection[str]) -> bool:
    """Fused, it is one more routed expert: it loses its own LoRA, and the kernels read past the others' buffers."""
    return has_role(spec, "shared") and not MLP_TARGETS.isdisjoint(targets)


def require_servable(spec: ModelSpec) -> None:
    """Refuse a model on which SGLang can apply no adapter."""
    model = sglang_model(spec)
    if not model.takes_lora:
        raise LoraBridgeError(
            f"SGLang 1.0's LoRA does not fit {spec.family}", "Serve merged weights (lora-bridge merge)."
        )
    if model.always_sparse and has_role(spec, "mlp"):
        raise LoraBridgeError(
            f"SGLang 1.0 builds experts in every layer of {spec.family}, but this model has dense layers",
            "It cannot serve this base, with or without an adapter. Use another server.",
        )


def lacks(adapter: Adapter, site: Site, leaf: str) -> Problem | None:
    """What SGLang does with a module that it cannot adapt in any layout."""
    if site.role in sglang_model(adapter.spec).missized:
        return "refused", "it sizes that module wrongly for this model class"
    if site.role in ("router", "shared_gate") or leaf in ("in_proj_a", "in_proj_b"):
        return "dropped", "it has no LoRA for that module"
    if site.role == "latent" and site.name("q_a_proj") not in adapter.spec.by_name:
        if leaf == "q_proj":
            return "refused", "it wants a v_proj beside every q_proj, and latent attention has none"
        if leaf == "kv_a_proj_with_mqa":
            return "dropped", "it adapts that module only together with q_a_proj, which this model lacks"
    return None


def caveats(spec: ModelSpec, targets: Collection[str]) -> list[str]:
    """Notes on what no forward pass has proved."""
    notes = []
    if not sglang_model(spec).proved:
        notes.append(f"no forward pass has proved SGLang's LoRA on {spec.family}: compare its output with PEFT's")
    quantisation = spec.config.get("quantization_config")
    if isinstance(quantisation, dict) and wraps_experts(spec, targets):
        method = quantisation.get("quant_method")
        notes.append(
            "by its source, SGLang 1.0 fails to launch with LoRA on mxfp4 experts: serve a bfloat16 copy of the base"
            if method == "mxfp4"
            else f"no forward pass has proved SGLang's LoRA on experts that are quantised ({method})"
        )
    return notes
