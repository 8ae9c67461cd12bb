"""Gemma 4: experts beside a dense MLP, and full-attention layers with sizes of their own."""

from typing import Any

from ..config import Config
from ..layers import attention, mlp, model, moe, other, other_embedding
from ..site import Site
from ..spec import ExpertStorage, ModelSpec
from . import towers


def _attention(config: Config, layer: int, shares_keys: bool) -> list[Site]:
    full = config.full_attention(layer, "sliding_attention", interval=6) or layer == config.layers - 1
    keys_are_values = full and config.boolean("attention_k_eq_v")
    own: dict[str, Any] = {}
    if isinstance(listed := config.fields.get("per_layer_config"), dict):
        by_layer = {str(number).lstrip("0") or "0": fields for number, fields in listed.items()}
        own = by_layer[str(layer)] if isinstance(by_layer.get(str(layer)), dict) else {}
    elif full:
        own["head_dim"] = config.integer("global_head_dim", default=512)
        if keys_are_values and (groups := config.integer("num_global_key_value_heads", default=0)):
            own["num_key_value_heads"] = groups
    parts = "q" if shares_keys else "qk" if keys_are_values else "qkv"
    return attention(config.overridden(own), head_dim=256, parts=parts)


def _layer(config: Config, layer: int, own_input: int) -> list[Site]:
    """The last layers of the small models use an earlier layer's keys and values, and may have a wider MLP."""
    shares_keys = layer >= config.layers - config.integer("num_kv_shared_layers", default=0, least=0) > 0
    widening = 2 if shares_keys and config.boolean("use_double_wide_mlp") else 1
    sites = _attention(config, layer, shares_keys) + mlp(config, widening * config.integer("intermediate_size"))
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
    return model(config, lambda n: _layer(config, n, own_input), storage=storage, tied=True, others=others)
