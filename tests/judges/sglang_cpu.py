"""Lets SGLang run on a CPU with no compiled extension: its Triton kernels run under Triton's interpreter.

Import this before anything imports SGLang or Triton. It changes the whole process, which cannot run vLLM afterwards.
Nothing here replaces a line of SGLang's LoRA arithmetic.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.abc
import os
import sys
import tempfile
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

_BASE_EXPERTS = "srt.layers.moe.moe_runner.triton_utils"
_CACHE = tempfile.TemporaryDirectory(prefix="sglang-")
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_CACHE_DIR": _CACHE.name,
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}


class Unpinned(TorchFunctionMode):
    """Pinning memory takes a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{key: value for key, value in (kwargs or {}).items() if key != "pin_memory"})


class _EmptyPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Packages that SGLang imports, and that a text-only forward pass on this path does not need."""

    def find_spec(self, name, path, target=None):
        absent = name.partition(".")[0] in ("sgl_kernel", "torchvision")
        return ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def _module(name):
    return importlib.import_module(f"sglang.{name}")


def _make_importable():
    os.environ.update(_ENVIRONMENT)
    # transformers must learn that torchvision is absent before it seems to be there.
    for name in ("image_processing_backends", "video_processing_utils"):
        importlib.import_module(f"transformers.{name}")
    sys.meta_path.append(_EmptyPackages())
    sys.modules["vllm"] = None  # or SGLang borrows its operators
    sys.modules["vllm._custom_ops"] = MagicMock()  # the rotary layer imports it, and runs its native forward
    sys.modules["sglang.srt.entrypoints.engine"] = MagicMock()


def _group_by_expert(chosen, _experts, block_size, sorted_pairs, expert_of_block, padded_length, *_buffers):
    """In place of a CUDA kernel: lists the (token, choice) pairs expert by expert, each padded to whole blocks."""
    chosen, block = chosen.flatten(), 0
    sorted_pairs.fill_(len(chosen))
    for expert in chosen.unique():
        for pairs in torch.where(chosen == expert)[0].split(block_size):
            sorted_pairs[block * block_size :][: len(pairs)] = pairs
            expert_of_block[block] = expert
            block += 1
    padded_length[0] = block * block_size


def _do_without_a_gpu():
    importlib.import_module("triton.runtime.autotuner").Autotuner._bench = lambda *args, **kwargs: [0.0]
    _module("benchmark.model_batch").get_tokenizer = lambda *args, **kwargs: None
    # This pads sizes for compiled CPU kernels, which do not run here.
    _module("srt.model_executor.model_runner").adjust_config_with_unaligned_cpu_tp = lambda config, *args: config
    for tuning in ("kernels.ops.lora.dense.lora_tuning_config", f"{_BASE_EXPERTS}.fused_moe_triton_config"):
        _module(tuning).get_device_name = lambda *args: "cpu"


def _run_experts_on_triton():
    _module(f"{_BASE_EXPERTS}.moe_align_block_size").sgl_moe_align_block_size = _group_by_expert
    kernel = _module("kernels.ops.lora.moe.fused_moe_lora_kernel")
    kernel.fused_moe_lora = kernel._fused_moe_lora  # the same function, but not registered for CUDA tensors alone
    _module("srt.lora.lora_moe_runners")._SPARSITY_FACTOR = 0  # always group in Python, as for small batches


def _run_glm_as_on_a_gpu():
    """There it fuses the shared expert by default, and leaves routed_scaling_factor to the Triton runner."""
    _module("srt.models.glm4_moe")._is_cuda = True
    torch.cuda.get_device_capability = lambda device=None: (9, 0)


class _LoopIndex(int):
    """In a compiled kernel a loop's index is a tensor, which can be cast."""

    def to(self, dtype):
        return self


def _in_float16(delta_rule, q, k, v, **others):
    """DeltaNet's prefill kernel refuses float32. Casting here alone keeps the rest of the model precise."""
    output, *states = delta_rule(q=q.half(), k=k.half(), v=v.half(), **others)
    return output.float(), *states


def _interpret_delta_net():
    language = importlib.import_module("triton.language")
    torch.cpu.device = contextlib.nullcontext
    _module("srt.layers.attention.linear.gdn_backend")
    caller = _module("srt.layers.attention.linear.kernels.gdn_triton")
    caller.chunk_gated_delta_rule = functools.partial(_in_float16, caller.chunk_gated_delta_rule)
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.kernels.ops.attention.fla."):
            module.range = lambda *bounds: map(_LoopIndex, range(*bounds))
            # The interpreter swaps these in triton.language, so a kernel must look them up there.
            for function in vars(module).keys() & {"exp", "exp2", "log", "log2"}:
                setattr(module, function, lambda x, function=function: getattr(language, function)(x))


def _skip_overflow_checks():
    """They take a quarter of the interpreter's time, and a compiled kernel has them only when it is debugged."""
    builder = importlib.import_module("triton.runtime.interpreter").interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


_make_importable()
_skip_overflow_checks()
_do_without_a_gpu()
_run_experts_on_triton()
_interpret_delta_net()
_run_glm_as_on_a_gpu()
