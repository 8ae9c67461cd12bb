"""Tiny models for llama.cpp and mlx-lm, each with an adapter that real PEFT made on all its matrices."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import PreTrainedTokenizerFast

from tests.judges import tiny_models
from tests.judges.peft_training import train
from tests.support import read_json

_LLAMA = tiny_models.CONFIGS["llama"]
_TILED = {key: value for key, value in _LLAMA.items() if key != "head_dim"} | {"hidden_size": 32}
_GEMMA = _LLAMA | {"tie_word_embeddings": True, "query_pre_attn_scalar": 8}
_TOWER = re.compile("visual|vision|multi_modal")


def _as(model_type, name, fields):
    return fields | {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]}


def changed(config, **fields):
    """The config with other fields in its language model."""
    return config | {"text_config": config["text_config"] | fields} if "text_config" in config else config | fields


# Both tools assume what holds in the published models. By the start of a name:
_AS_PUBLISHED = {
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "gemma3": {"num_hidden_layers": 6, "hidden_size": 16},  # both kinds of attention, and an exact square root
    "glm4_moe": {"num_nextn_predict_layers": 0},
    "gpt_oss": {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}},  # their YaRN rounds differently
    "llama4": {"num_hidden_layers": 4},
    "mixtral": {"hidden_size": 32},
    "olmo3": {"num_hidden_layers": 4, "rope_theta": 500000.0},
    "olmoe": {"num_key_value_heads": 4},
    # Heads of one size. With three value heads to each of two key heads, a wrong order shows.
    "qwen3_5": {"linear_value_head_dim": 8, "linear_num_value_heads": 6},
    "qwen3_next": {"linear_value_head_dim": 8, "linear_num_value_heads": 6},
}
_OTHERS = {
    "gemma": _as("gemma", "Gemma", _GEMMA),
    "gemma2": _as("gemma2", "Gemma2", _GEMMA),
    "gemma3": _as("gemma3_text", "Gemma3", _GEMMA),
    "gemma4_small": changed(tiny_models.CONFIGS["gemma4"], enable_moe_block=False, hidden_size_per_layer_input=6),
    "granite": _as("granite", "Granite", _TILED),
    "olmo2": _as("olmo2", "Olmo2", _TILED),
    "olmo3": _as("olmo3", "Olmo3", _TILED),
    "phi3": _as("phi3", "Phi3", _TILED),
    "smollm3": _as("smollm3", "SmolLM3", _TILED),
}
CONFIGS = {
    name: changed(config, **next((fields for start, fields in _AS_PUBLISHED.items() if name.startswith(start)), {}))
    for name, config in (tiny_models.CONFIGS | _OTHERS).items()
}


def publish(config, folder):
    """Save the model as its makers publish it, with a tokenizer. transformers 5 saves some fields in other places."""
    model = tiny_models.build(config)
    model.save_pretrained(folder, save_original_format=not config["model_type"].startswith("qwen3_5"))
    if config["model_type"] == "qwen3_vl_moe":
        edit_weights(folder, lambda name, weight: (name, weight.mT if ".experts." in name else weight))
    saved = read_json(folder / "config.json")
    text = saved.get("text_config", saved)
    rope = text.get("rope_parameters", {})
    if "rope_type" in rope:  # and so not one for each kind of layer
        text |= {field: rope[field] for field in ("rope_theta", "partial_rotary_factor") if field in rope}
        text["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    text |= config.get("text_config", config) | text
    (folder / "config.json").write_text(json.dumps({"vocab_size": text["vocab_size"]} | saved))
    words = Tokenizer(models.WordLevel({f"t{number}": number for number in range(text["vocab_size"])}, "t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t2").save_pretrained(folder)
    return folder


def edit_weights(folder, edit):
    weights = (edit(name, weight) for name, weight in load_file(folder / "model.safetensors").items())
    save_file({name: weight.contiguous().clone() for name, weight in weights}, folder / "model.safetensors")


def train_on_all(config, folder, only="", but="^$", **settings):
    """Adapt each matrix of the language model whose name matches `only`, and not `but`. A tied one is left alone.

    The base for the other tool is in `published`, beside the adapter.
    """
    publish(config, folder / "published")
    model, modules, parameters = tiny_models.instantiate(config), [], []
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    for name, parameter in model.named_parameters():
        parent = name.rpartition(".")[0]
        if parameter.ndim < 2 or re.search(f"{_TOWER.pattern}|conv1d|bias|{but}", name) or not re.search(only, name):
            continue
        module = model.get_submodule(parent)
        if tied and module is model.get_input_embeddings():
            continue
        if type(module) is nn.Linear or isinstance(module, nn.Embedding):
            modules.append(parent)
        else:
            parameters.append(name)
    targets = {"target_modules": modules, "target_parameters": parameters}
    return train(config, folder, save_embedding_layers=False, **targets, **settings)


def prompts(run):
    """The tokens of `run.logits`."""
    return [[*row, 5, run.logits.shape[-1] - 1] for row in tiny_models.TOKENS]


def gap(found, expected):
    """The largest difference in a log-probability."""
    return float((torch.log_softmax(found.double(), -1) - torch.log_softmax(expected.double(), -1)).abs().max())
