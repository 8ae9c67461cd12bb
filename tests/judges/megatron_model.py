"""A transformers model as real megatron-core GPTModel chunks, on CPU ranks. Runs on megatron-core 0.16 and 0.21."""

import copy
import dataclasses
import functools
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.judges import megatron_cpu  # first, as it quiets megatron-core's import

# isort: split
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_tensor_model_parallel_region,
)
from megatron.core.transformer import MegatronModule, MLATransformerConfig, ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from tests.judges.megatron_weights import copy_weights


def world_size(tp=1, ep=1, pp=1, etp=1, **_):
    """The fewest ranks that hold this layout. Experts are spread over the same ranks as attention."""
    return math.lcm(tp, ep * etp) * pp


def build(hf_model, tp=1, ep=1, pp=1, etp=1, vpp=None, grouped=False, padded_vocab=None, **config_overrides):
    """This rank's chunks, in eval mode, holding `hf_model`'s weights. Every rank must call it.

    `grouped` picks TEGroupedMLP over SequentialMLP. `config_overrides` go to the TransformerConfig.
    """
    megatron_cpu.install()
    layout = {
        "tensor_model_parallel_size": tp,
        "expert_model_parallel_size": ep,
        "pipeline_model_parallel_size": pp,
        "expert_tensor_parallel_size": etp,
        "virtual_pipeline_model_parallel_size": vpp,
    }
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**layout, create_gloo_process_groups=False)

    if hf_model.config.model_type == "llama4_text":
        hf_model, config_overrides = _with_usual_names(hf_model), _llama4_settings(hf_model.config) | config_overrides
    text = getattr(hf_model.model, "language_model", hf_model.model)
    config = _config(text, layout | {"moe_grouped_gemm": grouped} | config_overrides)
    rope = text.config.rope_parameters
    stage = parallel_state.get_pipeline_model_parallel_rank()
    chunks = []
    for virtual in range(vpp or 1):
        vp_stage = virtual if vpp else None
        first = get_transformer_layer_offset(config, vp_stage)
        layers = text.layers[first : first + get_num_layers_to_build(config, vp_stage)]
        chunk = GPTModel(
            config,
            TransformerBlockSubmodules([_layer_spec(layer, config) for layer in layers], WrappedTorchNorm),
            vocab_size=padded_vocab or math.ceil(text.config.vocab_size / tp) * tp,
            max_sequence_length=text.config.max_position_embeddings,
            pre_process=stage == 0 and virtual == 0,
            post_process=stage == pp - 1 and virtual == (vpp or 1) - 1,
            position_embedding_type="rope",
            rotary_base=rope["rope_theta"],
            rotary_percent=rope.get("partial_rotary_factor", 1.0),
            vp_stage=vp_stage,
        )
        copy_weights(hf_model, chunk)
        chunk.unpadded_vocab_size = text.config.vocab_size
        chunks.append(chunk.eval())
    return chunks


class Multimodal(MegatronModule):
    """Holds a chunk under `language_model`, as Megatron-Bridge's vision-language models do."""

    def __init__(self, chunk):
        super().__init__(chunk.config)
        self.language_model = chunk


def language_model(chunk):
    chunk = getattr(chunk, "thinker", chunk)
    return getattr(chunk, "language_model", chunk)


def logits(chunks, ids):
    """The logits `[batch, sequence, vocabulary]`, on every rank. Gradients flow only without a pipeline."""
    chunks = list(map(language_model, chunks))
    (batch, length), inputs = ids.shape, _inputs(chunks[0], ids)
    config, vocabulary = chunks[0].config, chunks[0].unpadded_vocab_size
    if config.pipeline_model_parallel_size == 1:
        return gather_from_tensor_model_parallel_region(chunks[0](*inputs))[..., :vocabulary]

    with torch.no_grad():
        for chunk in chunks:  # with virtual chunks, the activations go round the stages once for each
            if not chunk.pre_process:
                hidden = torch.empty(length, batch, config.hidden_size, dtype=config.pipeline_dtype)
                dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
                chunk.set_input_tensor(hidden)
            output = chunk(*inputs).contiguous()
            if not chunk.post_process:
                dist.send(output, parallel_state.get_pipeline_model_parallel_next_rank())
    if chunks[-1].post_process:
        output = gather_from_tensor_model_parallel_region(output)
    else:
        output = output.new_empty(batch, length, chunks[-1].vocab_size)
    last = parallel_state.get_pipeline_model_parallel_last_rank()
    dist.broadcast(output, last, parallel_state.get_pipeline_model_parallel_group())
    return output[..., :vocabulary]


def backward(chunks, ids):
    """Leave the gradients of the next token's cross-entropy in this rank's one chunk."""
    (chunk,) = (getattr(chunk, "language_model", chunk) for chunk in chunks)
    previous, following = (
        parallel_state.get_pipeline_model_parallel_prev_rank(),
        parallel_state.get_pipeline_model_parallel_next_rank(),
    )
    hidden = torch.empty(*reversed(ids.shape), chunk.config.hidden_size)
    if not chunk.pre_process:
        dist.recv(hidden, previous)
        chunk.set_input_tensor(hidden.requires_grad_())
    output = chunk(*_inputs(chunk, ids))
    if chunk.post_process:
        whole = gather_from_tensor_model_parallel_region(output)[..., : chunk.unpadded_vocab_size]
        F.cross_entropy(whole[:, :-1].mT, ids[:, 1:]).backward()
    else:
        dist.send(output.detach().contiguous(), following)
        dist.recv(hidden, following)
        output.backward(hidden)
    if not chunk.pre_process:
        dist.send(hidden.grad.contiguous(), previous)


def _inputs(chunk, ids):
    batch, length = ids.shape
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    axes = [3] if chunk.position_embedding_type == "mrope" else []  # for text, time, height and width are equal
    return ids, torch.arange(length).expand(*axes, batch, length), future


def _config(text, overrides):
    hf = text.config
    settings = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "num_attention_heads": hf.num_attention_heads,
        "ffn_hidden_size": getattr(hf, "intermediate_size", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
    }
    latent = hasattr(hf, "kv_lora_rank")
    settings |= _latent_attention_settings(hf) if latent else _attention_settings(text)
    settings |= _delta_net_settings(text) | _moe_settings(text) | overrides
    return (MLATransformerConfig if latent else TransformerConfig)(**settings)


def _with_usual_names(llama4):
    """A copy for reading weights from, with its experts as `[E, out, in]`."""
    llama4 = copy.deepcopy(llama4)
    for layer in llama4.model.layers:
        layer.mlp = block = layer.feed_forward
        if hasattr(block, "experts"):
            block.gate = block.router
            for weight in block.experts.parameters():
                weight.data = weight.data.mT
    return llama4


def _llama4_settings(hf):
    """Those that ms-swift's bridge gives it."""
    return {
        "qk_l2_norm": hf.use_qk_norm,
        "no_rope_freq": [1 - has_rope for has_rope in hf.no_rope_layers],
        "moe_apply_probs_on_input": True,
        "rotary_interleaved": True,
        "moe_router_score_function": "sigmoid",
        "ffn_hidden_size": hf.intermediate_size_mlp,
    }


def _attention_settings(text):
    attention = next(layer.self_attn for layer in text.layers if hasattr(layer, "self_attn"))
    return {
        "num_query_groups": text.config.num_key_value_heads,
        "kv_channels": attention.head_dim,
        "add_qkv_bias": attention.q_proj.bias is not None,
        "qk_layernorm": hasattr(attention, "q_norm"),
        "attention_output_gate": attention.q_proj.out_features == 2 * attention.o_proj.in_features,
    }


def _latent_attention_settings(hf):
    return {
        "q_lora_rank": hf.q_lora_rank,
        "kv_lora_rank": hf.kv_lora_rank,
        "qk_head_dim": hf.qk_nope_head_dim,
        "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
        "v_head_dim": hf.v_head_dim,
        "kv_channels": hf.v_head_dim,
        "qk_layernorm": True,
        "rope_type": "rope",
        "rotary_base": hf.rope_parameters["rope_theta"],
        "rotary_scaling_factor": 1.0,
    }


def _delta_net_settings(text):
    pattern = [int(hasattr(layer, "linear_attn")) for layer in text.layers]
    if not any(pattern):
        return {}
    same_names = ["conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads"]
    settings = {f"linear_{name}": getattr(text.config, f"linear_{name}") for name in same_names}
    if "gdn_kernel_backend" in {field.name for field in dataclasses.fields(TransformerConfig)}:
        settings["gdn_kernel_backend"] = "torch"
    return settings | {
        "experimental_attention_variant": "gated_delta_net",
        "linear_attention_freq": pattern,
        "deterministic_mode": True,
    }


def _moe_settings(text):
    pattern = [int(hasattr(layer.mlp, "experts")) for layer in text.layers]
    if not any(pattern):
        return {}
    hf, moe = text.config, text.layers[pattern.index(1)].mlp
    count, _, width = moe.experts.down_proj.shape
    settings = {
        "num_moe_experts": count,
        "moe_ffn_hidden_size": width,
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_router_topk": hf.num_experts_per_tok,
        "moe_router_pre_softmax": not getattr(hf, "norm_topk_prob", True),
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "allgather",
    }
    if shared := getattr(moe, "shared_expert", None) or getattr(moe, "shared_experts", None):
        settings["moe_shared_expert_intermediate_size"] = shared.down_proj.in_features
        settings["moe_shared_expert_gate"] = hasattr(moe, "shared_expert_gate")
    if hasattr(moe.gate, "e_score_correction_bias"):
        settings |= {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": hf.routed_scaling_factor,
        }
        if hf.n_group > 1:
            settings |= {"moe_router_num_groups": hf.n_group, "moe_router_group_topk": hf.topk_group}
    return settings


def _layer_spec(hf_layer, config):
    is_moe = hasattr(hf_layer.mlp, "experts")
    spec = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts if is_moe else None,
        moe_grouped_gemm=False,
        qk_layernorm=config.qk_layernorm,
        qk_l2_norm=config.qk_l2_norm,
        multi_latent_attention=config.multi_latent_attention,
        normalization="RMSNorm",
    )
    parts = spec.submodules
    if hasattr(hf_layer, "linear_attn"):
        linears = GatedDeltaNetSubmodules(
            in_proj=ColumnParallelLinear, out_norm=WrappedTorchNorm, out_proj=RowParallelLinear
        )
        parts.self_attention = ModuleSpec(GatedDeltaNet, submodules=linears)
    elif config.multi_latent_attention:
        attention = parts.self_attention.submodules
        attention.core_attention = megatron_cpu.LatentDotProductAttention
        attention.linear_q_down_proj = attention.linear_kv_down_proj = megatron_cpu.TELinear
    if is_moe and config.moe_grouped_gemm:
        _use_grouped_experts(parts.mlp)
    return spec


def _use_grouped_experts(moe):
    linears = {"linear_fc1": megatron_cpu.ColumnGroupedLinear, "linear_fc2": megatron_cpu.RowGroupedLinear}
    if isinstance(moe, ModuleSpec):  # 0.16
        moe.submodules.experts = ModuleSpec(experts.TEGroupedMLP, submodules=MLPSubmodules(**linears))
    else:
        submodules = experts.GroupedMLPSubmodules(**linears)
        moe.keywords["submodules"].experts = functools.partial(experts.TEGroupedMLP, submodules=submodules)
