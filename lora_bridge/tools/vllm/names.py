"""vLLM's name table: the paths under which it finds an adapter's modules, and the names of base weights."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...adapter.piece import Piece
from ...algebra.layout import Layout
from ...architectures.names import EXPERTS, start_of_experts, with_expert
from ...architectures.site import EMBEDDINGS, Site
from ...architectures.spec import ModelSpec
from ...pairs.names import INNER, PREFIX
from .model_types import VllmClass, reload_of, vllm_class

FUSED_EXPERTS_TARGET = EXPERTS
ADDED_HEAD = "score"  # what it gives a base that has no head for classes
CLASSIFIER_HEADS = ("classifier", ADDED_HEAD)
TOWER_QKV = "qkv"
PHI3_QKV = "self_attn.qkv_proj"
DELTA_NET_PAIR = ("in_proj_qkv", "in_proj_z")

_TEXT_PREFIX = "model."
_UP_TO_A_LAYER = re.compile(r".*?(?<![^.])\d+\.")


def modules_of(spec: ModelSpec, site: Site, served: VllmClass | None = None) -> Mapping[str, Layout]:
    """The modules that vLLM wants a site's tensors for. `served` is its class, if that is not the newest release's."""
    served = served or vllm_class(spec)
    if served.cuts and site.name_in_layer(site.leaf) in served.cuts:
        return site.aliases
    return site.modules if served.fused_experts else site.separate


def in_older_gemma4(spec: ModelSpec) -> dict[str, str]:
    """Up to 0.30, its class has the experts within a module of its own."""
    names = (site.name_in_layer(leaf) for site in spec.sites if site.experts for leaf in site.separate)
    return {name: f"moe.{name}" for name in names}


def usual_name(spec: ModelSpec, site: Site, leaf: str) -> str:
    """The checkpoint's name for a module, unless that has no place for an expert's number."""
    name = spec.names.name(site, leaf, legacy=True)
    return spec.names.name(site, leaf) if site.experts and not start_of_experts(name) else name


def served_name(spec: ModelSpec, site: Site, leaf: str, served: VllmClass | None = None) -> str:
    """The full name under which vLLM finds one of `modules_of`."""
    served = served or vllm_class(spec)
    stack, module = split_at_layer(site, usual_name(spec, site, leaf))
    module = served.renames.get(site.name_in_layer(leaf), module)
    if not stack:
        return module
    is_known = stack in served.stacks or not served.stacks
    return f"{stack if is_known else served.stacks[0]}.{site.layer}.{module}"


def surveyed_name(spec: ModelSpec, site: Site, leaf: str) -> str:
    """The name that a module has in vLLM's table. Experts were surveyed together, so any of theirs will do."""
    leaf = next(iter(modules_of(spec, site))) if site.experts else leaf
    return split_at_layer(site, served_name(spec, site, leaf))[1]


def split_at_layer(site: Site, name: str) -> tuple[str, str]:
    """What comes before the layer's number in a name of this site, and what after. Outside layers, all is after."""
    stack, found, rest = name.partition(f".{site.layer}.")
    return (stack, rest) if found else ("", name)


def name_of(site: Site, piece: Piece) -> str:
    """The module that the piece's keys name, or its parameter of fused experts."""
    name = piece.name.removeprefix(PREFIX).removesuffix(INNER)
    return f"{name}.{site.leaf}" if piece.form == "fused" else name


def has_text_prefix(spec: ModelSpec, site: Site, piece: Piece) -> bool:
    """Whether a layer's module is named as in a text-only model, though the checkpoint has it under a longer name."""
    given, usual = (name.rpartition(".")[0] for name in (name_of(site, piece), usual_name(spec, site, site.leaf)))
    return site.layer is not None and given == _TEXT_PREFIX + site.path != usual


def served_module(spec: ModelSpec, key: str) -> str:
    """A name that all the base weights, biases and scales of one of vLLM's modules share.

    Where no reload has shown how it packs them, that is their whole layer.
    """
    if not reload_of(spec):
        return match[0] if (match := _UP_TO_A_LAYER.match(key)) else key.rpartition(".")[0]
    if start := start_of_experts(key):
        return f"{key[:start]}.{EXPERTS}"
    parent, _, leaf = key.rpartition(".")[0].rpartition(".")
    packs = ([module.rpartition(".")[2] for module in pack] for pack in vllm_class(spec).packs)
    return f"{parent}.{next((leaves[0] for leaves in packs if leaf in leaves), leaf)}"


def served_weight_name(spec: ModelSpec, key: str, lora_enabled: bool) -> str:
    """What `load_weights` calls a base tensor: the checkpoint's spelling, within LoRA's wrapper where it needs that."""
    name, _, parameter = key.rpartition(".")
    if not (reload := reload_of(spec)) or not (module := spec.names.parse(name)) or module.site.tower:
        return key
    if stored := next(
        (older_name for older_name, rows in module.site.older_names.items() if rows == module.rows), None
    ):
        name = with_expert(stored, module.expert)
    if lora_enabled and (module.site.experts or (reload.wraps_weights and module.site.role not in EMBEDDINGS)):
        name += INNER
    return f"{name}.{parameter}"


def expert_weight_name(stacked_key: str, expert: int, leaf: str, parameter: str) -> str:
    """The checkpoint's name for a parameter of one projection of one expert, given that of the stacked weight."""
    parent = stacked_key.removesuffix(".weight").rpartition(".")[0]
    return with_expert(f"{parent}.{leaf}.{parameter}", expert)
