"""Models with attention and routed experts in every layer."""

from dataclasses import replace

from ..config import Config
from ..layers import attention, model, moe
from ..site import Site
from ..spec import ModelSpec


def _layer(config: Config) -> list[Site]:
    return attention(config) + moe(config, config.integer("intermediate_size"))


def mixtral(config: Config) -> ModelSpec:
    """Mixtral, whose checkpoints have other names than transformers 5."""
    legacy_names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    return model(config, lambda _: _layer(config), legacy_names=legacy_names)


def olmoe(config: Config) -> ModelSpec:
    """Mixtral's matrices, under transformers 5's names."""
    return replace(model(config, lambda _: _layer(config)), norms_each_head=False)
