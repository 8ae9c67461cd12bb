"""The shape that a model gives any of its tensors: weights, biases, norms and the rest."""

from __future__ import annotations

import re

from .config import Config
from .names import EMBEDDING, HEAD, LAYERS
from .site import Site
from .spec import ModelSpec

Shape = tuple[int, ...]

VOCABULARY_TENSORS = (f"{EMBEDDING}.weight", f"{HEAD}.weight", f"{HEAD}.bias")  # their first axis is the tokens

_LAYER_NORM = re.compile(rf"(?:{LAYERS}\.\d+\.\w+_layernorm(?:_\d)?|norm)\.weight")
_IN_LAYER = re.compile(rf"({LAYERS}\.\d+)\.(.+)")


def shape_of(spec: ModelSpec, name: str) -> Shape | None:
    """The shape of the tensor of this canonical name. None if the language model has none."""
    config, modules = Config(spec.config), spec.names.modules
    parent, _, leaf = name.rpartition(".")
    if module := modules.get(parent):
        if leaf in ("bias", "e_score_correction_bias"):
            return (module.rows.rows,)
        if leaf == "weight":
            matrix = (module.rows.rows, module.site.inputs)
            return matrix[::-1] if module.site.transposed and not module.site.experts else matrix
    if (module := modules.get(name.removesuffix("_bias"))) and module.site.experts:
        if name.endswith("_bias"):
            return (module.site.experts, module.rows.rows)
        matrix = (module.rows.rows, module.site.inputs)
        return (module.site.experts, *(matrix[::-1] if module.site.transposed else matrix))
    if _LAYER_NORM.fullmatch(name):
        return (config.hidden,)
    match = _IN_LAYER.fullmatch(name)
    return _in_layer(spec, config, match[1]).get(match[2]) if match else None


def norms_of(spec: ModelSpec) -> list[str]:
    """The full names of the norms that every family has."""
    in_layer = ("input_layernorm", "post_attention_layernorm")
    names = ["norm", *(f"{LAYERS}.{layer}.{name}" for layer in range(spec.layers) for name in in_layer)]
    return [spec.prefixes.body + name for name in names]


def _in_layer(spec: ModelSpec, config: Config, layer: str) -> dict[str, Shape]:
    """The small tensors that a layer with these matrices can have."""

    def site_of(name: str) -> Site | None:
        module = spec.names.modules.get(f"{layer}.{name}")
        return module.site if module else None

    shapes: dict[str, Shape] = {"layer_scalar": (1,), "self_attn.sinks": (spec.heads,)}
    if attention := site_of("self_attn.k_proj"):
        q, k = (attention.outputs.only([part]).rows for part in "qk")
        shapes["self_attn.q_norm.weight"] = (q // spec.heads if spec.norms_each_head else q,)
        shapes["self_attn.k_norm.weight"] = (q // spec.heads if spec.norms_each_head else k,)
    for latent in ("q", "kv"):
        if up := site_of(f"self_attn.{latent}_b_proj"):
            shapes[f"self_attn.{latent}_a_layernorm.weight"] = (up.inputs,)
    if delta_net := site_of("linear_attn.in_proj_qkvz"):
        channels, values, heads = (delta_net.outputs.only(list(parts)).rows for parts in ("qkv", "v", "a"))
        shapes["linear_attn.conv1d.weight"] = (channels, 1, config.integer("linear_conv_kernel_dim", default=4))
        shapes["linear_attn.norm.weight"] = (values // heads,)
        shapes["linear_attn.A_log"] = shapes["linear_attn.dt_bias"] = (heads,)
    if site_of("router.proj"):
        shapes |= {"router.scale": (config.hidden,), "router.per_expert_scale": (spec.experts,)}
    return shapes
