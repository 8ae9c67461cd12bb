"""Adapters and a base checkpoint at real sizes, filled with noise."""

import json

import torch

from lora_bridge.architectures.derived import spec_of
from lora_bridge.architectures.parameters import weight_shape
from lora_bridge.architectures.site import Role
from lora_bridge.storage.blocks import Block, Stack
from lora_bridge.storage.safetensors import write_safetensors
from lora_bridge.storage.staging import Stage
from lora_bridge.storage.tensors import Info
from tests.fixtures.real_configs import REAL_SIZES

RANK, ALPHA = 16, 32
EXPERTS, ATTENTION = (Role.EXPERTS_IN, Role.EXPERTS_OUT), (Role.QKV, Role.ATTENTION_OUT)


def model(folder, **sizes):
    """Qwen3.5-35B-A3B's config, with any sizes changed."""
    config = REAL_SIZES["qwen3_5_moe_vl"]
    config = config | {"text_config": config["text_config"] | sizes}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return spec_of(config)


def _write(folder, files):
    pool = (0.02 * torch.randn(2**24 + 1, generator=torch.Generator().manual_seed(0))).bfloat16()

    def block(file, name, shape, shift):
        count = torch.Size(shape).numel()
        noise = lambda: [pool.roll(shift).repeat(-(-count // len(pool)))[:count]]  # noqa: E731
        return Block.of_tensors([Stack([name], Info("bfloat16", shape), file)], noise)

    entries = [(file, name, shape) for file, shapes in files.items() for name, shape in shapes.items()]
    blocks = [block(*entry, shift) for shift, entry in enumerate(entries)]
    write_safetensors(Stage(folder), {file: {"format": "pt"} for file in files}, blocks, None)


def fused_adapter(folder, spec, base, roles=EXPERTS, **settings):
    embedding = spec.embedding
    saved = f"base_model.model.{spec.names.name(embedding, embedding.leaf)}.weight"
    shapes = {saved: (embedding.inputs, embedding.outputs.rows)} if "modules_to_save" in settings else {}
    for site in (site for site in spec.sites if site.role in roles):
        for leaf, layout in site.modules.items():
            module = spec.names.name(site, leaf).replace(".gate_up_proj", ".base_layer").replace("s.down_proj", "s")
            shapes[f"base_model.model.{module}.lora_A.weight"] = (site.batch * RANK, site.inputs)
            shapes[f"base_model.model.{module}.lora_B.weight"] = (layout.rows, site.batch * RANK)
            if "use_dora" in settings:
                shapes[f"base_model.model.{module}.lora_magnitude_vector"] = (layout.rows,)
    folder.mkdir()
    _write(folder, {"adapter_model.safetensors": shapes})
    config = {"r": RANK, "lora_alpha": ALPHA, "peft_version": "0.22.0", "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))


def base_weights(folder, spec):
    """A file for each layer, and one for the embedding and the head."""
    files = {}
    for site in (site for site in spec.sites if not site.tower):
        for leaf, layout in site.modules.items():
            name = spec.names.name(site, leaf) + ("" if site.experts else ".weight")
            files.setdefault(f"model-{site.layer}.safetensors", {})[name] = weight_shape(site, layout.rows)
    _write(folder, files)
    index = {"weight_map": {name: file for file, shapes in files.items() for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
