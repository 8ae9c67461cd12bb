"""Real mlx-lm on a CPU: its loader, its forward pass and its trainer. `./dev mlx` installs it."""

import json
import sys
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy
import torch
from mlx_lm import lora

from tests.judges import tiny_models
from tests.judges.laptop_models import edit_weights
from tests.support import read_json

mx.disable_compile()  # on a CPU, that runs a C++ compiler for each kernel


def prepare_base(folder):
    """It takes gpt-oss's experts only as `[E, out, in]`, which is how the published MXFP4 ones are held."""

    def turned(name, weight):
        return (f"{name}.weight", weight.mT) if weight.ndim == 3 else (name, weight)

    if read_json(folder / "config.json")["model_type"] == "gpt_oss":
        edit_weights(folder, turned)
    return folder


def logits(base, adapter=None, prompts=tiny_models.TOKENS):
    model, _ = mlx_lm.load(str(base), adapter_path=adapter and str(adapter))
    return torch.from_numpy(numpy.array(model(mx.array(prompts))))


def train(base, folder, **settings):
    """Run `mlx_lm.lora` for two large steps, with a snapshot after each. The adapter is in `folder / "adapters"`."""
    rows = [json.dumps({"text": " ".join(f"t{token}" for token in row)}) for row in tiny_models.TOKENS]
    (folder / "data").mkdir(parents=True)
    for split in ("train", "valid"):
        (folder / "data" / f"{split}.jsonl").write_text("\n".join(rows))
    paths = {"model": str(base), "data": str(folder / "data"), "adapter_path": str(folder / "adapters")}
    steps = {"iters": 2, "save_every": 1, "batch_size": 2, "learning_rate": 0.002, "num_layers": 2}
    (folder / "run.yaml").write_text(json.dumps({"train": True, **paths, **steps, **settings}))
    with mock.patch.object(sys, "argv", ["mlx_lm.lora", "--config", str(folder / "run.yaml")]):
        lora.main()
    return folder / "adapters"
