"""OpenPipe ART's real LoRA modules, shard loader and converters, with none of its GPU dependencies.

No forward pass runs, as its expert kernels need a GPU. The modules only read sizes from the linears that they wrap.
"""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from safetensors.torch import save_file

_PACKAGES = ("", ".megatron", ".megatron.weights", ".megatron.training", ".megatron.model_support")
_BRIDGE_MODELS = ("gpt_provider", "conversion.model_bridge", "qwen_vl.qwen3_vl_bridge", "qwen_vl.qwen35_vl_bridge")
_GPU_ONLY = (
    "megatron.bridge",
    *(f"megatron.bridge.models.{name}" for name in (*_BRIDGE_MODELS, "qwen_vl.qwen35_vl_provider")),
    "art.megatron.kernels.cute_grouped_lora_quack",
)


def art(name):
    """One module of `art.megatron`. The packages' own `__init__` files would import vLLM and Transformer Engine."""
    if "art" not in sys.modules:
        root = Path(importlib.util.find_spec("art").origin).parents[1]
        for package in (f"art{suffix}" for suffix in (*_PACKAGES, ".megatron.model_support.handlers")):
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [str(root.joinpath(*package.split(".")))]
        for module in _GPU_ONLY:
            sys.modules.setdefault(module, MagicMock())
    return importlib.import_module(f"art.megatron.{name}")


def build(base, rank, alpha, tp=1, ep=1, etp=1):
    """This rank's modules, those that ART's handler for the family makes. Every rank must call it."""
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(tp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp)
    lora, document = art("lora"), json.loads((Path(base) / "config.json").read_text())
    config = SimpleNamespace(**document.get("text_config", document))
    hidden, heads, groups = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
    hybrid = config.model_type.startswith("qwen3_5")
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 0)
    provider = SimpleNamespace(
        kv_channels=config.head_dim, num_query_groups=groups, num_attention_heads=heads, attention_output_gate=hybrid
    )

    lora.TELayerNormColumnParallelLinear = ()  # without Transformer Engine it is a mock, which isinstance rejects

    def linear(inputs, outputs):
        weight = torch.empty(outputs, inputs)
        return SimpleNamespace(in_features=inputs, out_features=outputs, weight=weight, weight0=weight)

    def output(prefix, inputs):
        return lora.SelfAttentionLinearProjLoRA(prefix, linear(inputs // tp, hidden), rank, alpha, provider)

    modules = torch.nn.ModuleList()
    for number in range(config.num_hidden_layers):
        layer = f"base_model.model.model.layers.{number}"
        if hybrid and config.layer_types[number] == "linear_attention":
            net = SimpleNamespace(
                num_value_heads=config.linear_num_value_heads,
                qk_dim=config.linear_num_key_heads * config.linear_key_head_dim,
                v_dim=config.linear_num_value_heads * config.linear_value_head_dim,
            )
            modules.append(lora.GatedDeltaNetInProjLoRA(f"{layer}.linear_attn", linear(hidden, 1), net, rank, alpha))
            modules.append(output(f"{layer}.linear_attn.out_proj", net.v_dim))
        else:
            qkv = linear(hidden, ((1 + hybrid) * heads + 2 * groups) * config.head_dim // tp)
            modules.append(lora.SelfAttentionLinearQKVLoRA(f"{layer}.self_attn", qkv, rank, alpha, provider))
            modules.append(output(f"{layer}.self_attn.o_proj", heads * config.head_dim))
        if experts:
            width, settings = config.moe_intermediate_size // etp, (rank, alpha, experts // ep)
            first = lora.MLPExpertsLinearFC1FusedLoRA if hybrid else lora.MLPExpertsLinearFC1LoRA
            modules.append(first(f"{layer}.mlp.experts", linear(hidden, 2 * width), *settings))
            modules.append(lora.MLPExpertsLinearFC2LoRA(f"{layer}.mlp.experts", linear(width, hidden), *settings))
        else:
            first = linear(hidden, 2 * config.intermediate_size // tp)
            modules.append(lora.SharedExpertsLinearFC1LoRA(f"{layer}.mlp", first, rank, alpha))
            modules.append(output(f"{layer}.mlp.down_proj", config.intermediate_size))
    return modules


def loras(modules):
    return [module for module in modules.modules() if hasattr(module, "load_lora")]


def load(modules, tensors):
    with torch.no_grad():
        for module in loras(modules):
            module.load_lora(tensors)


def read_folder(folder, handler=None):
    """What ART's trainer loads from a folder."""
    return art("weights.merge").load_lora_adapter_state_dict(str(folder), handler=handler)


def handler(base):
    if "qwen3_5" in (Path(base) / "config.json").read_text():
        return art("model_support.handlers.qwen3_5").QWEN3_5_MOE_HANDLER
    return art("model_support.handlers.qwen3_moe").QWEN3_MOE_HANDLER


def save(modules, folder):
    """This rank's shard and manifest, as ART's trainer writes them."""
    tensors, manifest = {}, {}
    for module in loras(modules):
        tensors |= {key: value.contiguous() for key, value in module.sharded_lora_state_dict().items()}
        manifest |= module.sharded_lora_manifest()
    tag = f"{dist.get_rank() + 1:02d}-of-{dist.get_world_size():02d}"
    save_file(tensors, folder / f"adapter_model-{tag}.safetensors")
    (folder / f"adapter_manifest-{tag}.json").write_text(json.dumps(manifest, sort_keys=True))
