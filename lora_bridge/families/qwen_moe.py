"""Qwen2-MoE, Qwen3-MoE and Qwen3-VL-MoE."""

from ..spec import Consumers, ExpertStorage, ModelSpec, Site, Vllm
from .blocks import attention, linear, mlp, model, moe, shared_expert
from .config import Config


def feed_forward(config: Config, layer: int, shared: bool) -> list[Site]:
    dense = config.sequence("mlp_only_layers", int) or []
    if layer in dense or (layer + 1) % config.size("decoder_sparse_step", default=1):
        return mlp(config, config.size("intermediate_size"))
    return sparse(config, shared)


def sparse(config: Config, shared: bool) -> list[Site]:
    sites = moe(config, config.size("moe_intermediate_size"))
    if shared:
        sites += shared_expert(config, config.size("shared_expert_intermediate_size", least=0), "mlp.shared_expert")
        sites += [linear("shared_gate", "mlp.shared_expert_gate", config.hidden, 1, "mlp.shared_experts", "none")]
    return sites


def qwen2_moe(config: Config) -> ModelSpec:
    vllm = Vllm(refuses=("shared_gate",), ignores=("router",), other_prefixes=("",))
    return model(config, lambda n: attention(config) + feed_forward(config, n, shared=True), consumers=Consumers(vllm))


def qwen3_moe(config: Config) -> ModelSpec:
    consumers = Consumers(Vllm(ignores=("router",)), art="separate")
    return model(config, lambda n: attention(config) + feed_forward(config, n, shared=False), consumers=consumers)


def qwen3_vl_moe(config: Config) -> ModelSpec:
    return model(
        config,
        lambda n: attention(config) + feed_forward(config, n, shared=False),
        storage=ExpertStorage(hub_transposed=True, separate_in_v4=False),
        consumers=Consumers(Vllm(fused_experts=True, ignores=("router",))),
    )
