"""A tiny checkpoint of any model type, in the form that a server expects of the published ones."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from lora_bridge.architectures.derived import spec_of
from lora_bridge.architectures.families import FAMILIES
from lora_bridge.architectures.spec import ModelSpec
from tests.judges import tiny_models
from tests.support import edit_json, read_json
from tests.surveys.overrides import OVERRIDES, PUBLISHED
from tests.zoo import shrinking

MODEL_TYPES = sorted({*shrinking.CLASSES, *FAMILIES})
_HAND_MADE = {config["model_type"]: config for config in tiny_models.CONFIGS.values()}


@dataclass
class Base:
    model: torch.nn.Module
    checkpoint: Path
    spec: ModelSpec


def architecture_of(model_type):
    named = (_HAND_MADE.get(model_type) or PUBLISHED.get(model_type, {})).get("architectures")
    return named[0] if named else shrinking.CLASSES[model_type]


def config_of(model_type):
    return shrinking.merged(
        _HAND_MADE.get(model_type) or shrinking.tiny_config(model_type), OVERRIDES.get(model_type, {})
    )


def save_base(model_type, folder):
    with warnings.catch_warnings(action="ignore"):
        model = tiny_models.build(config_of(model_type))
        for name, bias in model.named_parameters():
            if name.endswith("moe_statics.e_score_correction_bias"):  # ERNIE's, which vLLM's router for CPUs lacks
                bias.data.zero_()
        model.save_pretrained(folder)
    edit_json(folder / "config.json", **PUBLISHED.get(model_type, {}))
    spec = spec_of(read_json(folder / "config.json"))
    if model_type == "qwen3_vl_moe":  # transformers saves its experts the other way round
        tensors = {key: (own.mT if own.ndim == 3 else own).contiguous() for key, own in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return Base(model, folder, spec)
