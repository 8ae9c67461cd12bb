"""An imitation of the MTP layer that published checkpoints have. transformers saves none."""

import re

from safetensors.torch import load_file, save_file

from tests.judges import tiny_models
from tests.support import edit_json, read_json


def add_to(folder):
    """Add a layer like the last one to a saved Qwen3.5 or GLM-4.5, under that family's names."""
    config, tensors = read_json(folder / "config.json"), load_file(folder / "model.safetensors")
    text = config.get("text_config", config)
    layers, hidden, is_qwen = text["num_hidden_layers"], text["hidden_size"], config["model_type"].startswith("qwen")
    layer = "mtp.layers.0." if is_qwen else f"model.layers.{layers}."
    last = re.compile(rf"model\.(?:language_model\.)?layers\.{layers - 1}\.")
    shapes = {last.sub(layer, key): value.shape for key, value in tensors.items() if last.match(key)}
    if is_qwen:
        norms = ["mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"]
    else:
        norms = [f"{layer}{name}" for name in ("enorm", "hnorm", "shared_head.norm")]
    shapes |= {f"{norm}.weight": (hidden,) for norm in norms}
    shapes["mtp.fc.weight" if is_qwen else f"{layer}eh_proj.weight"] = (hidden, 2 * hidden)
    added = {key: 0.2 * tiny_models.seeded(key, shape) for key, shape in shapes.items()}
    save_file(tensors | added, folder / "model.safetensors", {"format": "pt"})
    text["mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"] = 1
    edit_json(folder / "config.json", **config)
    return folder
