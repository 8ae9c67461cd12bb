"""Gemma 4: experts beside a dense MLP, and full-attention layers with sizes of their own."""

from typing import Any

from ..config import Config
from ..layers import attention, mlp, model, moe
from ..site import Site
from ..spec import ExpertStorage, ModelSpec


def _attention(config: Config, layer: int) -> list[Site]:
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
    return attention(config.overridden(own), head_dim=256, parts="qk" if keys_are_values else "qkv")


def gemma4(config: Config) -> ModelSpec:
    """Dense or sparse, as its config says."""
    if config.integer("num_kv_shared_layers", default=0, least=0):
        raise config.invalid("num_kv_shared_layers", "0: the small Gemma 4 models, which share keys, are not supported")
    feed_forward = mlp(config, config.integer("intermediate_size"))
    if config.boolean("enable_moe_block"):
        feed_forward += moe(config, config.integer("moe_intermediate_size"), "experts", router="router.proj")
    storage = ExpertStorage(separate_in_v4=False)
    return model(config, lambda n: _attention(config, n) + feed_forward, storage=storage, tied=True)
