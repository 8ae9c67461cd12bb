"""A tiny config for any model type of transformers, made from its default one by rules on the fields' names."""

import copy
import re
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.zoo.overrides import OVERRIDES

LAYERS, EXPERTS, VOCABULARY = 3, 4, 128
MOST_PARAMETERS = 40_000_000

_TABLES = [
    getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    for task in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")
]
# By model type. A type with a multimodal class gets that.
CLASSES = {model_type: name for table in _TABLES for model_type, name in table.items()}

_DEPTH = re.compile(
    r"(\w+_)?(num|n)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(\w+_)?depth|(\w+_)?(en|de)coder_layers"
)
_SIZES = {
    r"(\w+_)?(num|n)_(local_|routed_)?experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|experts_per_token|moe_top_k": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index|attn_layer_offset": 1,
    r"full_attention_interval|attn_layer_period|sliding_window_pattern": 2,
    r"num_kv_shared_layers": 1,
    r"\w*(key_value|kv|query)_(heads?|groups)\w*|linear_num_key_heads": 2,
    r"mamba_n_heads": 8,
    r"\w*d_head": 16,
    r"\w*heads?": 4,
    r"\w*vocab\w*size\w*": VOCABULARY,
    r"\w*rope_head_dim|rotary_dim": 8,
    r"\w*head_(dim|size)|kv_channels|d_kv": 16,
    r"\w*(moe|expert)\w*(size|dim)\w*": 24,
    r"\w*(intermediate|ffn|ff|mlp|inner)\w*": 80,
    r"\w*_rank": 40,
    r"\w*(size|dim|dims|width|channels|d_model|embd|features)\w*": 64,
    r"\w*(position|positions|length|len)\w*": 256,
}
_KEPT = re.compile(r"\w*(image_size|patch_size|window\w*|chunk\w*|kernel\w*|_id|_index|_idx|_ratio|_factor)")


def tiny_config(model_type):
    """The fields of config.json. It raises if transformers cannot build the model small."""
    kind, given = transformers.CONFIG_MAPPING[model_type], OVERRIDES.get(model_type, {})
    with warnings.catch_warnings(action="ignore"):
        fields = merged(_shrunk(kind(**copy.deepcopy(given.get("defaults", {}))).to_dict()), given.get("tiny", {}))
        fields |= {"model_type": model_type, "architectures": [CLASSES[model_type]]}
        with torch.device("meta"):
            size = sum(parameter.numel() for parameter in instantiate(fields).parameters())
    assert size <= MOST_PARAMETERS, f"{size:,} parameters"
    return fields


def instantiate(fields):
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
    return getattr(transformers, fields["architectures"][0])._from_config(
        config, dtype=torch.float32, experts_implementation="eager", attn_implementation="eager"
    )


def merged(fields, others):
    nested = {name for name, value in others.items() if isinstance(value, dict) and isinstance(fields.get(name), dict)}
    return fields | others | {name: merged(fields[name], others[name]) for name in nested}


def _shrunk(fields):
    depths = {value for name, value in fields.items() if type(value) is int and _DEPTH.fullmatch(str(name))}
    small = {name: _value(str(name), value, depths) for name, value in fields.items()}
    if fields.get("num_key_value_heads") == fields.get("num_attention_heads") and "kv_lora_rank" in fields:
        small["num_key_value_heads"] = small["num_attention_heads"]  # latent attention has no groups
    unset = {"head_dim": 16, "num_key_value_heads": 2}
    return small | {name: value for name, value in unset.items() if small.get(name, 0) is None}


def _value(name, value, depths):
    if name == "per_layer_config" and isinstance(value, dict) and value:
        return {str(LAYERS - 1): _shrunk(list(value.values())[-1])}
    if isinstance(value, dict):
        return value if name.startswith(("rope", "id2", "label2")) else _shrunk(value)
    if isinstance(value, list | tuple):
        return _listed(name, list(value), depths)
    if type(value) is not int:
        return value
    if re.search(r"(token|_id|_index|_idx)$", name) and "token" in name and not name.startswith("num"):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 32
    if _DEPTH.fullmatch(name):
        return min(value, LAYERS)
    if _KEPT.fullmatch(name) and "expert" not in name:
        return value
    return min(value, next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value))


def _listed(name, values, depths):
    are_numbers = all(type(value) is int for value in values) and sorted(set(values)) == values
    if are_numbers and re.search(r"layers?$|layer_ind|layer_ids|indexes|indices|_idxs", name):
        return [value for value in values if value < LAYERS] or (values and [LAYERS - 1])
    if len(values) in depths and len(values) > LAYERS:  # one for each layer: every kind stays, and the last is last
        kinds = [value for number, value in enumerate(values) if value not in values[:number]]
        values = ([values[0]] * LAYERS + kinds)[-LAYERS:]
    if name == "depths":
        return [1] * len(values)
    return [_value(name.removesuffix("s") if "size" in name else name, value, ()) for value in values]
