"""Qwen2-MoE, Qwen3-MoE and Qwen3-VL-MoE."""

from ..config import Config
from ..layers import attention, linear, mlp, model, moe, shared_expert
from ..site import Role, Site
from ..spec import ExpertStorage, ModelSpec
from . import towers


def feed_forward(config: Config, layer: int, shared: bool) -> list[Site]:
    """Experts, unless the config makes this layer dense."""
    dense = config.sequence("mlp_only_layers", int) or []
    if layer in dense or (layer + 1) % config.integer("decoder_sparse_step", default=1):
        return mlp(config, config.integer("intermediate_size"))
    return sparse(config, shared)


def sparse(config: Config, shared: bool) -> list[Site]:
    """Routed experts and, if `shared`, one more with a gate of its own."""
    sites = moe(config, config.integer("moe_intermediate_size"))
    if shared:
        sites += shared_expert(config, config.integer("shared_expert_intermediate_size", least=0), "mlp.shared_expert")
        sites += [linear(Role.SHARED_EXPERT_GATE, "mlp.shared_expert_gate", config.hidden, 1)]
    return sites


def qwen2_moe(config: Config) -> ModelSpec:
    """Qwen2-MoE, with a shared expert."""
    return model(config, lambda n: attention(config) + feed_forward(config, n, shared=True))


def qwen3_moe(config: Config) -> ModelSpec:
    """Qwen3-MoE, with no shared expert."""
    return model(config, lambda n: attention(config) + feed_forward(config, n, shared=False))


def qwen3_vl_moe(config: Config) -> ModelSpec:
    """Qwen3-MoE's matrices, with the experts published transposed."""
    storage = ExpertStorage(hub_transposed=True, separate_in_v4=False)
    return model(
        config,
        lambda n: attention(config) + feed_forward(config, n, shared=False),
        storage=storage,
        others=towers.qwen(config, deepstack=True),
    )
