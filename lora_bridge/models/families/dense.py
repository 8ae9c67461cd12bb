"""Models with attention and one MLP in every layer."""

from ..config import Config
from ..layers import attention, mlp, model
from ..spec import ModelSpec


def llama(config: Config, head_dim: int | None = None) -> ModelSpec:
    """Mistral and Qwen2 have the same matrices."""
    sites = attention(config, head_dim) + mlp(config, config.integer("intermediate_size"))
    return model(config, lambda _: sites)


def qwen3(config: Config) -> ModelSpec:
    """Qwen3, whose heads have a size of their own by default."""
    return llama(config, head_dim=128)
