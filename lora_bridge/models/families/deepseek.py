"""DeepSeek-V3 and GLM-4.5: some dense layers, then routed and shared experts."""

from ..config import Config
from ..layers import attention, latent_attention, mlp, model, moe, shared_expert
from ..site import Site
from ..spec import ModelSpec


def _feed_forward(config: Config, layer: int, dense_layers: int) -> list[Site]:
    if layer < config.integer("first_k_dense_replace", default=dense_layers, least=0):
        return mlp(config, config.integer("intermediate_size"))
    width = config.integer("moe_intermediate_size")
    shared = width * config.integer("n_shared_experts", default=1, least=0)
    return moe(config, width) + shared_expert(config, shared, "mlp.shared_experts")


def deepseek_v3(config: Config) -> ModelSpec:
    """DeepSeek V3, with latent attention."""
    return model(config, lambda n: latent_attention(config) + _feed_forward(config, n, dense_layers=3))


def glm4_moe(config: Config) -> ModelSpec:
    """GLM-4.5, with DeepSeek's experts and grouped-query attention."""
    return model(config, lambda n: attention(config) + _feed_forward(config, n, dense_layers=1))
