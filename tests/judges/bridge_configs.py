"""What tiny configs need before Megatron-Bridge builds their models."""

_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
_UNTIED = {"tie_word_embeddings": False}
_DENSE, _WITH_VALUES = {"enable_moe_block": False, "vocab_size": 128}, {"attention_k_eq_v": False}
_GEMMA4 = [_WITH_VALUES, _DENSE, _DENSE | _WITH_VALUES]

# By model type: fields that Bridge reads from the published config, or sizes that it assumes.
FIELDS = {
    "deepseek_v4": {"rope_parameters": {"compress": _YARN}},
    "falcon_h1": {
        "mamba_conv_bias": True,
        "mamba_n_groups": 2,
        "mamba_norm_before_gate": False,
        "mamba_rms_norm": True,
    },
    "glm4_moe_lite": {"first_k_dense_replace": 2},
    "glm_moe_dsa": {"indexer_types": ["full"] * 3},
    "hy_v3": {"first_k_dense_replace": 2},
    "glm4v_moe": {
        "text_config": {
            "use_qk_norm": False,
            "partial_rotary_factor": 0.5,
            "head_dim": 128,
            "rope_parameters": {"mrope_section": [8, 12, 12]},
        }
    },
    "mistral3": _UNTIED
    | {
        "text_config": _UNTIED
        | {"rope_parameters": {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": 128}}
    },
    "muse_glimmer": {"out_hidden_size": 256},
    "olmoe": {"num_key_value_heads": 4},
    "qwen2_5_vl": {"text_config": {"hidden_size": 512, "head_dim": 128}},
    "qwen4_exp": {"text_config": {"rope_parameters": {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}}},
}
# Changes that give a model other kinds of module.
VARIANTS = {
    "deepseek_v3": [{"q_lora_rank": None}],
    "gemma4": [{"text_config": fields} for fields in _GEMMA4],
    "gemma4_text": _GEMMA4,
    "glm_moe_dsa": [{"indexer_types": ["full", "shared", "full"]}],
}
# By architecture, where Bridge's registration does not state the published config's type.
MODEL_TYPES = {
    "KimiK25ForConditionalGeneration": "kimi_k25",
    "NemotronH_Nano_VL_V2": "NemotronH_Nano_VL_V2",
    "SarvamMLAForCausalLM": "sarvam_mla",
    "SarvamMoEForCausalLM": "sarvam_moe",
}
# What a second config multiplies, so that no rule holds by the accident of one set of sizes.
OTHER_SIZES = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 3,
    "moe_intermediate_size": 3,
    "linear_num_value_heads": 2,
}
# Their rotary embeddings fit one size of head, which is the hidden size over the count of heads.
SAME_HEADS = ("ernie4_5_vl_moe", "qwen2_5_vl")
# Under tensor parallelism, these fail in Bridge with no adapter, or need a GPU.
WITHOUT_TP = ("olmoe", "qwen3_vl", "qwen3_vl_moe")
