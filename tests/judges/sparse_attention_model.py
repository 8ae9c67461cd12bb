"""DeepSeek-V3.2, which has no recipe in Bridge. This registers one: V3's, with megatron-core's sparse attention."""

from tests.judges import bridge_model  # noqa: F401

# isort: split
from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
from megatron.bridge.models.conversion.param_mapping import AutoMapping
from megatron.bridge.models.deepseek.common import get_common_mapping_list
from megatron.bridge.models.deepseek.deepseek_v3_bridge import DeepSeekV3Bridge
from megatron.bridge.models.mla_provider import MLAModelProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
from transformers import DeepseekV32ForCausalLM

MODEL_TYPE = "deepseek_v32"
_INDEXER = {f"linear_{name}.weight": f"{name}.weight" for name in ("wq_b", "wk", "weights_proj")}
_INDEXER |= {f"k_norm.{name}": f"k_norm.{name}" for name in ("weight", "bias")}


@DeepSeekV3Bridge.register_bridge(
    source=DeepseekV32ForCausalLM, target=GPTModel, provider=MLAModelProvider, model_type=MODEL_TYPE
)
class SparseAttentionBridge(DeepSeekV3Bridge):
    def provider_bridge(self, hf_pretrained):
        provider, hf = super().provider_bridge(hf_pretrained), hf_pretrained.config
        provider.transformer_layer_spec = specs.get_transformer_block_with_experimental_attention_variant_spec
        provider.experimental_attention_variant = "dsa"
        provider.dsa_indexer_n_heads, provider.dsa_indexer_head_dim = hf.index_n_heads, hf.index_head_dim
        provider.dsa_indexer_topk, provider.dsa_indexer_k_norm_epsilon = hf.index_topk, 1e-6
        provider.dsa_indexer_rotate_activation = False  # a rotation of queries and keys alike, for FP8's sake
        provider.sequence_parallel = True  # which that attention needs under TP
        return provider

    def mapping_registry(self):
        megatron, hf = "decoder.layers.*.self_attention.core_attention.indexer", "model.layers.*.self_attn.indexer"
        indexer = [AutoMapping(f"{megatron}.{own}", f"{hf}.{other}") for own, other in _INDEXER.items()]
        return MegatronMappingRegistry(*get_common_mapping_list(self.hf_config), *indexer)
