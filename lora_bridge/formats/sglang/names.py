"""SGLang's name table. It packs transformers' modules into larger ones, which it calls targets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...algebra.layout import Layout
from ...models.site import Role, Site
from ...models.spec import ModelSpec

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
