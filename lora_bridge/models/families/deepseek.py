"""DeepSeek-V3 and GLM-4.5: some dense layers, then routed and shared experts."""

from ..blocks import attention, latent_attention, mlp, model, moe, shared_expert
from ..config import Config
from ..site import Site
from ..spec import ModelSpec


def _feed_forward(config: Config, layer: int, dense_layers: int) -> list[Site]:
    if layer < config.size("first_k_dense_replace", default=dense_layers, least=0):
        return mlp(config, config.size("intermediate_size"))
    width = config.size("moe_intermediate_size")
    shared = width * config.size("n_shared_experts", default=1, least=0)
    return moe(config, width) + shared_expert(config, shared, "mlp.shared_experts")


def deepseek_v3(config: Config) -> ModelSpec:
    """With latent attention."""
    return model(config, lambda n: latent_attention(config) + _feed_forward(config, n, dense_layers=3))


def glm4_moe(config: Config) -> ModelSpec:
    """With grouped-query attention."""
    return model(config, lambda n: attention(config) + _feed_forward(config, n, dense_layers=1))
