"""For the model types that the rules cannot shrink: fields for the default config, and for the tiny one."""

_GEMMA4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
_INDEXER = {f"indexer_{name}": size for name, size in {"n_heads": 2, "kv_heads": 1, "head_dim": 16}.items()}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_SECTIONS = {"rope_parameters": {"mrope_section": [3, 3, 2]}}
_FEATURES = {"adapter_config": {"vision_feature_layer": [2, 1]}}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}


def tiny(**fields):
    return {"tiny": fields}


def defaults(**fields):
    return {"defaults": fields}


OVERRIDES = {
    "chameleon": tiny(vocabulary_map={"<image>": 100}),
    "dbrx": tiny(attn_config={"rope_theta": 10000.0}, ffn_config={"hidden_size": 64}),
    "cosmos3_edge": tiny(text_config=_SECTIONS),
    "deepseek_ocr2": tiny(text_config={"mlp_layer_types": ["dense", "sparse", "sparse"], "num_experts_per_tok": 2}),
    "diffusion_gemma": tiny(text_config=_GEMMA4),
    "dory": tiny(n_input_layers=1, n_recurrent_layers=1, n_output_layers=1),
    "dots1": defaults(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2, first_k_dense_replace=1),
    "emu3": tiny(vocabulary_map={"<image>": 100, "<|extra_200|>": 101}),
    "ernie4_5_vl_moe": tiny(text_config=_SECTIONS),
    "falcon_h1": tiny(mamba_d_ssm=64),
    "gemma3n_text": tiny(**_SHARED_KEYS, intermediate_size=[80] * 4, activation_sparsity_pattern=[0.0] * 4),
    "gemma4": tiny(text_config=_GEMMA4),
    "gemma4_text": tiny(**_GEMMA4),
    "hunyuan_v1_moe": tiny(num_experts=4, moe_topk=2),
    "hy_v4_vl": tiny(text_config={"rope_parameters": {"mrope_section": [2, 1, 1]}}),
    "lfm2_moe": tiny(layer_types=["conv", "conv", "full_attention"]),
    "mamba2": tiny(num_heads=8),
    "molmo2": tiny(**_FEATURES),
    "molmo3": tiny(**_FEATURES),
    "qwen3_omni_moe": tiny(enable_audio_output=False),
    "qwen4_exp": tiny(text_config=_INDEXER),
    "qwen4_exp_text": tiny(**_INDEXER),
    "reformer": tiny(is_decoder=True, axial_pos_embds=False),
}
