"""The shape that a model gives any of its tensors: weights, biases, norms and the rest."""

from __future__ import annotations

import re

from ..spec import ModelSpec, Site
from .config import Config

Shape = tuple[int, ...]

_LAYER_NORM = re.compile(r"(?:layers\.\d+\.\w+_layernorm(?:_\d)?|norm)\.weight")
_IN_LAYER = re.compile(r"(layers\.\d+)\.(.+)")


def shape_of(spec: ModelSpec, name: str) -> Shape | None:
    """For a name without the model's prefix. None if the language model has no such tensor."""
    config = Config(spec.config)
    module, _, leaf = name.rpartition(".")
    if leaf == "weight" and module in spec.by_name:
        site, layout = spec.by_name[module]
        return (site.inputs, layout.rows) if site.role == "embedding" else (layout.rows, site.inputs)
    if leaf in ("bias", "e_score_correction_bias") and module in spec.by_name:
        return (spec.by_name[module][1].rows,)
    if (stacked := name.removesuffix("_bias")) in spec.by_name and spec.by_name[stacked][0].experts:
        site, layout = spec.by_name[stacked]
        matrix = (site.inputs, layout.rows) if spec.storage.transposed else (layout.rows, site.inputs)
        return (site.experts, *matrix) if stacked == name else (site.experts, layout.rows)
    if _LAYER_NORM.fullmatch(name):
        return (config.hidden,)
    match = _IN_LAYER.fullmatch(name)
    return _in_layer(spec, config, match[1]).get(match[2]) if match else None


def _in_layer(spec: ModelSpec, config: Config, layer: str) -> dict[str, Shape]:
    """The small tensors that a layer with these matrices can have."""

    def site_of(module: str) -> Site | None:
        return spec.by_name[f"{layer}.{module}"][0] if f"{layer}.{module}" in spec.by_name else None

    shapes: dict[str, Shape] = {"layer_scalar": (1,), "self_attn.sinks": (spec.heads,)}
    if attention := site_of("self_attn.k_proj"):
        q, k = (attention.fused.only([part]).rows for part in "qk")
        by_head = spec.family != "olmoe"
        shapes["self_attn.q_norm.weight"] = (q // spec.heads if by_head else q,)
        shapes["self_attn.k_norm.weight"] = (q // spec.heads if by_head else k,)
    for latent in ("q", "kv"):
        if up := site_of(f"self_attn.{latent}_b_proj"):
            shapes[f"self_attn.{latent}_a_layernorm.weight"] = (up.inputs,)
    if delta_net := site_of("linear_attn.in_proj_qkvz"):
        channels, heads = delta_net.fused.only("qkv").rows, delta_net.fused.only("a").rows
        shapes["linear_attn.conv1d.weight"] = (channels, 1, config.size("linear_conv_kernel_dim", default=4))
        shapes["linear_attn.norm.weight"] = (delta_net.fused.only("v").rows // heads,)
        shapes["linear_attn.A_log"] = shapes["linear_attn.dt_bias"] = (heads,)
    if site_of("router.proj"):
        shapes |= {"router.scale": (config.hidden,), "router.per_expert_scale": (spec.experts,)}
    return shapes
