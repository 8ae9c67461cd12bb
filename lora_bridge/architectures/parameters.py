"""The shape that a model gives any of its tensors: weights, biases, norms and the rest."""

from __future__ import annotations

import re

from .config import Config
from .names import LAYERS, ROUTER_BIAS, ROUTER_STATISTICS, ParsedName, is_task_head, other_tower, split_expert
from .site import Role, Site
from .spec import ModelSpec

Shape = tuple[int, ...]

_LAYER_NORM = re.compile(rf"(?:{LAYERS}\.\d+\.\w+_(?:layer|input_)norm(?:_\d)?|norm)\.weight")
_IN_LAYER = re.compile(rf"({LAYERS}\.\d+)\.(.+)")


def shape_of(spec: ModelSpec, key: str) -> Shape | None:
    """The shape of the tensor of this name, with any prefix. None if it is not known."""
    parent, _, leaf = key.rpartition(".")
    if module := spec.names.parse(parent):
        if leaf in ("bias", ROUTER_BIAS):
            return (module.rows.rows,)
        if leaf == "weight":
            rows = module.rows.rows
            return (rows, module.site.inputs) if module.site.experts else weight_shape(module.site, rows)
    if (module := spec.names.parse(key.removesuffix("_bias"))) and module.site.experts:
        site, rows = module.site, module.rows.rows
        return (site.experts, rows) if key.endswith("_bias") else weight_shape(site, rows)
    if spec.source != "family":
        return spec.shapes.get(spec.names.parse_tensor(split_expert(key)[0]) or "")
    name, config = spec.names.canonical(key), Config(spec.config)
    if _LAYER_NORM.fullmatch(name):
        return (config.hidden,)
    if name == "per_layer_projection_norm.weight":
        return (config.integer("hidden_size_per_layer_input", default=256, least=0),)
    match = _IN_LAYER.fullmatch(name)
    return _in_layer(spec, config, match[1]).get(match[2]) if match else None


def is_tensor_of(spec: ModelSpec, key: str) -> bool:
    """Whether the model has a tensor of this name. Of a family's tower, only the matrices are on record."""
    return shape_of(spec, key) is not None or (spec.source == "family" and spec.multimodal and bool(other_tower(key)))


def full_name(spec: ModelSpec, key: str) -> str:
    """The name in the spec's class of one of its tensors, given a name with any prefix."""
    parent, _, leaf = key.rpartition(".")
    if module := spec.names.parse(parent):
        leaves = [name for name, rows in module.site.modules.items() if rows == module.rows]
        return f"{spec.names.name(module.site, leaves[0])}.{leaf}" if leaves else key
    if known := spec.names.parse_tensor(key):
        return known.removeprefix(spec.prefixes.base) if spec.prefixes.is_headless else known
    name, tower = spec.names.canonical(key), other_tower(key)
    site = next((site for site in spec.sites if tower and site.tower == tower), None)
    return spec.prefixes.of(site, site.path.partition(str(tower))[0] + name) if site else spec.prefixes.body + name


def matrix_named(spec: ModelSpec, tensor: str) -> ParsedName | None:
    """The rows that the tensor of this name has, if it is one of the model's matrices."""
    module = spec.names.parse(tensor.removesuffix(".weight"))
    is_weight = module is not None and (tensor.endswith(".weight") or bool(module.site.experts))
    return module if is_weight and not is_task_head(spec.names.canonical(tensor)) else None


def weight_shape(site: Site, rows: int) -> Shape:
    """That of the parameter of one of the site's modules, in transformers."""
    inputs = site.factor_shapes(rows, 1)[0][1:]
    matrix = (*inputs, rows) if site.transposed else (rows, *inputs)
    return (site.experts, *matrix) if site.experts else matrix


def unsettled_under(spec: ModelSpec, module: str) -> str | None:
    """A stack of matrices in this module, or the one that it is, of which the layout is not known."""
    name = spec.names.canonical(module)
    return next(
        (
            unsettled
            for unsettled in spec.unsettled
            if name in map(spec.names.canonical, (unsettled, unsettled.rpartition(".")[0]))
        ),
        None,
    )


def modules_of(spec: ModelSpec) -> set[str]:
    """The full names of the modules that have tensors, and of all above them. Only a few of a family's norms are."""
    names = [
        spec.names.name(site, leaf) + ("" if site.experts else ".weight")
        for site in spec.sites
        for leaf in site.modules
    ]
    names += [name.removeprefix(spec.prefixes.base) if spec.prefixes.is_headless else name for name in spec.shapes]
    if spec.source == "family":
        in_layer = ("input_layernorm", "post_attention_layernorm")
        norms = ["norm", *(f"{LAYERS}.{layer}.{name}" for layer in range(spec.layers) for name in in_layer)]
        names += [f"{spec.prefixes.body}{norm}.weight" for norm in norms]
    return {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}


def _in_layer(spec: ModelSpec, config: Config, layer: str) -> dict[str, Shape]:
    """The small tensors that a layer with these matrices can have."""

    def site_of(name: str) -> Site | None:
        module = spec.names.parse(f"{layer}.{name}")
        return module.site if module else None

    shapes: dict[str, Shape] = {"layer_scalar": (1,), "self_attn.sinks": (spec.heads,)}
    if (attention := site_of("self_attn.q_proj")) and attention.role is Role.QKV:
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


def router_of_bias(spec: ModelSpec, tensor: str) -> Site | None:
    """The router, if this is the bias by which one balances its experts. That is in it, or beside it."""
    parent, _, leaf = tensor.rpartition(".")
    parent = parent.removesuffix(f".{ROUTER_STATISTICS}")
    module = spec.names.parse(parent) or spec.names.parse(f"{parent}.gate") if leaf == ROUTER_BIAS else None
    return module.site if module and module.site.role is Role.ROUTER else None
