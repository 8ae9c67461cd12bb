"""What people do without lora_bridge: load everything, loop, and `save_file`; or call ART's, or PEFT's merge.

Each waits for its output to reach the disk, as we do.

python -m benchmarks.rivals NAME SOURCE DESTINATION
"""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK, EXPERTS, WEIGHTS = 16, 256, "adapter_model.safetensors"


def plain_split(source):
    pairs = {}
    for key, packed in load_file(source / WEIGHTS).items():
        parent, factor = key.split(".experts.")[0], key.split(".")[-2]
        for expert in range(EXPERTS):
            own = packed[expert * RANK : (expert + 1) * RANK] if factor == "lora_A" else packed[:, expert::EXPERTS]
            leaves = {"down_proj": own}
            if "base_layer" in key:
                leaves = dict(
                    zip(("gate_proj", "up_proj"), (own, own) if factor == "lora_A" else own.chunk(2), strict=True)
                )
            for leaf, value in leaves.items():
                pairs[f"{parent}.experts.{expert}.{leaf}.{factor}.weight"] = value.clone(
                    memory_format=torch.contiguous_format
                )
    return pairs


def _fuse(pairs):
    fused = {key: value for key, value in pairs.items() if ".experts." not in key}
    for parent in {key.split(".experts.")[0] + ".experts" for key in pairs if ".experts." in key}:
        first = ["gate_up"] if f"{parent}.0.gate_up_proj.lora_A.weight" in pairs else ["gate", "up"]
        for wrapper, leaves in ((".base_layer", first), ("", ["down"])):
            a = [pairs[f"{parent}.{e}.{leaves[0]}_proj.lora_A.weight"] for e in range(EXPERTS)]
            b = [
                torch.cat([pairs[f"{parent}.{e}.{leaf}_proj.lora_B.weight"] for leaf in leaves]) for e in range(EXPERTS)
            ]
            fused[f"{parent}{wrapper}.lora_A.weight"] = torch.cat(a)
            fused[f"{parent}{wrapper}.lora_B.weight"] = torch.stack(b, 2).flatten(1)
    return fused


def plain_fuse(source):
    return _fuse(load_file(source / "adapter_model-01-of-01.safetensors"))


def plain_shards(source):
    slices = {}
    for path in sorted(source.glob("adapter_model-*")):
        for key, value in load_file(path).items():
            slices.setdefault(key, []).append(value)
    return _fuse({key: torch.cat(values, int("lora_A" in key)) for key, values in slices.items()})


def plain_bridge(source):
    import torch.distributed.checkpoint as dcp

    entries = dcp.FileSystemReader(source / "iter_0000001").read_metadata().state_dict_metadata
    tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    dcp.load(tensors, checkpoint_id=source / "iter_0000001", no_dist=True)
    return {
        key: t.flatten(0, 1) if "linear_in" in key else t.permute(1, 2, 0).flatten(1).contiguous()
        for key, t in tensors.items()
    }


def _art(name):
    from tests.judges.art_modules import art

    return art(name)


def art_split(source):
    return _art("model_support.handlers.qwen3_moe")._to_vllm_lora_tensors(
        load_file(source / WEIGHTS), adapter_config={"r": RANK}
    )[0]


def art_fuse(source):
    """ART fuses its own form, in which gate and up are one pair."""
    pairs = load_file(source / WEIGHTS)
    base = Path(json.loads((source / "adapter_config.json").read_text())["base_model_name_or_path"])
    config = json.loads((base / "config.json").read_text())["text_config"]
    fused = _art("model_support.handlers.qwen3_5")._to_vllm_lora_tensors(pairs, adapter_config=config)[0]
    assert len(fused) < len(pairs), "ART did not take these for its own form"
    return fused


def peft_merge(source, destination):
    import peft
    import transformers

    base = json.loads((source / "adapter_config.json").read_text())["base_model_name_or_path"]
    model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype="auto")
    peft.PeftModel.from_pretrained(model, source).merge_and_unload().save_pretrained(destination)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rival, (source, destination) = globals()[sys.argv[1]], map(Path, sys.argv[2:])
    destination.mkdir()
    if rival is peft_merge:
        rival(source, destination)
    else:
        save_file(rival(source), destination / WEIGHTS)
    subprocess.run(["sync", "-f", destination], check=True)
