"""DeepSeek-V3 and GLM-4.5: some dense layers, then routed and shared experts."""

from ..spec import EMBEDDINGS, Consumers, ModelSpec, Site, Vllm
from .blocks import attention, latent_attention, mlp, model, moe, shared_expert
from .config import Config


def _feed_forward(config: Config, layer: int, dense_layers: int) -> list[Site]:
    if layer < config.size("first_k_dense_replace", default=dense_layers, least=0):
        return mlp(config, config.size("intermediate_size"))
    width = config.size("moe_intermediate_size")
    shared = width * config.size("n_shared_experts", default=1, least=0)
    return moe(config, width) + shared_expert(config, shared, "mlp.shared_experts")


def deepseek_v3(config: Config) -> ModelSpec:
    vllm = Vllm(refuses=EMBEDDINGS, ignores=("router",), stacked_weights=False, wraps_weights=True)
    return model(
        config,
        lambda n: latent_attention(config) + _feed_forward(config, n, dense_layers=3),
        consumers=Consumers(vllm, router_bias=True),
    )


def glm4_moe(config: Config) -> ModelSpec:
    return model(
        config,
        lambda n: attention(config) + _feed_forward(config, n, dense_layers=1),
        consumers=Consumers(Vllm(refuses=EMBEDDINGS), router_bias=True),
    )
