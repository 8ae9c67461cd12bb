"""ART 0.5.23's real handlers, LoRA modules, loader and publisher, on CPU ranks.

Stand-ins that only multiply take the place of Transformer Engine's linears and of the experts' GPU kernel.
"""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.judges import bridge_import, megatron_cpu, megatron_model  # noqa: F401 (ART imports from Bridge)

# isort: split
from megatron.core import parallel_state
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.transformer_layer import TransformerLayer

_PACKAGES = ("", ".utils", ".trainer_rank", ".megatron", ".megatron.weights", ".megatron.training", ".megatron.kernels")
_HANDLERS = {"llama": "llama3_dense", "qwen3": "qwen3_dense", "qwen3_5": "qwen3_5_dense", "gpt_oss": "gpt_oss_moe"}


def _grouped_lora(x, a_t, b_t, counts, scale):
    parts = x.split(counts.tolist())
    return scale * torch.cat([part @ a @ b for part, a, b in zip(parts, a_t, b_t, strict=True)])


def _grouped_lora_dual(x, gate_a, gate_b, up_a, up_b, counts, scale_gate, scale_up):
    gate, up = _grouped_lora(x, gate_a, gate_b, counts, scale_gate), _grouped_lora(x, up_a, up_b, counts, scale_up)
    return torch.cat([gate, up], -1)


def _register_packages():
    """Without their `__init__` files, which would import vLLM and the API clients."""
    root = Path(importlib.util.find_spec("art").origin).parents[1]
    for package in (f"art{suffix}" for suffix in _PACKAGES):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(root.joinpath(*package.split(".")))]
    kernels = sys.modules["art.megatron.kernels.cute_grouped_lora_quack"] = types.ModuleType("kernels")
    kernels.quack_grouped_lora, kernels.quack_grouped_lora_dual = _grouped_lora, _grouped_lora_dual


class Linear(torch.nn.Module):
    """Gives one of megatron-core's linears the attributes of TE's, whose sizes are those of this rank's slice."""

    return_layernorm_output = False

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.out_features, self.in_features = inner.weight.shape

    @property
    def weight(self):
        return self.inner.weight

    def forward(self, x):
        output, bias = self.inner(x)
        return ((output, x) if self.return_layernorm_output else output), bias  # the layer has normalised x already


_register_packages()
lora = importlib.import_module("art.megatron.lora")
disk = importlib.import_module("art.megatron.model_support.lora_disk")
registry = importlib.import_module("art.megatron.model_support.registry")
publish = importlib.import_module("art.megatron.weights.lora_publish")
checkpoint = importlib.import_module("art.trainer_rank._checkpoint")
expert_parallel = importlib.import_module("art.megatron.expert_parallel")
lora.TEColumnParallelLinear = lora.TELayerNormColumnParallelLinear = lora.TERowParallelLinear = Linear
lora.TEColumnParallelGroupedLinear = lora.TERowParallelGroupedLinear = megatron_cpu.GroupedLinear
importlib.import_module("art.megatron.model_support.handlers.gemma4").TERowParallelLinear = Linear


def support(config):
    """ART's record for a model type. ART itself finds that by the model's name on the Hub."""
    family = config.model_type.removesuffix("_text")
    if family == "gemma4":
        family += "_moe" if config.enable_moe_block else "_dense"
    return registry.get_model_support_spec_by_key(_HANDLERS.get(family, family))


def handler_of(config):
    return registry.get_model_support_handler_for_spec(support(config))


class Trainer:
    """This rank's chunks with ART's LoRA. Every rank must make one, and call the same methods."""

    def __init__(self, chunks, provider, config, rank, lora_layout=None):
        self.chunks, self.provider, self.handler = chunks, provider, handler_of(config)
        provider._art_model_support_handler, provider._art_model_support_spec = self.handler, support(config)
        provider._art_lora_rank, provider._art_lora_layout = rank, lora.LoraLayout(**lora_layout or {})
        lora.apply_lora_adapters(chunks, provider, lora_layout=provider._art_lora_layout)

    @property
    def loras(self):
        return [module for chunk in self.chunks for module in chunk.modules() if isinstance(module, lora.LoRA)]

    def read(self, folder):
        return disk.load_lora_tensors_for_megatron(folder, handler=self.handler, provider=self.provider)

    @torch.no_grad()
    def load(self, folder):
        """Returns the keys that ART has read from the folder, and that no module on this rank asks for."""
        tensors = self.read(folder)
        for module in self.loras:
            module.load_lora(tensors)
        return tensors.keys() - self.state().keys()

    def state(self):
        return {key: value for module in self.loras for key, value in module.sharded_lora_state_dict().items()}

    def save(self, folder, config):
        """As the trainer does after a step, but for the copy from the GPU."""
        config = self.provider._art_lora_layout.record_config(disk.training_adapter_config(config))
        saved = publish.build_vllm_lora_tensors_from_model(
            model=self.chunks,
            adapter_dtypes={},
            handler=self.handler,
            adapter_config=config,
            rank=dist.get_rank(),
            world_size=dist.get_world_size(),
        )
        if saved:
            disk.save_vllm_lora_tensors(folder, *saved)
        dist.barrier()

    def save_checkpoint(self, folder, config):
        """An imitation of TrainerRank's save on one rank: the modules' own tensors, and its mark in the config."""
        config = self.provider._art_lora_layout.record_config(config)
        disk.save_vllm_lora_tensors(
            folder, {key: value.contiguous().clone() for key, value in self.state().items()}, {}
        )
        disk.save_adapter_config(folder, config | {checkpoint._ART_FORMAT_KEY: checkpoint._ART_FORMAT})

    def logits(self, ids):
        with torch.no_grad():
            return megatron_model.logits(self.chunks, ids)


def build(hf_model, rank, lora_layout=None, **layout):
    """A trainer around megatron-core's GPTModel with the model's weights, which can run a forward pass."""
    chunks = megatron_model.build(hf_model, grouped=True, **layout)
    for parent in [module for chunk in chunks for module in chunk.modules()]:
        for name in ("linear_qkv", "linear_proj", "in_proj", "out_proj", "linear_fc1", "linear_fc2"):
            if hasattr(getattr(parent, name, None), "weight"):
                setattr(parent, name, Linear(getattr(parent, name)))
    return Trainer(chunks, chunks[0].config, hf_model.config.get_text_config(), rank, lora_layout)


def _holding(kind=torch.nn.Module, **attributes):
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def _linear(inputs, outputs):
    return Linear(_holding(weight=torch.zeros(outputs, inputs)))


def _mlp(hidden, width):
    return _holding(linear_fc1=_linear(hidden, 2 * width), linear_fc2=_linear(width, hidden))


def build_skeleton(hf_model, rank):
    """A trainer on one rank for gpt-oss or Gemma 4, around layers that only have the sizes that ART gives them."""
    megatron_cpu.install()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    text = getattr(hf_model.model, "language_model", hf_model.model)
    config, first, last = text.config, text.layers[0].self_attn, text.layers[-1].self_attn
    hidden, is_gemma = config.hidden_size, config.model_type != "gpt_oss"
    experts = getattr(text.layers[0], "experts", None) if is_gemma else text.layers[0].mlp.experts
    provider = SimpleNamespace(
        hidden_size=hidden,
        num_layers=len(text.layers),
        num_attention_heads=config.num_attention_heads,
        kv_channels=first.head_dim,
        num_query_groups=first.k_proj.out_features // first.head_dim,
        global_head_dim=last.head_dim,
        num_global_key_value_heads=last.k_proj.out_features // last.head_dim,
        interleaved_attn_pattern=(1, 1),
        num_moe_experts=0 if experts is None else len(experts.down_proj),
        moe_ffn_hidden_size=config.moe_intermediate_size if is_gemma else config.intermediate_size,
    )
    module = sys.modules[type(handler_of(config)).__module__]
    getattr(module, f"_configure_{'gemma4' if is_gemma else 'gpt_oss'}_moe_internal_padding")(provider)
    inputs = getattr(provider, "art_moe_grouped_gemm_hidden_size", hidden)
    width = getattr(provider, "art_moe_grouped_gemm_ffn_hidden_size", provider.moe_ffn_hidden_size)

    def grouped(*sizes):
        alone = SimpleNamespace(size=lambda: 1)
        settings, groups = SimpleNamespace(params_dtype=torch.float32), SimpleNamespace(expt_tp=alone, ep=alone)
        return megatron_cpu.GroupedLinear(provider.num_moe_experts, *sizes, settings, groups)

    layers = torch.nn.ModuleList()
    for number, source in enumerate(layer.self_attn for layer in text.layers):
        queries, keys = source.q_proj.out_features, source.k_proj.out_features
        linears = {"linear_qkv": _linear(hidden, queries + 2 * keys), "linear_proj": _linear(queries, hidden)}
        mlp = _mlp(hidden, config.intermediate_size)
        if experts is not None:
            linears_of_experts = {"linear_fc1": grouped(inputs, 2 * width), "linear_fc2": grouped(width, inputs)}
            routed = _holding(num_local_experts=provider.num_moe_experts, **linears_of_experts)
            mlp = _holding(experts=routed, shared_experts=mlp if is_gemma else None)
        attention = _holding(SelfAttention, **linears)
        layers.append(_holding(TransformerLayer, layer_number=number + 1, self_attention=attention, mlp=mlp))
    return Trainer([_holding(decoder=_holding(layers=layers))], provider, config, rank)


@torch.no_grad()
def updates(trainer, hf_model):
    """What a skeleton's LoRA modules compute, by the names and shapes of the model's parameters."""
    parameters, found = dict(hf_model.named_parameters()), {}
    body = "model.language_model." if hasattr(hf_model.model, "language_model") else "model."
    for module in trainer.loras:
        name = body + module.adapter_model_prefix.removeprefix("base_model.model.model.")
        inputs, count = torch.eye(module.in_features), module.num_local_experts
        if not module.is_expert:
            delta, layer = module(inputs).T, name.partition(".mlp.")[0]
            if ".shared_experts." in name and not name.endswith("down_proj"):
                # In Megatron, Gemma 4's dense MLP reads the experts' norm, and not its own.
                own, experts = (parameters[f"{layer}.pre_feedforward_layernorm{end}.weight"] for end in ("", "_2"))
                delta = delta * experts / own
            found[name.replace(".shared_experts.", ".") + ".weight"] = delta
            continue
        delta = module(inputs.repeat(count, 1), [len(inputs)] * count).unflatten(0, (count, -1)).mT
        name, is_gpt_oss = name.replace(".{expert}", ""), hf_model.config.model_type == "gpt_oss"
        name = name if is_gpt_oss else name.replace(".mlp.", ".")
        rows, columns = (parameters[name].mT if is_gpt_oss else parameters[name]).shape[1:]
        if name.endswith("gate_up_proj"):  # Megatron has all of gate, and then all of up
            halves = [half[:, : rows // 2] for half in delta.chunk(2, 1)]
            delta = torch.stack(halves, 2).flatten(1, 2) if is_gpt_oss else torch.cat(halves, 1)
        found[name] = delta[:, :rows, :columns].mT if is_gpt_oss else delta[:, :rows, :columns]
    return {name: delta for name, delta in found.items() if delta.any()}
