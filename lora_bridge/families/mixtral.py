"""Mixtral and OLMoE: attention and routed experts in every layer."""

from ..spec import Consumers, ModelSpec, Site, Vllm
from .blocks import attention, model, moe
from .config import Config


def _layer(config: Config) -> list[Site]:
    return attention(config) + moe(config, config.size("intermediate_size"))


def mixtral(config: Config) -> ModelSpec:
    legacy_names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    return model(
        config, lambda _: _layer(config), legacy_names=legacy_names, consumers=Consumers(Vllm(stacked_weights=False))
    )


def olmoe(config: Config) -> ModelSpec:
    return model(config, lambda _: _layer(config), consumers=Consumers(Vllm(ignores=("router",), other_prefixes=("",))))
