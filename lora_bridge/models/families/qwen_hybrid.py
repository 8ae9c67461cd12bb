"""Qwen3-Next, Qwen3.5 and Qwen3.6: Gated DeltaNet layers between layers of gated attention."""

from ..config import Config
from ..layers import attention, delta_net, mlp, model
from ..site import Site
from ..spec import ExpertStorage, ModelSpec
from . import towers
from .qwen_moe import feed_forward, sparse

_NEVER_SEPARATE = ExpertStorage(separate_in_v4=False)


def _mixer(config: Config, layer: int, by_key_head: bool = False) -> list[Site]:
    if config.full_attention(layer, "linear_attention", interval=4):
        return attention(config, head_dim=256, gated=True)
    return delta_net(config, by_key_head)


def qwen3_next(config: Config) -> ModelSpec:
    """Qwen3-Next, with DeltaNet's projections packed by key head."""
    return model(config, lambda n: _mixer(config, n, by_key_head=True) + feed_forward(config, n, shared=True))


def qwen3_5(config: Config) -> ModelSpec:
    """The dense models."""
    dense = mlp(config, config.integer("intermediate_size"))
    return model(config, lambda n: _mixer(config, n) + dense, storage=_NEVER_SEPARATE, others=towers.qwen(config))


def qwen3_5_moe(config: Config) -> ModelSpec:
    """Qwen3.5-MoE, with routed experts and a shared one in every layer."""
    experts = sparse(config, shared=True)
    return model(config, lambda n: _mixer(config, n) + experts, storage=_NEVER_SEPARATE, others=towers.qwen(config))
