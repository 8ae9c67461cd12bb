"""Adapters and a base checkpoint at real sizes, filled with noise."""

import json

import torch
import transformers

from lora_bridge.architectures.derived import spec_of
from lora_bridge.architectures.names import layer_of
from lora_bridge.architectures.site import Role
from lora_bridge.storage.blocks import Block, Stack
from lora_bridge.storage.safetensors import write_safetensors
from lora_bridge.storage.staging import Stage
from lora_bridge.storage.tensors import Info
from tests.fixtures.real_configs import REAL_SIZES

RANK, ALPHA = 16, 32
EXPERTS, ATTENTION = (Role.EXPERTS_IN, Role.EXPERTS_OUT), (Role.QKV, Role.ATTENTION_OUT)
AS_TARGETS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def model(folder, **sizes):
    """Qwen3.5-35B-A3B's config, with any sizes changed."""
    config = REAL_SIZES["qwen3_5_moe_vl"]
    config = config | {
        "text_config": config["text_config"] | sizes,
        "vision_config": config["vision_config"] | {"depth": 1},
    }
    return described(folder, config)


def described(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return spec_of(config)


def _write(folder, files, step=0.0):
    """`step` adds other noise, as if from training. Its flat spectrum is the hardest for a randomised SVD."""
    pool = 0.02 * torch.randn(2**24 + 1, generator=torch.Generator().manual_seed(0))
    pool = (pool + step * pool.flip(0)).bfloat16()

    def block(file, name, shape, shift):
        count = torch.Size(shape).numel()
        noise = lambda: [pool.roll(shift).repeat(-(-count // len(pool)))[:count]]  # noqa: E731
        return Block.of_tensors([Stack([name], Info("bfloat16", shape), file)], noise)

    entries = [(file, name, shape) for file, shapes in files.items() for name, shape in shapes.items()]
    blocks = [block(*entry, shift) for shift, entry in enumerate(entries)]
    write_safetensors(Stage(folder), {file: {"format": "pt"} for file in files}, blocks, None)


def fused_adapter(folder, spec, base, roles=EXPERTS, rank=RANK, **settings):
    embedding = spec.embedding
    saved = f"base_model.model.{spec.names.name(embedding, embedding.leaf)}.weight"
    shapes = {saved: (embedding.inputs, embedding.outputs.rows)} if "modules_to_save" in settings else {}
    for site in (site for site in spec.sites if site.role in roles):
        for leaf, layout in site.modules.items():
            module = spec.names.name(site, leaf).replace(".gate_up_proj", ".base_layer").replace("s.down_proj", "s")
            shapes[f"base_model.model.{module}.lora_A.weight"] = (site.batch * rank, site.inputs)
            shapes[f"base_model.model.{module}.lora_B.weight"] = (layout.rows, site.batch * rank)
            if "use_dora" in settings:
                shapes[f"base_model.model.{module}.lora_magnitude_vector"] = (layout.rows,)
    folder.mkdir()
    _write(folder, {"adapter_model.safetensors": shapes})
    config = {"r": rank, "lora_alpha": ALPHA, "peft_version": "0.22.0", "base_model_name_or_path": str(base)}
    config |= {"peft_type": "LORA"} | (AS_TARGETS if roles == EXPERTS else {})
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))


def base_weights(folder, step=0.0):
    """All that transformers' model has: a file for each layer, and one for the rest."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        tensors = getattr(transformers, config.architectures[0])(config).state_dict()
    files = {}
    for name, tensor in tensors.items():
        files.setdefault(f"model-{layer_of(name)}.safetensors", {})[name] = tuple(tensor.shape)
    _write(folder, files, step)
    index = {"metadata": {}, "weight_map": {name: file for file, shapes in files.items() for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
