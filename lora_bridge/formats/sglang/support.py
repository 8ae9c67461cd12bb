"""Which modules SGLang can adapt, and with which flags. The export and the verdict share this."""

from __future__ import annotations

from collections.abc import Collection

from ...common.spelling import operation
from ...conversion.verdict import Problem
from ...errors import FindingKind, LoraBridgeError
from ...models.quantisation import quantisation_method
from ...models.site import DELTA_NET, EMBEDDINGS, SHARED_EXPERT, Role, Site
from ...models.spec import ModelSpec
from .model_types import sglang_class, sglang_model
from .names import ATTENTION_GATE, DELTA_NET_GATES, LATENT_PAIR, QUERIES, VALUES, target_of, targets_for, targets_named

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
                names.update(map(target_of, (*site.modules, *site.aliases)))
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
