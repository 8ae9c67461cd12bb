"""Tiny transformers models, one per family, that build the same way on transformers 4.57 and 5.

Sizes differ from each other, so that a transposed tensor cannot fit by luck, except where the real model is square
too. All of them divide by a tensor parallel size of 2.
"""

import copy
import json
import zlib
from pathlib import Path

import torch
import transformers
from torch import nn

TOKENS = [[3, 17, 42, 8, 25, 51, 12, 33, 5, 47, 20, 38], [29, 6, 54, 14, 45, 9, 36, 22, 49, 4, 31, 18]]

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = _COMMON | {"head_dim": 8}
# These families have no head_dim field: their heads tile the hidden size.
_TILED = _COMMON | {"hidden_size": 32}

_QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
_QWEN3_MOE = _QWEN_MOE | {"norm_topk_prob": True}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 14}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 10,
    "n_shared_experts": 3,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}

_HYBRID = _DENSE | {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 4,
}
_QWEN3_5 = _HYBRID | {
    "head_dim": 16,
    "attn_output_gate": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_QWEN3_5_MOE = {k: v for k, v in _QWEN3_5.items() if k != "intermediate_size"} | _QWEN_MOE | _SHARED_EXPERT
_QWEN3_VL_MOE = {
    **_DENSE,
    **_QWEN3_MOE,
    "rope_theta": 10000.0,
    "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
_LLAMA4 = _DENSE | {
    "num_local_experts": 4,
    "num_experts_per_tok": 1,
    "intermediate_size": 10,
    "intermediate_size_mlp": 40,
    "interleave_moe_layer_step": 2,
}
_GEMMA4 = _DENSE | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 10,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "attention_k_eq_v": True,
    "global_head_dim": 16,
    "num_attention_heads": 8,
    "num_global_key_value_heads": 4,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 64,
    "tie_word_embeddings": True,
}

_QWEN_VISION = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 36,
        "num_heads": 2,
        "out_hidden_size": 24,
        "patch_size": 2,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [],
    },
    "image_token_id": 60,
    "video_token_id": 61,
    "vision_start_token_id": 62,
    "vision_end_token_id": 63,
}
_LLAMA4_VISION = {
    "vision_config": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 2,
        "projector_input_dim": 36,
        "projector_output_dim": 36,
        "vision_output_dim": 36,
    },
    "image_token_index": 60,
    "boi_token_index": 62,
    "eoi_token_index": 63,
}
_GEMMA4_VISION = {
    "vision_config": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 36,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "patch_size": 2,
        "position_embedding_size": 16,
    },
    "audio_config": None,
    "audio_token_id": 59,
    "image_token_id": 60,
    "video_token_id": 61,
    "boi_token_id": 62,
    "eoi_token_id": 63,
}


def _text(model_type: str, architecture: str, fields: dict) -> dict:
    return {"model_type": model_type, "architectures": [architecture], **fields}


def _multimodal(model_type: str, architecture: str, text: dict, vision: dict) -> dict:
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": {"model_type": f"{model_type}_text", **text},
        **vision,
    }


CONFIGS: dict[str, dict] = {
    "llama": _text("llama", "LlamaForCausalLM", _DENSE),
    "mistral": _text("mistral", "MistralForCausalLM", _DENSE | {"sliding_window": None}),
    "qwen2": _text("qwen2", "Qwen2ForCausalLM", _TILED),
    "qwen3": _text("qwen3", "Qwen3ForCausalLM", _DENSE),
    "qwen2_moe": _text("qwen2_moe", "Qwen2MoeForCausalLM", _TILED | _QWEN_MOE | _SHARED_EXPERT),
    "qwen3_moe": _text("qwen3_moe", "Qwen3MoeForCausalLM", _DENSE | _QWEN3_MOE),
    "qwen3_next": _text("qwen3_next", "Qwen3NextForCausalLM", _HYBRID | _QWEN3_MOE | _SHARED_EXPERT | {"head_dim": 16}),
    "qwen3_5": _text("qwen3_5_text", "Qwen3_5ForCausalLM", _QWEN3_5),
    "qwen3_5_vl": _multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration", _QWEN3_5, _QWEN_VISION),
    "qwen3_5_moe": _text("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _QWEN3_5_MOE),
    "qwen3_5_moe_vl": _multimodal("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", _QWEN3_5_MOE, _QWEN_VISION),
    "qwen3_vl_moe": _multimodal("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", _QWEN3_VL_MOE, _QWEN_VISION),
    "mixtral": _text("mixtral", "MixtralForCausalLM", _DENSE | _LOCAL_EXPERTS | {"intermediate_size": 10}),
    # H = I, so down_proj is square. The length is the one that its default YaRN settings assume.
    "gpt_oss": _text(
        "gpt_oss",
        "GptOssForCausalLM",
        _DENSE | _LOCAL_EXPERTS | {"intermediate_size": 24, "sliding_window": 8, "max_position_embeddings": 131072},
    ),
    "deepseek_v3": _text(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        {
            **_COMMON,
            **_ROUTED_EXPERTS,
            "num_key_value_heads": 4,  # latent attention has no groups
            "q_lora_rank": 12,
            "kv_lora_rank": 18,
            "qk_nope_head_dim": 8,
            "qk_rope_head_dim": 4,
            "v_head_dim": 16,
        },
    ),
    "glm4_moe": _text("glm4_moe", "Glm4MoeForCausalLM", _DENSE | _ROUTED_EXPERTS),
    # H = 2I, so gate_up_proj is square.
    "olmoe": _text(
        "olmoe", "OlmoeForCausalLM", _TILED | {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16}
    ),
    "llama4": _text("llama4_text", "Llama4ForCausalLM", _LLAMA4),
    "llama4_vl": _multimodal("llama4", "Llama4ForConditionalGeneration", _LLAMA4, _LLAMA4_VISION),
    "gemma4": _text("gemma4_text", "Gemma4ForCausalLM", _GEMMA4),
    "gemma4_vl": _multimodal("gemma4", "Gemma4ForConditionalGeneration", _GEMMA4, _GEMMA4_VISION),
}


def seeded(name: str, shape: torch.Size) -> torch.Tensor:
    """Standard normal values that depend on nothing but the name and the shape."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def instantiate(config: dict | str | Path) -> nn.Module:
    """The model of a config dict, a name in CONFIGS or a folder with a config.json, as transformers initialises it."""
    if not isinstance(config, dict):
        config = CONFIGS.get(config) or json.loads((Path(config) / "config.json").read_text())
    # transformers edits nested dicts in place.
    fields = copy.deepcopy(config)
    parsed = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    options = {"dtype": torch.float32}
    if not transformers.__version__.startswith("4."):
        # The grouped kernels want widths that are multiples of 16 bytes.
        options["experts_implementation"] = "eager"
    return getattr(transformers, config["architectures"][0])._from_config(parsed, **options)


def build(config: dict | str | Path) -> nn.Module:
    """The model in fp32 and eval mode, with every weight seeded by its name."""
    model = instantiate(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = seeded(name, parameter.shape)
            if parameter.ndim > 1:
                parameter.copy_(noise * max(parameter.shape[-1], _COMMON["hidden_size"]) ** -0.5)
            elif bool((parameter == 1).all()) and not name.endswith("dt_bias"):
                # A norm's gain stays near neutral, which is 1 in most families and 0 in the rest.
                parameter.copy_(1 + 0.1 * noise)
            else:
                parameter.copy_(0.1 * noise)
    return model


def logits(model: nn.Module) -> torch.Tensor:
    """The model's logits on TOKENS."""
    with torch.no_grad():
        return model(input_ids=torch.tensor(TOKENS), use_cache=False).logits
