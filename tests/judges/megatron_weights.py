"""Copy a transformers model's weights into this rank's part of a megatron-core GPTModel.

This is the judge's own account of Megatron's layouts, so it shares nothing with the library. Equal logits prove it.
"""

import torch
import torch.nn.functional as F
from megatron.core import parallel_state


@torch.no_grad()
def copy_weights(hf_model, chunk):
    """Fill every parameter of `chunk`, which must have no adapters yet."""
    text = getattr(hf_model.model, "language_model", hf_model.model)
    values = {}
    if chunk.pre_process:
        values["embedding.word_embeddings.weight"] = _vocabulary(text.embed_tokens.weight, chunk.vocab_size)
    if chunk.post_process:
        values["decoder.final_layernorm.weight"] = _gain(text.norm)
        values["output_layer.weight"] = _vocabulary(hf_model.lm_head.weight, chunk.vocab_size)
    for i, layer in enumerate(chunk.decoder.layers):
        values |= _under(f"decoder.layers.{i}", _layer(text.layers[layer.layer_number - 1], layer))

    targets = dict(chunk.named_parameters())
    targets |= {name: buffer for name, buffer in chunk.named_buffers() if name.endswith("router.expert_bias")}
    assert targets.keys() == values.keys(), sorted(targets.keys() ^ values.keys())
    for name, target in targets.items():
        assert target.shape == values[name].shape, (name, target.shape, values[name].shape)
        target.copy_(values[name])


def _tp(tensor, axis=0):
    group = parallel_state.get_tensor_model_parallel_group()
    return tensor.chunk(group.size(), axis)[group.rank()]


def _expert_tp(tensor, axis=0):
    group = parallel_state.get_expert_tensor_parallel_group()
    return tensor.chunk(group.size(), axis)[group.rank()]


def _under(prefix, values):
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _vocabulary(weight, padded_size):
    return _tp(F.pad(weight, (0, 0, 0, padded_size - len(weight))))


def _gain(norm):
    """Some families store a norm's gain less one. A large constant input normalises to ones and shows the true gain."""
    return norm(torch.full_like(norm.weight, 2.0**14))


def _layer(source, layer):
    if hasattr(source, "linear_attn"):
        attention = _delta_net(source.linear_attn)
    elif layer.config.multi_latent_attention:
        attention = _latent_attention(source.self_attn)
    else:
        attention = _attention(source.self_attn, layer.config)
    mlp = _moe(source.mlp, layer.mlp) if hasattr(source.mlp, "experts") else _dense_mlp(source.mlp)
    return {
        "input_layernorm.weight": _gain(source.input_layernorm),
        "pre_mlp_layernorm.weight": _gain(source.post_attention_layernorm),
        **_under("self_attention", attention),
        **_under("mlp", mlp),
    }


def _attention(source, config):
    groups, hidden = config.num_query_groups, config.hidden_size
    q = source.q_proj.weight
    # A gated q_proj has [query, gate] for each head. Megatron has a group's queries, then its gates.
    queries = q.view(-1, 2, config.kv_channels, hidden).unbind(1) if config.attention_output_gate else [q]
    parts = [*queries, source.k_proj.weight, source.v_proj.weight]
    qkv = torch.cat([part.reshape(groups, -1, hidden) for part in parts], 1).flatten(0, 1)
    values = {"linear_qkv.weight": _tp(qkv), "linear_proj.weight": _tp(source.o_proj.weight, 1)}
    if config.add_qkv_bias:
        biases = [projection.bias.view(groups, -1) for projection in (source.q_proj, source.k_proj, source.v_proj)]
        values["linear_qkv.bias"] = _tp(torch.cat(biases, 1).flatten())
    if config.qk_layernorm:
        values |= {"q_layernorm.weight": _gain(source.q_norm), "k_layernorm.weight": _gain(source.k_norm)}
    return values


def _latent_attention(source):
    values = {
        "linear_kv_down_proj.weight": source.kv_a_proj_with_mqa.weight,
        "kv_layernorm.weight": _gain(source.kv_a_layernorm),
        "linear_kv_up_proj.weight": _tp(source.kv_b_proj.weight),
        "linear_proj.weight": _tp(source.o_proj.weight, 1),
    }
    if source.q_lora_rank is None:
        return values | {"linear_q_proj.weight": _tp(source.q_proj.weight)}
    return values | {
        "linear_q_down_proj.weight": source.q_a_proj.weight,
        "q_layernorm.weight": _gain(source.q_a_layernorm),
        "linear_q_up_proj.weight": _tp(source.q_b_proj.weight),
    }


def _delta_net(source):
    qkv_sizes = [source.key_dim, source.key_dim, source.value_dim]
    if hasattr(source, "in_proj_qkvz"):  # Qwen3-Next stores [q, k, v, z] and [b, a] for each key head in turn
        heads = source.num_k_heads
        qkvz = source.in_proj_qkvz.weight.unflatten(0, (heads, -1))
        ba = source.in_proj_ba.weight.unflatten(0, (heads, -1))
        by_head = [*qkvz.split([size // heads for size in [*qkv_sizes, source.value_dim]], 1), *ba.chunk(2, 1)]
        parts = [part.flatten(0, 1) for part in by_head]
    else:
        parts = [*source.in_proj_qkv.weight.split(qkv_sizes)]
        parts += [source.in_proj_z.weight, source.in_proj_b.weight, source.in_proj_a.weight]
    return {
        "in_proj.weight": torch.cat([_tp(part) for part in parts]),
        "conv1d.weight": torch.cat([_tp(part) for part in source.conv1d.weight.split(qkv_sizes)]),
        "dt_bias": _tp(source.dt_bias),
        "A_log": _tp(source.A_log),
        "out_norm.weight": source.norm.weight,
        "out_proj.weight": _tp(source.out_proj.weight, 1),
    }


def _dense_mlp(source):
    return {
        "linear_fc1.weight": torch.cat([_tp(source.gate_proj.weight), _tp(source.up_proj.weight)]),
        "linear_fc2.weight": _tp(source.down_proj.weight, 1),
    }


def _moe(source, moe):
    values = {"router.weight": source.gate.weight}
    if moe.config.moe_router_enable_expert_bias:
        values["router.expert_bias"] = source.gate.e_score_correction_bias
    if hasattr(source, "shared_experts"):
        values |= _under("shared_experts", _dense_mlp(source.shared_experts))
    if hasattr(source, "shared_expert"):
        values |= _under("shared_experts", _dense_mlp(source.shared_expert))
        if hasattr(source, "shared_expert_gate"):
            values["shared_experts.gate_weight"] = source.shared_expert_gate.weight

    sequential = hasattr(moe.experts, "local_experts")
    for local, expert in enumerate(moe.local_expert_indices):
        fc1 = torch.cat([_expert_tp(half) for half in source.experts.gate_up_proj[expert].chunk(2)])
        fc2 = _expert_tp(source.experts.down_proj[expert], 1)
        for name, weight in {"linear_fc1": fc1, "linear_fc2": fc2}.items():
            key = f"local_experts.{local}.{name}.weight" if sequential else f"{name}.weight{local}"
            values[f"experts.{key}"] = weight
    return values
