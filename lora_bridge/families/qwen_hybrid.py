"""Qwen3-Next, Qwen3.5 and Qwen3.6: Gated DeltaNet layers between layers of gated attention."""

from ..spec import EMBEDDINGS, Consumers, ExpertStorage, ModelSpec, Site, Vllm
from .blocks import attention, delta_net, mlp, model
from .config import Config
from .qwen_moe import feed_forward, sparse


def _mixer(config: Config, layer: int, by_key_head: bool = False) -> list[Site]:
    if config.full_attention(layer, "linear_attention", interval=4):
        return attention(config, head_dim=256, gated=True)
    return delta_net(config, by_key_head)


def qwen3_next(config: Config) -> ModelSpec:
    return model(
        config,
        lambda n: _mixer(config, n, by_key_head=True) + feed_forward(config, n, shared=True),
        consumers=Consumers(Vllm(refuses=EMBEDDINGS, ignores=("router",)), sglang_lacks=("qkv", "delta")),
    )


def _qwen3_5(config: Config, after_mixer: list[Site]) -> ModelSpec:
    vllm = Vllm(fused_experts=config.multimodal, ignores=("router",), other_prefixes=("model.language_model.",))
    return model(
        config,
        lambda n: _mixer(config, n) + after_mixer,
        storage=ExpertStorage(separate_in_v4=False),
        consumers=Consumers(vllm, sglang_lacks=() if config.multimodal else ("qkv", "delta"), art="fused"),
    )


def qwen3_5(config: Config) -> ModelSpec:
    return _qwen3_5(config, mlp(config, config.size("intermediate_size")))


def qwen3_5_moe(config: Config) -> ModelSpec:
    return _qwen3_5(config, sparse(config, shared=True))
