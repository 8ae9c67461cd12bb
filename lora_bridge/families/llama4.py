"""Llama 4: experts are held transposed, and transformers does not tell PEFT so."""

from ..spec import Consumers, ExpertStorage, ModelSpec, Site, Vllm
from .blocks import attention, mlp, model, moe, shared_expert
from .config import Config


def _feed_forward(config: Config, layer: int) -> list[Site]:
    listed, step = config.sequence("moe_layers", int), config.size("interleave_moe_layer_step", default=1)
    if (layer + 1) % step if listed is None else layer not in listed:
        return mlp(config, config.size("intermediate_size_mlp"), "feed_forward")
    width = config.size("intermediate_size")
    routed = moe(config, width, "feed_forward.experts", router="feed_forward.router")
    return routed + shared_expert(config, width, "feed_forward.shared_expert")


def llama4(config: Config) -> ModelSpec:
    return model(
        config,
        lambda n: attention(config, head_dim=128) + _feed_forward(config, n),
        storage=ExpertStorage(transposed=True, hub_transposed=True, separate_in_v4=False),
        consumers=Consumers(
            Vllm(rotary_head=config.size("head_dim", default=128), wraps_weights=True),
            sglang_lacks=None,
            megatron=False,
        ),
        multimodal_prefixes=("language_model.model.", "language_model."),
    )
