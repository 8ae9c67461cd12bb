"""What rounding costs a really trained adapter: python -m benchmarks.rounding FOLDER. It prints a Markdown table.

It fetches SmolLM2-135M-Instruct, and trains two adapters of rank 16 on all its linear layers, which stay in FOLDER.
Each is merged into that model in each number format. The KL is from the model with the exact update to the merged one,
as a share of the KL from it to the base: 0 is exact, and 100% is as far off as no adapter.
"""

import logging
import pydoc_data.topics
import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model

import lora_bridge
from tests.checkpoints import load_checkpoint, save_checkpoint
from tests.judges.compressed import Compressed

# name: the learning rate of its 20 steps. Each goes on from the one before.
ADAPTERS = {"small": 1e-5, "large": 2e-4}
PRESETS = {"FP8": "FP8_DYNAMIC", "NVFP4": "NVFP4A16", "MXFP4": "MXFP4A16", "INT4": "W4A16"}
# The adapter, and what its update is multiplied by.
UPDATES = [("small", 0.25), ("small", 1), ("large", 0.125), ("large", 0.25), ("large", 0.5), ("large", 1)]

folder = Path(sys.argv[1])
logging.disable()
transformers.logging.disable_progress_bar()
published = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safe*"]))
text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:40_000]
tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(published)(text).input_ids[: 96 * 44]).view(44, 96)


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)


def train():
    torch.manual_seed(0)
    model = get_peft_model(load(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for (name, rate), batches in zip(ADAPTERS.items(), tokens[:40].split(20), strict=True):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
        for ids in batches.split(1):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder / name)


def update_of(name):
    layers = PeftModel.from_pretrained(load(), folder / name).base_model.model.named_modules()
    return {f"{key}.weight": layer.get_delta_weight("default") for key, layer in layers if hasattr(layer, "lora_A")}


def log_probabilities(weights):
    model.load_state_dict(weights, strict=False)
    return model(tokens[40:]).logits.log_softmax(-1)


def rows(title, base, decode, cases):
    before = decode(load_checkpoint(base))
    bare = log_probabilities(before)
    for name, factor, rounding in cases:
        true = log_probabilities({key: before[key] + factor * delta for key, delta in updates[name].items()})
        options = {"model": base, "source_alpha": 32 * factor, "rounding": rounding, "lossy": True, "force": True}
        done = lora_bridge.merge(folder / name, folder / "merged", **options)
        merged = log_probabilities(decode(load_checkpoint(done.path)))
        kl, effect = (float((true.exp() * (true - other)).double().sum()) for other in (merged, bare))
        figures = f"{done.share_kept:.3f} | {done.lost:.3g} | {kl / effect:.2%}"
        print(f"| {title} | {name} × {factor} | {rounding} | {figures} |", flush=True)


if not (folder / "large").exists():
    train()
torch.set_grad_enabled(False)
model, updates = load(), {name: update_of(name) for name in ADAPTERS}
print("| Base | Update | Rounding | Kept | Noise | KL |\n|---|---|---|---|---|---|")
both_ways = [(name, 1, rounding) for name in ADAPTERS for rounding in ("nearest", "dithered")]
rows("bf16", published, lambda tensors: {key: value.float() for key, value in tensors.items()}, both_ways)
for title, preset in PRESETS.items():
    codec = Compressed(preset, group_size=64 if title == "INT4" else None)  # 128 does not divide this model's 576
    shutil.rmtree(folder / "base", ignore_errors=True)
    tensors = codec.compress({key: value.float() for key, value in load_checkpoint(published).items()})
    base = save_checkpoint(folder / "base", tensors, published, quantization_config=codec.config)
    rows(title, base, codec.decompress, [("large", 1, "nearest"), *((*case, "dithered") for case in UPDATES)])
