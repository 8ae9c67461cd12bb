"""The hand-written families. Each is a pure function from a config to a ModelSpec, with a fixture from real PEFT."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from . import towers
from .config import Config
from .layers import (
    attention,
    delta_net,
    latent_attention,
    linear,
    mlp,
    model,
    moe,
    other,
    other_embedding,
    shared_expert,
)
from .names import Prefixes
from .site import Role, Site, Stored
from .spec import ExpertStorage, ModelSpec


def llama(config: Config, head_dim: int | None = None) -> ModelSpec:
    """Mistral and Qwen2 have the same matrices."""
    sites = attention(config, head_dim) + mlp(config, config.integer("intermediate_size"))
    return model(config, lambda _: sites)


def qwen3(config: Config) -> ModelSpec:
    """Qwen3, whose heads have a size of their own by default."""
    return llama(config, head_dim=128)


_MIXTRAL_LEAVES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def _mixtral_layer(config: Config) -> list[Site]:
    return attention(config) + moe(config, config.integer("intermediate_size"))


def mixtral(config: Config) -> ModelSpec:
    """Mixtral, whose checkpoints have other names than transformers 5."""
    spec = model(config, lambda _: _mixtral_layer(config))
    return replace(spec, sites=tuple(_with_stored_names(spec, site) for site in spec.sites))


def _with_stored_names(spec: ModelSpec, site: Site) -> Site:
    if not (site.experts or site.role is Role.ROUTER):
        return site
    parent = spec.prefixes.body + site.path.replace(".mlp", ".block_sparse_moe")
    stored = {f"{parent}.{_MIXTRAL_LEAVES.get(leaf, leaf)}": Stored(rows) for leaf, rows in site.separate.items()}
    return replace(site, stored=stored)


def olmoe(config: Config) -> ModelSpec:
    """Mixtral's matrices, under transformers 5's names."""
    return replace(model(config, lambda _: _mixtral_layer(config)), norms_each_head=False)


def _qwen_feed_forward(config: Config, layer: int, shared: bool) -> list[Site]:
    """Experts, unless the config makes this layer dense."""
    dense = config.sequence("mlp_only_layers", int) or []
    if layer in dense or (layer + 1) % config.integer("decoder_sparse_step", default=1):
        return mlp(config, config.integer("intermediate_size"))
    return _qwen_experts(config, shared)


def _qwen_experts(config: Config, shared: bool) -> list[Site]:
    """Routed experts and, if `shared`, one more with a gate of its own."""
    sites = moe(config, config.integer("moe_intermediate_size"))
    if shared:
        sites += shared_expert(config, config.integer("shared_expert_intermediate_size", least=0), "mlp.shared_expert")
        sites += [linear(Role.SHARED_EXPERT_GATE, "mlp.shared_expert_gate", config.hidden, 1)]
    return sites


def qwen2_moe(config: Config) -> ModelSpec:
    """Qwen2-MoE, with a shared expert."""
    return model(config, lambda n: attention(config) + _qwen_feed_forward(config, n, shared=True))


def qwen3_moe(config: Config) -> ModelSpec:
    """Qwen3-MoE, with no shared expert."""
    return model(config, lambda n: attention(config) + _qwen_feed_forward(config, n, shared=False))


def qwen3_vl_moe(config: Config) -> ModelSpec:
    """Qwen3-MoE's matrices, with the experts published transposed."""
    storage = ExpertStorage(hub_transposed=True, separate_in_v4=False)
    return model(
        config,
        lambda n: attention(config) + _qwen_feed_forward(config, n, shared=False),
        storage=storage,
        others=towers.qwen(config, deepstack=True),
    )


_NEVER_SEPARATE = ExpertStorage(separate_in_v4=False)


def _qwen_mixer(config: Config, layer: int, by_key_head: bool = False) -> list[Site]:
    if config.full_attention(layer, "linear_attention", interval=4):
        return attention(config, head_dim=256, gated=True)
    return delta_net(config, by_key_head)


def qwen3_next(config: Config) -> ModelSpec:
    """Qwen3-Next, with DeltaNet's projections packed by key head."""
    return model(
        config, lambda n: _qwen_mixer(config, n, by_key_head=True) + _qwen_feed_forward(config, n, shared=True)
    )


def qwen3_5(config: Config) -> ModelSpec:
    """The dense models."""
    dense = mlp(config, config.integer("intermediate_size"))
    return model(config, lambda n: _qwen_mixer(config, n) + dense, storage=_NEVER_SEPARATE, others=towers.qwen(config))


def qwen3_5_moe(config: Config) -> ModelSpec:
    """Qwen3.5-MoE, with routed experts and a shared one in every layer."""
    experts = _qwen_experts(config, shared=True)
    return model(
        config, lambda n: _qwen_mixer(config, n) + experts, storage=_NEVER_SEPARATE, others=towers.qwen(config)
    )


def _deepseek_feed_forward(config: Config, layer: int, dense_layers: int) -> list[Site]:
    if layer < config.integer("first_k_dense_replace", default=dense_layers, least=0):
        return mlp(config, config.integer("intermediate_size"))
    width = config.integer("moe_intermediate_size")
    shared = width * config.integer("n_shared_experts", default=1, least=0)
    return moe(config, width) + shared_expert(config, shared, "mlp.shared_experts")


def deepseek_v3(config: Config) -> ModelSpec:
    """DeepSeek V3, with latent attention."""
    return model(config, lambda n: latent_attention(config) + _deepseek_feed_forward(config, n, dense_layers=3))


def glm4_moe(config: Config) -> ModelSpec:
    """GLM-4.5, with DeepSeek's experts and grouped-query attention."""
    return model(config, lambda n: attention(config) + _deepseek_feed_forward(config, n, dense_layers=1))


def gpt_oss(config: Config) -> ModelSpec:
    """gpt-oss, whose experts are held transposed, with gate and up rows alternating."""
    experts = moe(config, config.integer("intermediate_size"), router="mlp.router", alternating=True)
    storage = ExpertStorage(transposed=True, flagged=True, hub_transposed=True, separate_in_v4=False)
    return model(config, lambda _: attention(config, head_dim=64) + experts, storage=storage)


def _llama4_feed_forward(config: Config, layer: int) -> list[Site]:
    listed, step = config.sequence("moe_layers", int), config.integer("interleave_moe_layer_step", default=1)
    is_sparse = (layer + 1) % step == 0 if listed is None else layer in listed
    if not is_sparse:
        return mlp(config, config.integer("intermediate_size_mlp"), "feed_forward")
    width = config.integer("intermediate_size")
    routed = moe(config, width, "feed_forward.experts", router="feed_forward.router")
    return routed + shared_expert(config, width, "feed_forward.shared_expert")


def llama4(config: Config) -> ModelSpec:
    """Llama 4, whose experts are held transposed, though transformers does not say so."""
    return model(
        config,
        lambda n: attention(config, head_dim=128) + _llama4_feed_forward(config, n),
        storage=ExpertStorage(transposed=True, hub_transposed=True, separate_in_v4=False),
        multimodal_prefixes=Prefixes("language_model.model.", "language_model.", base=""),
        others=towers.llama4(config),
    )


def _gemma4_attention(config: Config, layer: int, shares_keys: bool) -> list[Site]:
    full = config.full_attention(layer, "sliding_attention", interval=6) or layer == config.layers - 1
    keys_are_values = full and config.boolean("attention_k_eq_v")
    overrides: dict[str, Any] = {}
    if isinstance(listed := config.fields.get("per_layer_config"), dict):
        by_layer = {str(number).lstrip("0") or "0": fields for number, fields in listed.items()}
        overrides = by_layer[str(layer)] if isinstance(by_layer.get(str(layer)), dict) else {}
    elif full:
        overrides["head_dim"] = config.integer("global_head_dim", default=512)
        if keys_are_values and (groups := config.integer("num_global_key_value_heads", default=0)):
            overrides["num_key_value_heads"] = groups
    parts = "q" if shares_keys else "qk" if keys_are_values else "qkv"
    return attention(config.overridden(overrides), head_dim=256, parts=parts)


def _gemma4_layer(config: Config, layer: int, own_input: int) -> list[Site]:
    """The last layers of the small models use an earlier layer's keys and values, and may have a wider MLP."""
    shares_keys = layer >= config.layers - config.integer("num_kv_shared_layers", default=0, least=0) > 0
    widening = 2 if shares_keys and config.boolean("use_double_wide_mlp") else 1
    sites = _gemma4_attention(config, layer, shares_keys) + mlp(config, widening * config.integer("intermediate_size"))
    if config.boolean("enable_moe_block"):
        sites += moe(config, config.integer("moe_intermediate_size"), "experts", router="router.proj")
    if own_input:
        sites.append(other("per_layer_input_gate", config.hidden, own_input))
        sites.append(other("per_layer_projection", own_input, config.hidden))
    return sites


def gemma4(config: Config) -> ModelSpec:
    """Dense or sparse, as its config says. In the small models, each layer has an embedding of its own."""
    own_input, others = config.integer("hidden_size_per_layer_input", default=256, least=0), towers.gemma4(config)
    if own_input:
        tokens, size = config.integer("vocab_size_per_layer_input", default=262_144), config.layers * own_input
        others.append(other_embedding("embed_tokens_per_layer", tokens, size))
        others.append(other("per_layer_model_projection", config.hidden, size))
    storage = ExpertStorage(separate_in_v4=False)
    return model(config, lambda n: _gemma4_layer(config, n, own_input), storage=storage, tied=True, others=others)


# By the config's model_type.
FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "deepseek_v3": deepseek_v3,
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "glm4_moe": glm4_moe,
    "gpt_oss": gpt_oss,
    "llama": llama,
    "llama4": llama4,
    "llama4_text": llama4,
    "mistral": llama,
    "mixtral": mixtral,
    "olmoe": olmoe,
    "qwen2": llama,
    "qwen2_moe": qwen2_moe,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_vl_moe": qwen3_vl_moe,
}
