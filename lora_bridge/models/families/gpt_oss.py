"""gpt-oss."""

from ..config import Config
from ..layers import attention, model, moe
from ..spec import ExpertStorage, ModelSpec


def gpt_oss(config: Config) -> ModelSpec:
    """gpt-oss, whose experts are held transposed, with gate and up rows alternating."""
    experts = moe(config, config.integer("intermediate_size"), router="mlp.router", alternating=True)
    storage = ExpertStorage(transposed=True, flagged=True, hub_transposed=True, separate_in_v4=False)
    return model(config, lambda _: attention(config, head_dim=64) + experts, storage=storage)
