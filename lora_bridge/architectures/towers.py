"""The vision and audio towers of the hand-written families. Each is empty if the config does not describe it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..algebra.layout import Layout
from ..common import limits
from .config import Config
from .layers import convolution, other, other_embedding, tower
from .site import Site

_Sizes = Mapping[str, tuple[int, int]]  # the inputs and outputs of linear modules


def _linears(sizes: _Sizes, parent: str = "") -> list[Site]:
    return [other(parent + name, *ends) for name, ends in sizes.items()]


def _stack(path: str, count: int, sizes: _Sizes) -> Iterator[Site]:
    for number in range(count):
        yield from (replace(site, tower_layer=number) for site in _linears(sizes, f"{path}.{number}."))


def _with_heads(site: Site, heads: int) -> Site:
    """One module that has all heads' queries, then their keys, and then their values."""
    rows = Layout.of(q=site.inputs, k=site.inputs, v=site.inputs)
    return replace(site, outputs=rows, modules={site.leaf: rows}, groups=heads)


def _depth(config: Config, default: int, name: str = "num_hidden_layers") -> int:
    return config.integer(name, default=default, least=0, most=limits.LAYERS)


def qwen(config: Config, deepstack: bool = False) -> list[Site]:
    """Qwen3-VL's and Qwen3.5's. With `deepstack`, some layers' outputs have a merger of their own."""
    if not (vision := config.tower("vision_config")):
        return []
    hidden, width = vision.integer("hidden_size", default=1152), vision.integer("intermediate_size", default=4304)
    patch, frames = vision.integer("patch_size", default=16), vision.integer("temporal_patch_size", default=2)
    merged = hidden * vision.integer("spatial_merge_size", default=2) ** 2
    block = {
        "attn.qkv": (hidden, 3 * hidden),
        "attn.proj": (hidden, hidden),
        "mlp.linear_fc1": (hidden, width),
        "mlp.linear_fc2": (width, hidden),
    }
    merger = {"linear_fc1": (merged, merged), "linear_fc2": (merged, vision.integer("out_hidden_size", default=3584))}
    indices = vision.sequence("deepstack_visual_indexes", int) if deepstack else []
    sites = [
        convolution("patch_embed.proj", vision.integer("in_channels", default=3), hidden, frames, patch, patch),
        other_embedding("pos_embed", vision.integer("num_position_embeddings", default=2304), hidden),
        *_stack("blocks", _depth(vision, 27, "depth"), block),
        *_linears(merger, "merger."),
        *_stack("deepstack_merger_list", 3 if indices is None else min(len(indices), limits.LAYERS), merger),
    ]
    heads = vision.integer("num_heads", default=16)
    if hidden % heads == 0:
        sites = [_with_heads(site, heads) if site.leaf == "qkv" else site for site in sites]
    return tower("model.visual", sites)


def llama4(config: Config) -> list[Site]:
    """Llama 4's, and its projector."""
    if not (vision := config.tower("vision_config")):
        return []
    hidden, width = vision.integer("hidden_size", default=768), vision.integer("intermediate_size", default=5632)
    pixels = vision.integer("num_channels", default=3) * vision.integer("patch_size", default=14) ** 2
    inner, outer = (vision.integer(f"projector_{end}_dim", default=4096) for end in ("input", "output"))
    layer = {f"self_attn.{part}_proj": (hidden, hidden) for part in "qkvo"}
    layer |= {"mlp.fc1": (hidden, width), "mlp.fc2": (width, hidden)}
    sites = [
        other("patch_embedding.linear", pixels, hidden),
        *_stack("model.layers", _depth(vision, 34), layer),
        *_linears({"fc1": (width, inner), "fc2": (outer, outer)}, "vision_adapter.mlp."),
    ]
    projector = other("linear_1", vision.integer("vision_output_dim", default=7680), config.hidden)
    return tower("vision_model", sites) + tower("multi_modal_projector", [projector])


def gemma4(config: Config) -> list[Site]:
    """Gemma 4's two, each with its projection into the language model."""
    sites = []
    for kind, describe in (("vision", _gemma4_vision), ("audio", _gemma4_audio)):
        if tower_config := config.tower(f"{kind}_config"):
            inner, outputs = describe(tower_config)
            sites += tower(f"model.{kind}_tower", inner)
            sites += tower(f"model.embed_{kind}", [other("embedding_projection", outputs, config.hidden)])
    return sites


def _gemma4_vision(config: Config) -> tuple[list[Site], int]:
    hidden, width = config.integer("hidden_size", default=768), config.integer("intermediate_size", default=3072)
    head = config.integer("head_dim", default=64)
    queries, keys = (head * config.integer(f"num_{kind}_heads", default=12) for kind in ("attention", "key_value"))
    layer = {
        "self_attn.q_proj.linear": (hidden, queries),
        "self_attn.k_proj.linear": (hidden, keys),
        "self_attn.v_proj.linear": (hidden, keys),
        "self_attn.o_proj.linear": (queries, hidden),
        "mlp.gate_proj.linear": (hidden, width),
        "mlp.up_proj.linear": (hidden, width),
        "mlp.down_proj.linear": (width, hidden),
    }
    patches = other("patch_embedder.input_proj", 3 * config.integer("patch_size", default=16) ** 2, hidden)
    return [patches, *_stack("encoder.layers", _depth(config, 16), layer)], hidden


def _gemma4_audio(config: Config) -> tuple[list[Site], int]:
    hidden, outputs = config.integer("hidden_size", default=1024), config.integer("output_proj_dims", default=1536)
    channels = config.sequence("subsampling_conv_channels", int) or [128, 32]
    if len(channels) != 2 or not 0 < min(channels) <= max(channels) <= limits.SIZE:
        raise config.invalid("subsampling_conv_channels", "two sizes")
    square = ("q_proj.linear", "k_proj.linear", "v_proj.linear", "post.linear", "relative_k_proj")
    layer = {f"self_attn.{name}": (hidden, hidden) for name in square}
    layer |= {"lconv1d.linear_start.linear": (hidden, 2 * hidden), "lconv1d.linear_end.linear": (hidden, hidden)}
    for block in ("feed_forward1", "feed_forward2"):
        layer[f"{block}.ffw_layer_1.linear"] = hidden, 4 * hidden
        layer[f"{block}.ffw_layer_2.linear"] = 4 * hidden, hidden
    sites = [
        convolution("subsample_conv_projection.layer0.conv", 1, channels[0], 3, 3),
        convolution("subsample_conv_projection.layer1.conv", channels[0], channels[1], 3, 3),
        other("subsample_conv_projection.input_proj_linear", channels[0] // 4 * channels[1], hidden),
        *_stack("layers", _depth(config, 12), layer),
        other("output_proj", hidden, outputs),
    ]
    return sites, outputs
