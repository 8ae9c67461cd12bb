"""Gemma 4: experts beside a dense MLP, and full-attention layers with sizes of their own."""

from ..spec import EMBEDDINGS, Consumers, ExpertStorage, ModelSpec, Site, Vllm
from .blocks import attention, mlp, model, moe
from .config import Config


def _attention(config: Config, layer: int) -> list[Site]:
    full = config.full_attention(layer, "sliding_attention", interval=6) or layer == config.layers - 1
    keys_are_values = full and config.flag("attention_k_eq_v")
    listed, own = config.fields.get("per_layer_config"), {}
    if isinstance(listed, dict):
        own = next((v for k, v in listed.items() if str(k).zfill(9) == f"{layer:09}" and isinstance(v, dict)), {})
    elif full:
        own = {"head_dim": config.size("global_head_dim", default=512)}
        if keys_are_values and (groups := config.size("num_global_key_value_heads", default=0)):
            own["num_key_value_heads"] = groups
    return attention(config.overridden(own), head_dim=256, parts="qk" if keys_are_values else "qkv")


def gemma4(config: Config) -> ModelSpec:
    if config.size("num_kv_shared_layers", default=0, least=0):
        raise config.invalid("num_kv_shared_layers", "0: the small Gemma 4 models, which share keys, are not supported")
    feed_forward = mlp(config, config.size("intermediate_size"))
    if config.flag("enable_moe_block"):
        feed_forward += moe(config, config.size("moe_intermediate_size"), "experts", router="router.proj")
    vllm = Vllm(fused_experts=True, refuses=EMBEDDINGS, other_prefixes=("model.language_model.",))
    return model(
        config,
        lambda n: _attention(config, n) + feed_forward,
        storage=ExpertStorage(separate_in_v4=False),
        consumers=Consumers(vllm, sglang_lacks=None, megatron=False),
        tied=True,
    )
