"""Llama, Mistral, Qwen2 and Qwen3."""

from ..spec import EMBEDDINGS, Consumers, ModelSpec, Vllm
from .blocks import attention, mlp, model
from .config import Config


def _dense(config: Config, consumers: Consumers, head_dim: int | None = None) -> ModelSpec:
    sites = attention(config, head_dim) + mlp(config, config.size("intermediate_size"))
    return model(config, lambda _: sites, consumers=consumers)


def llama(config: Config) -> ModelSpec:
    return _dense(config, Consumers(Vllm(other_prefixes=("",))))


def mistral(config: Config) -> ModelSpec:
    return _dense(config, Consumers(Vllm(refuses=EMBEDDINGS)))


def qwen3(config: Config) -> ModelSpec:
    return _dense(config, Consumers(art="separate"), head_dim=128)
