"""Makes one set of inputs: python -m benchmarks.prepare SET FOLDER. A child's peak memory starts at its parent's."""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import lora_bridge
from benchmarks import synthetic
from lora_bridge.architectures.site import Role
from tests.support import CONFIG, WEIGHTS, case

WIDE_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 8000,
    "hidden_size": 4096,
    "intermediate_size": 4096,
    "num_attention_heads": 32,
    "num_hidden_layers": 1,
}


def save_as_art_trains_it(source, destination):
    """An imitation of ART's own form, in which an expert's gate and up are one pair."""
    pairs = load_file(source / "adapter_model-01-of-01.safetensors")
    for key in [key for key in pairs if ".gate_proj." in key]:
        gate, up = pairs.pop(key), pairs.pop(key.replace("gate_proj", "up_proj"))
        pairs[key.replace("gate_proj", "gate_up_proj")] = gate if "lora_A" in key else torch.cat([gate, up])
    destination.mkdir()
    save_file(pairs, destination / WEIGHTS)
    shutil.copy(source / CONFIG, destination)


which, folder = sys.argv[1], Path(sys.argv[2])
base = folder / "base"
if which == "yardstick":
    spec = synthetic.model(base)
    synthetic.fused_adapter(folder / "fused", spec, base)
    synthetic.fused_adapter(folder / "with attention", spec, base, synthetic.EXPERTS + synthetic.ATTENTION)
    lora_bridge.convert(folder / "fused", folder / "per expert", to="megatron")
    save_as_art_trains_it(folder / "per expert", folder / "art")
    lora_bridge.convert(folder / "with attention", folder / "shards", to="megatron", tp=2, ep=8)
    lora_bridge.convert(folder / "fused", folder / "bridge", to="megatron-bridge", bridge_version="0.8")
elif which == "fused":
    synthetic.fused_adapter(folder / "fused", synthetic.model(base), base)
elif which in ("dense pair", "sparse pair"):
    for name, step in (("base", 0), ("tuned", 0.05)):
        if which == "dense pair":
            synthetic.described(folder / name, WIDE_LLAMA)
        else:
            synthetic.model(folder / name, num_hidden_layers=5)
        synthetic.base_weights(folder / name, step)
elif which == "small":
    case("qwen3_moe-all").copy(folder / "fused")
elif which == "merge":
    spec = synthetic.model(base, num_hidden_layers=5)
    synthetic.base_weights(base)
    synthetic.fused_adapter(folder / "fused", spec, base)
    synthetic.fused_adapter(folder / "attention", spec, base, synthetic.ATTENTION)
else:
    spec = synthetic.model(base, num_hidden_layers=4, hidden_size=4096, vocab_size=250_000, num_experts=8)
    synthetic.base_weights(base)
    synthetic.fused_adapter(folder / "dora", spec, base, (*synthetic.ATTENTION, Role.HEAD), use_dora=True)
    synthetic.fused_adapter(folder / "embedding", spec, base, synthetic.ATTENTION, modules_to_save=["embed_tokens"])
