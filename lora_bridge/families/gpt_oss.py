"""gpt-oss: experts are held transposed, with gate and up rows alternating."""

from ..spec import EMBEDDINGS, Consumers, ExpertStorage, ModelSpec, Vllm
from .blocks import attention, model, moe
from .config import Config


def gpt_oss(config: Config) -> ModelSpec:
    experts = moe(config, config.size("intermediate_size"), router="mlp.router", alternating=True)
    return model(
        config,
        lambda _: attention(config, head_dim=64) + experts,
        storage=ExpertStorage(transposed=True, flagged=True, hub_transposed=True, separate_in_v4=False),
        consumers=Consumers(Vllm(fused_experts=True, refuses=EMBEDDINGS, wraps_weights=True)),
    )
