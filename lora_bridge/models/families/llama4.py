"""Llama 4."""

from ..config import Config
from ..layers import attention, mlp, model, moe, shared_expert
from ..names import Prefixes
from ..site import Site
from ..spec import ExpertStorage, ModelSpec
from . import towers


def _feed_forward(config: Config, layer: int) -> list[Site]:
    listed, step = config.sequence("moe_layers", int), config.integer("interleave_moe_layer_step", default=1)
    is_sparse = (layer + 1) % step == 0 if listed is None else layer in listed
    if not is_sparse:
        return mlp(config, config.integer("intermediate_size_mlp"), "feed_forward")
    width = config.integer("intermediate_size")
    routed = moe(config, width, "feed_forward.experts", router="feed_forward.router")
    return routed + shared_expert(config, width, "feed_forward.shared_expert")


def llama4(config: Config) -> ModelSpec:
    """Llama 4, whose experts are held transposed, though transformers does not say so."""
    return model(
        config,
        lambda n: attention(config, head_dim=128) + _feed_forward(config, n),
        storage=ExpertStorage(transposed=True, hub_transposed=True, separate_in_v4=False),
        multimodal_prefixes=Prefixes("language_model.model.", "language_model.", base=""),
        others=towers.llama4(config),
    )
