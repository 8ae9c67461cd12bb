"""Tiny models that Megatron trains, but that have no hand-written family. They need transformers 5."""

import json
import re
from unittest.mock import patch

import peft
import torch

from tests.judges import tiny_models
from tests.judges.tiny_models import CONFIGS as FAMILIES

_DEEPSEEK, _QWEN3_VL_MOE = FAMILIES["deepseek_v3"], FAMILIES["qwen3_vl_moe"]
# The indexer picks 5 of 12 tokens, so it changes the logits. With few heads, its ReLU would leave scores tied at zero.
_SPARSE_ATTENTION = _DEEPSEEK | {"index_topk": 5, "index_n_heads": 14, "index_head_dim": 6}
_NEMOTRON_H = {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "vocab_size": 64,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "mamba_num_heads": 4,
    "mamba_head_dim": 7,
    "ssm_state_size": 5,
    "n_groups": 2,
    "chunk_size": 4,
}
_UNGATED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 10,
    "moe_shared_expert_intermediate_size": 14,
    "moe_latent_size": 18,
}

CONFIGS = {
    "kimi_k2": _DEEPSEEK | {"model_type": "kimi_k2"},
    "deepseek_v32": _SPARSE_ATTENTION | {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]},
    "glm_moe_dsa": {
        **_SPARSE_ATTENTION,
        "model_type": "glm_moe_dsa",
        "architectures": ["GlmMoeDsaForCausalLM"],
        "indexer_rope_interleave": True,
        "num_hidden_layers": 3,
        "indexer_types": ["full", "shared", "full"],  # a layer may have no indexer, and use the last one's picks
    },
    "minimax_m2": FAMILIES["mixtral"] | {"model_type": "minimax_m2", "architectures": ["MiniMaxM2ForCausalLM"]},
    "nemotron_h": _NEMOTRON_H | _UNGATED_EXPERTS | {"hybrid_override_pattern": "ME*-"},
    "nemotron_h_dense": _NEMOTRON_H | {"hybrid_override_pattern": "M-*M"},
    "qwen3_vl": {
        **_QWEN3_VL_MOE,
        "model_type": "qwen3_vl",
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "text_config": _QWEN3_VL_MOE["text_config"] | {"model_type": "qwen3_vl_text"},
        "vision_config": _QWEN3_VL_MOE["vision_config"] | {"depth": 3, "deepstack_visual_indexes": [0, 2]},
    },
}


def build(name):
    """Kimi K2's own code is DeepSeek-V3's."""
    return tiny_models.build(_DEEPSEEK if name == "kimi_k2" else CONFIGS[name])


def save_base(name, folder):
    build(name).save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": CONFIGS[name]["model_type"]}))


def targets(name, pattern):
    """The fields of a LoraConfig for the linear modules, routers and experts whose names have this pattern."""
    base = build(name)
    linears = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    others = [name for name, _ in base.named_parameters() if ".experts." in name or name.endswith(".gate.weight")]
    modules, parameters = (list(filter(re.compile(pattern).search, names)) for names in (linears, others))
    # In a list, PEFT would take a dense MLP's names for the experts'.
    return {"target_modules": "|".join(modules) or [], "target_parameters": parameters or None}


def with_all_of_mamba():
    """PEFT refuses Mamba's out_proj, which a fused kernel goes around. Megatron adapts it, and torch code calls it."""
    return patch.object(peft.tuners.tuners_utils, "_check_lora_target_modules_mamba")
