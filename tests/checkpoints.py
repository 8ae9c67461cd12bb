"""Base checkpoints of the tiny models, in the layouts that real ones have."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.judges import tiny_models
from tests.support import read_json


def published_tensors(found, dtype=torch.float32, stacked=True):
    """transformers' own tensors, but Qwen3-VL's experts as the Hub has them; or with a matrix for each expert."""
    model, tensors = tiny_models.build(found.base), {}
    for key, value in model.state_dict().items():
        value = value.to(dtype)
        if key == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if ".experts." not in key or value.ndim < 3:
            tensors[key] = value
        elif stacked:
            tensors[key] = value.mT if found.about["model"] == "qwen3_vl_moe" else value
        else:
            parent, leaf = key.rsplit(".", 1)
            leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            for expert, matrix in enumerate(value):
                for name, part in zip(leaves, matrix.chunk(len(leaves)), strict=True):
                    tensors[f"{parent}.{expert}.{name}.weight"] = part
    return {key: value.contiguous().clone() for key, value in tensors.items()}


def save_checkpoint(folder, tensors, base, files=3, **fields):
    """Dealt over several files, so that neighbours, such as a weight and its scales, land in different ones."""
    folder.mkdir(parents=True)
    names = {key: f"model-{index % files + 1:05d}-of-{files:05d}.safetensors" for index, key in enumerate(tensors)}
    for name in set(names.values()):
        save_file({key: tensors[key] for key in tensors if names[key] == name}, folder / name, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))
    (folder / "config.json").write_text(json.dumps(read_json(base / "config.json") | fields))
    return folder


def load_checkpoint(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}
