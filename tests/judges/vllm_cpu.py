"""Importing this, before anything of vLLM's, lets its CUDA wheel run on a CPU under Triton's interpreter.

The engine, scheduler, model runner, model classes, LoRA manager and layers stay vLLM's own, and so do the Triton
kernels for LoRA, experts, the experts' LoRA, attention and DeltaNet. What is ours is here and in `vllm_ops`.
"""

# ruff: noqa: E402

import dataclasses
import functools
import importlib.util
import inspect
import os
import sys
import tempfile
from unittest.mock import MagicMock

_SCRATCH = tempfile.TemporaryDirectory(prefix="vllm-judge-")
# These hold vLLM to loopback, and keep it from reporting usage or writing to the home folder.
os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    VLLM_CACHE_ROOT=_SCRATCH.name,
    VLLM_CONFIG_ROOT=_SCRATCH.name,
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)
os.environ.update(
    CUDA_VISIBLE_DEVICES="",  # or else vLLM turns Triton off when it finds no driver
    TRITON_INTERPRET="1",
    VLLM_CPU_CI_ENV="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",  # or else each worker needs a NUMA node of its own
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_TARGET_DEVICE="cpu",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own stand-ins for CUDA streams and pinned memory
from triton.runtime import interpreter
from vllm import __version_tuple__, _custom_ops
from vllm.lora.ops.triton_ops import lora_expand_op, lora_shrink_op
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.triton_utils import force_first_config, tl
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.judges import vllm_ops

IS_OLDER = __version_tuple__ < (0, 26)  # 0.25.1, which trainers pin. It runs dense layers and experts here, no more
if not IS_OLDER:
    from vllm.distributed.weight_transfer import nccl_common
    from vllm.model_executor.layers.mamba.ops import gather_initial_states, scatter_states
    from vllm.third_party.flash_linear_attention.ops import chunk as chunked_delta_rule


class _PassesForGpu(CpuPlatform):
    def is_cpu(self):
        return False


class _TakesExpertsWithNoGate(CpuPlatform):
    def is_cuda_alike(self):
        return True


def _choose_the_gpu_kernels():
    def attention_backend(cls, selected, attn_selector_config, **_):
        mla = attn_selector_config.use_mla
        return (AttentionBackendEnum.TRITON_MLA if mla else AttentionBackendEnum.TRITON_ATTN).get_path()

    CpuPlatform.get_attn_backend_cls = classmethod(attention_backend)
    CpuPlatform.get_punica_wrapper = classmethod(lambda cls: "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU")
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    qwen_gdn_linear_attn.current_platform = _PassesForGpu()
    moe_config.current_platform = _TakesExpertsWithNoGate()
    force_first_config.install()  # autotuning times kernels on a GPU
    torch.cuda.get_device_capability = lambda device=None: (8, 0)  # it only picks tile sizes


def _replace_compiled_ops():
    CustomOp.dispatch_forward = lambda self, compile_native: self.forward_native  # norms and rotations have a twin
    _custom_ops.concat_and_cache_mla = vllm_ops.concat_and_cache_mla
    _custom_ops.moe_align_block_size = vllm_ops.moe_align_block_size
    _custom_ops.moe_lora_align_block_size = vllm_ops.moe_lora_align_block_size
    _custom_ops.moe_sum = vllm_ops.moe_sum
    _custom_ops.topk_sigmoid = vllm_ops.top_k_by(torch.sigmoid)
    _custom_ops.topk_softmax = vllm_ops.top_k_by(lambda logits: logits.softmax(-1))
    torch.ops._C.gelu_tanh_and_mul = vllm_ops.gelu_tanh_and_mul
    torch.ops._C.mamba_chunk_scan_fwd_cpu = vllm_ops.mamba_scan
    torch.ops._C.silu_and_mul = vllm_ops.silu_and_mul
    torch.ops._C.swigluoai_and_mul = vllm_ops.swigluoai_and_mul
    torch.ops._C.gelu_quick = None  # a tower looks it up, and no such tower is run
    torch.ops._C.init_cpu_memory_env = lambda nodes: None


def _strip_asserts(module, name):
    optimised = compile(inspect.getsource(module), module.__file__, "exec", optimize=1)
    functions = {code.co_name: code for code in optimised.co_consts if inspect.iscode(code)}
    inspect.unwrap(getattr(module, name)).__code__ = functions[name]


def _lift_limits_that_the_interpreter_lacks():
    MLACommonBackend.get_supported_head_sizes = classmethod(lambda cls: [])  # which means any
    # These launchers insist on half precision, which would blur every comparison.
    _strip_asserts(lora_shrink_op, "_lora_shrink")
    _strip_asserts(lora_expand_op, "_lora_expand")


class _LoopIndex(int):
    """In a compiled kernel, the index of a loop is a tensor, which can be cast."""

    def to(self, dtype):
        return self


def _let_delta_net_be_interpreted():
    def late_bound(name):
        return lambda x: getattr(tl, name)(x)

    # These launchers insist on half precision, or on CUDA tensors.
    _strip_asserts(chunked_delta_rule, "chunk_gated_delta_rule")
    _strip_asserts(gather_initial_states, "gather_initial_states")
    _strip_asserts(scatter_states, "scatter_states")

    for path, module in list(sys.modules.items()):
        if path.startswith("vllm.third_party.flash_linear_attention."):
            module.range = lambda *bounds: map(_LoopIndex, range(*bounds))
            # The interpreter patches `tl` at each launch, which an alias made on import does not see.
            for name in vars(module).keys() & {"exp", "exp2", "log", "log2"}:
                setattr(module, name, late_bound(name))


def _hurry_the_interpreter():
    """More than half of its time goes to two things that change no result."""
    # It prepares a check for overflow at every integer operation, which only its debug mode then makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches `tl` anew whenever a kernel calls a function, though once in a launch is enough.
    patch_once = interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    launch = interpreter.InterpretedFunction.run

    def launch_afresh(*arguments, **keywords):
        patch_once.cache_clear()
        return launch(*arguments, **keywords)

    interpreter.InterpretedFunction.run = launch_afresh


class _StoreCommunicator:
    """In place of NCCL for weight transfer: each broadcast goes through the store in which the ranks have met."""

    def __init__(self, master_address, master_port, rank, world_size, device):
        self.rank = rank
        self._store = nccl_common.stateless_init_metadata_group(master_address, master_port, rank, world_size)

    def broadcast(self, tensor, src, stream):
        assert tensor.is_contiguous()
        sent = self._store.broadcast_obj(tensor.clone() if self.rank == src else None, src)
        assert (sent.dtype, sent.shape) == (tensor.dtype, tensor.shape)
        if self.rank != src:
            tensor.copy_(sent)

    def destroy(self):
        del self._store


def _transfer_weights_without_nccl():
    nccl_common.stateless_init_process_group = _StoreCommunicator
    torch.accelerator.current_device_index = lambda: 0


def _do_without_torchvision():
    """Multimodal classes import it, only to prepare images. transformers must first see that it is absent."""
    importlib.import_module("transformers.image_processing_backends")
    importlib.import_module("transformers.video_processing_utils")
    for suffix in ("", ".transforms", ".transforms.v2", ".transforms.v2.functional"):
        sys.modules[f"torchvision{suffix}"] = MagicMock(__spec__=MagicMock())


def _do_without_processors():
    """transformers' classes in vLLM ask one what the model takes besides text. A tiny model has none."""
    multimodal = importlib.import_module("vllm.model_executor.models.transformers.multimodal")
    multimodal.MultiModalProcessingInfo._get_supported_modalities = lambda self: ["image"]
    importlib.import_module("vllm.config.model").processor_has_attr = lambda *arguments, **keywords: False


def _start_what_the_older_cpu_worker_lacks():
    from vllm.model_executor.layers.fused_moe.oracle import unquantized
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner
    from vllm.v1.worker.workspace import init_workspace_manager

    CPUModelRunner._postprocess_triton = lambda self: init_workspace_manager(torch.device("cpu"))
    sampler = topk_topp_sampler.TopKTopPSampler
    sampler.forward_cpu = sampler.forward_native  # the other is compiled
    topk_topp_sampler.HAS_TRITON = False  # its kernel cannot be interpreted
    unquantized.current_platform = _PassesForGpu()


_choose_the_gpu_kernels()
_replace_compiled_ops()
_lift_limits_that_the_interpreter_lacks()
_hurry_the_interpreter()
if not importlib.util.find_spec("torchvision"):
    _do_without_torchvision()
if IS_OLDER:
    _start_what_the_older_cpu_worker_lacks()
else:
    _let_delta_net_be_interpreted()
    _transfer_weights_without_nccl()
    _do_without_processors()
# vLLM inspects a model class in a new process, which is slow and would lack all of the above.
registry._run_in_subprocess = lambda inspect_class: inspect_class()
