"""Which modules SGLang can adapt, under which names, and with which flags. It packs them into what it calls targets."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from ...algebra.layout import Layout
from ...architectures.config import quantisation_method
from ...architectures.site import DELTA_NET, EMBEDDINGS, SHARED_EXPERT, Role, Site
from ...architectures.spec import ModelSpec
from ...common.errors import FindingKind, LoraBridgeError
from ...common.messages import operation
from ...conversion.verdict import Problem
from .model_types import sglang_class, sglang_model

_TARGETS = {
    Role.EMBEDDING: "embed_tokens",
    Role.QKV: "qkv_proj",
    Role.ATTENTION_OUT: "o_proj",
    Role.LATENT_Q_DOWN: "fused_qkv_a_proj_with_mqa",
    Role.LATENT_Q_UP: "q_b_proj",
    Role.LATENT_KV_UP: "kv_b_proj",
    Role.DELTA_NET_IN: "in_proj_qkvz",
    Role.DELTA_NET_OUT: "out_proj",
    Role.MLP_IN: "gate_up_proj",
    Role.MLP_OUT: "down_proj",
    Role.HEAD: "lm_head",
}
# Under one parent module, it takes these sites only together.
_COMPANIONS = {Role.EXPERTS_IN, Role.EXPERTS_OUT, Role.LATENT_Q_DOWN, Role.LATENT_KV_DOWN}
QUERIES, VALUES = "q_proj", "v_proj"
LATENT_PAIR = ("q_a_proj", "kv_a_proj_with_mqa")
DELTA_NET_PARTS = {f"in_proj_{part}": part for part in "qkvz"}
DELTA_NET_GATES = ("in_proj_a", "in_proj_b")
# When it meets one of these, it packs the target's other tensors with it.
FIRST_OF_A_TARGET = ("q_proj", "gate_proj", "w1", "in_proj_q", "q_a_proj")
ATTENTION_GATE = "self_attn.gate_proj"  # the one target in which the parent counts. None of our families has it
ADDED_TOKEN_TENSORS = ("input_embeddings", "output_embeddings")

_TARGET_OF_ENTRY = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), _TARGETS[Role.QKV]),
    **dict.fromkeys(("gate_proj", "up_proj"), _TARGETS[Role.MLP_IN]),
    **dict.fromkeys(LATENT_PAIR, _TARGETS[Role.LATENT_Q_DOWN]),
    **dict.fromkeys(("vocab_emb", "embeddings", "word_embeddings"), _TARGETS[Role.EMBEDDING]),
    **dict.fromkeys(("output", "unembed_tokens"), _TARGETS[Role.HEAD]),
}
# Tensors may go by these names, but entries of target_modules may not.
_TARGET_OF_TENSOR = {
    **_TARGET_OF_ENTRY,
    **dict.fromkeys(DELTA_NET_PARTS, _TARGETS[Role.DELTA_NET_IN]),
    **dict.fromkeys(("w1", "w3"), _TARGETS[Role.MLP_IN]),
    "w2": _TARGETS[Role.MLP_OUT],
}


def targets_for(*roles: Role) -> frozenset[str]:
    """The targets that enable these sites. Those of the dense MLP enable the experts too."""
    return frozenset(_TARGETS[role] for role in roles)


def targets_named(entries: Iterable[str]) -> set[str]:
    """The targets that these entries of `target_modules` enable."""
    targets = set()
    for entry in entries:
        leaf = entry.rpartition(".")[2]
        is_gate = f".{entry}".endswith(f".{ATTENTION_GATE}")
        targets.add(ATTENTION_GATE if is_gate else _TARGET_OF_ENTRY.get(leaf, leaf))
    return targets


def target_of(leaf: str) -> str:
    """The target into which SGLang packs a tensor of this name."""
    return _TARGET_OF_TENSOR.get(leaf, leaf)


def entry_for(leaf: str) -> str:
    """What `target_modules` must list for a tensor of this name."""
    return target_of(leaf) if leaf in DELTA_NET_PARTS else leaf


def companions(spec: ModelSpec, site: Site) -> list[Site]:
    """The sites that it takes only together with this one, which is among them."""
    return [other for other in spec.siblings(site) if other.role in _COMPANIONS] if site.role in _COMPANIONS else [site]


def modules_of(site: Site) -> Mapping[str, Layout]:
    """The modules that SGLang wants a site's tensors for."""
    if site.role is Role.DELTA_NET_IN:
        return {leaf: site.outputs.only([part]) for leaf, part in DELTA_NET_PARTS.items()}
    # It makes gpt-oss's rows alternate itself, in a way that is right only if gate and up share an A.
    return {site.leaf: site.outputs} if site.alternates else site.separate


MLP_TARGETS = targets_for(Role.MLP_IN, Role.MLP_OUT)
NO_FUSION_FLAG = "--disable-shared-experts-fusion"


def sized_targets(spec: ModelSpec) -> set[str]:
    """The targets for which SGLang can make LoRA buffers on this model."""
    targets = {*targets_for(Role.QKV, Role.ATTENTION_OUT, *EMBEDDINGS), *MLP_TARGETS}
    targets |= targets_named(sglang_class(spec).takes)
    if spec.has([Role.LATENT_KV_UP]):
        targets |= targets_for(Role.LATENT_Q_DOWN, Role.LATENT_Q_UP, Role.LATENT_KV_UP)
    return targets | (targets_for(*DELTA_NET) if sglang_model(spec).sizes_own_buffers else {ATTENTION_GATE})


def all_linear_targets(spec: ModelSpec) -> set[str]:
    """The targets that SGLang finds in the model for `all-linear`."""
    targets = sized_targets(spec) - {ATTENTION_GATE}
    if spec.has(DELTA_NET):
        return targets | targets_for(*DELTA_NET)
    return targets - targets_for(Role.HEAD) if spec.tied else targets  # a tied head is no module of its own


def wraps_a_layer(spec: ModelSpec, targets: Collection[str]) -> bool:
    """Whether any of these targets names a module within a layer. Only then does SGLang size buffers for them."""
    names = set[str]()
    for site in spec.sites:
        if site.layer is not None and site.role not in sglang_model(spec).never_wrapped:
            names.update(site.name_in_layer(site.leaf).split(".")[:-1])
            if not site.experts:
                names.update(map(target_of, (*site.modules, *(() if site.role is Role.MAMBA_IN else site.aliases))))
    return wraps_experts(spec, targets) or not names.isdisjoint(targets)


def wraps_experts(spec: ModelSpec, targets: Collection[str]) -> bool:
    """Whether the routed experts run on SGLang's LoRA path, as they do even if the adapter has nothing for them."""
    return bool(spec.experts) and MLP_TARGETS.issubset(targets)


def needs_unfused_shared_expert(spec: ModelSpec, targets: Collection[str]) -> bool:
    """Fused, it is one more routed expert: it loses its own LoRA, and the kernels read past the others' buffers."""
    return spec.has(SHARED_EXPERT) and not MLP_TARGETS.isdisjoint(targets)


def require_servable(spec: ModelSpec) -> None:
    """Refuse a model on which SGLang can apply no adapter."""
    model = sglang_model(spec)
    if not model.takes_lora:
        advice = f"Serve merged weights ({operation('merge')})."
        raise LoraBridgeError(f"SGLang 1.0's LoRA does not fit {spec.family}", advice, kind=FindingKind.REFUSED)
    sglang_class(spec).require_lora("SGLang", spec)
    if model.always_sparse and spec.has([Role.MLP_IN]):
        raise LoraBridgeError(
            f"SGLang 1.0 builds experts in every layer of {spec.family}, but this model has dense layers",
            "It cannot serve this base, with or without an adapter. Use another server.",
            kind=FindingKind.REFUSED,
        )


def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
    """What SGLang does with a module that it cannot adapt in any layout."""
    if site.tower:
        return "dropped", "it adapts the language model alone"
    if site.role in sglang_model(spec).missized:
        return "refused", "it sizes that module wrongly for this model class"
    if site.role in (Role.ROUTER, Role.SHARED_EXPERT_GATE) or leaf in DELTA_NET_GATES:
        return "dropped", "it has no LoRA for that module"
    if site.role is Role.LATENT_Q:
        return "refused", f"it wants a {VALUES} beside every {QUERIES}, and latent attention has none"
    if site.role is Role.LATENT_KV_DOWN and not spec.has([Role.LATENT_Q_DOWN]):
        return "dropped", f"it adapts that module only together with {LATENT_PAIR[0]}, which this model lacks"
    served, module = sglang_class(spec), site.name_in_layer(site.leaf)  # it takes a site whole
    has_no_head = spec.tied and targets_for(Role.HEAD) <= set(served.refuses)
    if site.role is Role.EMBEDDING and has_no_head and served.outcome(module) == "applied":
        return "refused", "its class calls that module as the head too, which fails once it has LoRA"
    if site.outputs.parts == ("up",) and served.outcome(module) == "unproved":
        return "unproved", "its classes mostly drop an up projection that has no gate"
    return served.problem(spec, site, module)


def caveats(spec: ModelSpec, targets: Collection[str]) -> list[str]:
    """Notes on what no forward pass has proved."""
    method = quantisation_method(spec.config)
    if method is None or not wraps_experts(spec, targets):
        return []
    if method == "mxfp4":
        return [
            "by its source, SGLang 1.0 fails to launch with LoRA on mxfp4 experts: serve a bfloat16 copy of the base"
        ]
    return [f"no forward pass has proved SGLang's LoRA on experts that are quantised ({method})"]
