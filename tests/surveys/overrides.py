"""What the published models have and a server's class takes for granted, where a tiny config lacks it."""

_SECTIONS = {"text_config": {"rope_parameters": {"mrope_section": [3, 3, 2]}}}
_HALF_ROTARY = {"text_config": {"rope_parameters": {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}}
_DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_ONE_DENSE_LAYER = {"mlp_layer_types": ["dense", "sparse", "sparse"]}
_LFM2 = {"block_dim": 64, "conv_dim": 64}

# For the config that transformers builds the model from.
OVERRIDES = {
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    **dict.fromkeys(("deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "hy_v3"), _ONE_DENSE_LAYER),
    "glm4v": _HALF_ROTARY,
    "glm4v_moe": {"text_config": _HALF_ROTARY["text_config"] | {"head_dim": 16, "use_qk_norm": False}},
    "qwen2_vl": _SECTIONS,
    "qwen2_5_vl": _SECTIONS,
    "qwen3_vl": _SECTIONS,
}

# For config.json alone: transformers ignores these.
PUBLISHED = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _DEEPSEEK,
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 24, "route_norm": True, "qk_norm": True},
    "lfm2": _LFM2,
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "phimoe": {"architectures": ["PhiMoEForCausalLM"]},
}
