"""ms-swift's real `LoraParallelLinear` and its real export, from mcore-bridge, on the chunks of `megatron_model`.

It takes only Transformer Engine's linears, so those of the model are replaced by stand-ins under TE's names.
"""

import importlib
import sys
import types
from unittest.mock import patch

import torch
import torch.nn.functional as F

from tests.judges import megatron_cpu, megatron_model, partial_import  # noqa: F401

# isort: split
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.core.utils import make_sharded_tensor_for_checkpoint


class TELinear(torch.nn.Module):
    axis = None  # the one that tensor parallelism cuts

    def __init__(self, input_size, output_size, *, config, **_):
        super().__init__()
        shape = [output_size, input_size]
        if self.axis is not None:
            shape[self.axis] //= config.tensor_model_parallel_size
        self.config, self.parallel_mode = config, {None: None, 0: "column", 1: "row"}[self.axis]
        self.out_features, self.in_features = shape
        self.weight = torch.nn.Parameter(torch.zeros(shape))
        self.weight.tensor_model_parallel = self.axis is not None

    def forward(self, x):
        output = F.linear(x, self.weight)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(output) if self.axis == 1 else output, None

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        axes = {} if self.axis is None else {"weight": self.axis}
        return make_sharded_tensors_for_checkpoint({"weight": self.weight}, prefix, axes, sharded_offsets)


class TEColumnParallelLinear(TELinear):
    axis = 0


class TERowParallelLinear(TELinear):
    axis = 1


class TELayerNormColumnParallelLinear:
    """The model has its norms apart."""


class TEGroupedLinear(torch.nn.Module):
    """At expert TP 1, which is all that ms-swift allows."""

    is_expert = True

    def __init__(self, num_gemms, input_size, output_size, *, config, **_):
        super().__init__()
        self.config, self.num_gemms, self.in_features, self.out_features = config, num_gemms, input_size, output_size
        for i in range(num_gemms):
            self.register_parameter(f"weight{i}", torch.nn.Parameter(torch.zeros(output_size, input_size)))

    forward = megatron_cpu.GroupedLinear.forward

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        first = parallel_state.get_expert_model_parallel_rank() * self.num_gemms
        return {
            f"{prefix}weight{i}": make_sharded_tensor_for_checkpoint(
                weight,
                f"{prefix}weight",
                (*sharded_offsets, (len(sharded_offsets), first + i, self.config.num_moe_experts)),
                replica_id=(0, 0, parallel_state.get_expert_data_parallel_rank()),
            )
            for i, weight in enumerate(self.parameters())
        }


class TEColumnParallelGroupedLinear(TEGroupedLinear):
    pass


class TERowParallelGroupedLinear(TEGroupedLinear):
    pass


def _import():
    real = ["tuners.lora", "tuners.npu_lora", "tuners.utils", "bridge.gpt_bridge", "model.modules.gated_delta_net"]
    real = [f"mcore_bridge.{name}" for name in real]
    partial_import.only(real, of=["mcore_bridge"])
    engine = types.ModuleType("transformer_engine")
    vars(engine).update({name: value for name, value in globals().items() if name.startswith("TE")})
    for name in ("peft", "transformers.modeling_utils"):  # they must not take the stand-ins for TE
        importlib.import_module(name)
    extension = "megatron.core.extensions.transformer_engine"
    original, sys.modules[extension], sys.modules["transformer_engine"] = sys.modules[extension], engine, engine
    lora = importlib.import_module(real[0])
    sys.modules[extension] = original
    sys.modules["mcore_bridge.tuners"].LoraParallelLinear = lora.LoraParallelLinear
    bridge, delta_net = map(importlib.import_module, real[3:])
    del sys.modules["transformer_engine"]
    return lora.LoraParallelLinear, bridge.GPTBridge, delta_net.GatedDeltaNet


LoraParallelLinear, GPTBridge, GatedDeltaNet = _import()


def _as_transformer_engines(linear):
    if isinstance(linear, TopKRouter):
        return linear
    if isinstance(linear, megatron_cpu.GroupedLinear):
        is_row = isinstance(linear, megatron_cpu.RowGroupedLinear)
        kind = TERowParallelGroupedLinear if is_row else TEColumnParallelGroupedLinear
        own = kind(linear.num_gemms, linear.in_features, linear.out_features, config=linear.config)
    elif isinstance(linear, tensor_parallel.ColumnParallelLinear | tensor_parallel.RowParallelLinear):
        kind = TERowParallelLinear if isinstance(linear, tensor_parallel.RowParallelLinear) else TEColumnParallelLinear
        own = kind(linear.input_size, linear.output_size, config=linear.config)
    else:
        own = TELinear(linear.in_features, linear.out_features, config=linear.config)
    own.load_state_dict(dict(linear.named_parameters()))
    return own


def apply(chunks, targets, **settings):
    """Wrap the modules with these last names. `settings` are those of ms-swift's class."""
    for chunk in chunks:
        for name, module in list(chunk.named_modules()):
            if name.rpartition(".")[2] in targets:
                chunk.set_submodule(name, LoraParallelLinear(_as_transformer_engines(module), "default", **settings))
            if hasattr(module, "in_proj"):
                module.sharded_state_dict = types.MethodType(GatedDeltaNet.sharded_state_dict, module)
    return chunks


def exported_inputs(chunk):
    """The factors of attention's and DeltaNet's inputs under transformers' names, as ms-swift exports them.

    Its model orders those rows otherwise than Megatron's, whose logits therefore cannot judge them.
    """
    bridge, config = GPTBridge.__new__(GPTBridge), types.SimpleNamespace(**vars(chunk.config), task_type="causal_lm")
    bridge.config, bridge.pp_size, bridge.ep_size = config, 1, 1
    bridge.tp_size, bridge.tp_group = config.tensor_model_parallel_size, chunk.pg_collection.tp
    bridge.pp_group = bridge.pp_rank = bridge._target_device = None
    bridge._peft_format, bridge._adapter_name, bridge._only_master_rank = True, "default", False
    bridge._peft_target_modules, bridge._is_fp8_param, bridge._stream_to_cpu = set(), lambda _: False, lambda: False
    tensors, to = {}, torch.Tensor.to
    with patch.object(torch.Tensor, "to", lambda self, *args: self if args == ("cuda",) else to(self, *args)):
        for number, mixer in enumerate(layer.self_attention for layer in chunk.decoder.layers):
            is_linear = hasattr(mixer, "in_proj")
            own = (bridge._set_linear_in_proj if is_linear else bridge._set_qkv)(mixer, {}, False)
            parent = f"base_model.model.model.layers.{number}.{'linear_attn' if is_linear else 'self_attn'}"
            tensors |= {f"{parent}.{key}": value.contiguous() for key, value in own.items()}
    return tensors
