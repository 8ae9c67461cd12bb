"""vLLM's own model classes, weight loaders and LoRA manager on a CPU, read back as transformers' parameters.

No forward pass runs, so the read-back spells out what the forward would do with each buffer.
"""

# ruff: noqa: E402

import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from unittest.mock import MagicMock

_SCRATCH = tempfile.TemporaryDirectory(prefix="vllm-judge-")
# vLLM reads these on import. They hold it to loopback, and keep it from reporting usage or writing to the home folder.
os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    VLLM_CACHE_ROOT=_SCRATCH.name,
    VLLM_CONFIG_ROOT=_SCRATCH.name,
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

import torch
from torch import Tensor, nn
from vllm import distributed
from vllm.config import KernelConfig, LoRAConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.lora.layers import FusedMoEWithLoRA, LogitsProcessorWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms.cpu import CpuPlatform

from tests.judges.vllm_layout import Layout

# Both checks guard kernels that are never launched here.
CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
TritonExperts._supports_current_device = staticmethod(lambda: True)


class Server:
    """One vLLM worker. `lora_flags` are fields of vLLM's `LoRAConfig`, such as `enable_embedding_modules`."""

    def __init__(self, model_folder: str | Path, max_lora_rank: int = 16, *, lora: bool = True, **lora_flags) -> None:
        self._layout = Layout(model_folder)
        _import_model_class(self._layout.architecture)
        self._config = VllmConfig(
            model_config=ModelConfig(
                model=str(model_folder),
                dtype="float32",
                enforce_eager=True,
                max_model_len=64,
                skip_tokenizer_init=True,
                # The published DeepSeek-V3 config says this, and it gives the router its bias.
                hf_overrides={"topk_method": "noaux_tc"} if "Deepseek" in self._layout.architecture else {},
            ),
            # The backend that LoRA forces anyway. The CPU's own rejects tiny sizes.
            kernel_config=KernelConfig(moe_backend="triton"),
            lora_config=LoRAConfig(max_lora_rank=max_lora_rank, **lora_flags) if lora else None,
        )
        with set_current_vllm_config(self._config):
            _join_process_group()
            self.model = initialize_model(self._config)
            for parameter in self.model.parameters():
                if parameter.is_floating_point():
                    parameter.data.fill_(torch.nan)
            # Taken now, since enabling LoRA moves these modules under wrappers.
            self._base_modules = dict(self.model.named_modules(remove_duplicate=False))
            if lora:
                self._enable_lora()

    def updates(
        self, adapter_folder: str | Path, *, include_bypassed: bool = False, **request_flags
    ) -> dict[str, Tensor]:
        """Every non-zero dense update that serving this adapter applies. Raises what vLLM's loader raises.

        `include_bypassed` adds the updates that vLLM loads but that its forward skips, always or in part.
        `request_flags` are fields of vLLM's `LoRARequest`.
        """
        self._worker.remove_all_adapters()
        self._worker.add_adapter(LoRARequest("adapter", 1, str(Path(adapter_folder).resolve()), **request_flags))
        bypassed = set() if include_bypassed else self._called_unwrapped()
        found = {}
        for name, module in self.model.lora_manager.modules.items():
            if module.base_layer in bypassed:
                continue
            if isinstance(module, FusedMoEWithLoRA):
                found |= self._layout.experts(name, *_expert_updates(module))
            else:
                found |= self._linear(name, _linear_update(module))
        return {name: update for name, update in found.items() if update.any()}

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Hands base weights to the model's own `load_weights`, as an in-place weight update does."""
        with set_current_vllm_config(self._config):
            self.model.load_weights(iter(weights))

    def weights(self) -> dict[str, Tensor]:
        """A copy of the language model's linear, expert, embedding and head weights; NaN where never loaded."""
        found = {}
        for name, module in self._base_modules.items():
            if isinstance(module, MoERunner):
                experts = module.routed_experts
                found |= self._layout.experts(name, experts.w13_weight.data, experts.w2_weight.data)
            elif isinstance(weight := getattr(module, "weight", None), Tensor):
                found |= self._linear(name, weight.data)
        return {name: weight.clone() for name, weight in found.items()}

    def never_loaded(self) -> list[str]:
        """Parameters of any kind, such as biases and norms, that still hold NaN."""
        return [name for name, parameter in self.model.named_parameters() if parameter.isnan().any()]

    def _enable_lora(self) -> None:
        # A server has loaded its checkpoint by now, which builds the expert kernels and, in the transformers backend,
        # settles whether experts are called gate_proj or w1.
        for module in self._base_modules.values():
            if isinstance(module, MoERunner):
                experts = module.routed_experts
                experts.quant_method.process_weights_after_loading(experts)
                experts._is_mixtral_format = False
        embeddings = getattr(self.model, "embedding_modules", {})
        self._worker = LRUCacheWorkerLoRAManager(self._config, torch.device("cpu"), embeddings)
        self._worker.create_lora_manager(self.model, self._config)

    def _called_unwrapped(self) -> set[nn.Module | None]:
        """Layers that the forward calls through a reference of its own, which LoRA's wrapping may have missed."""
        layers = set()
        for module in self._base_modules.values():
            if isinstance(module, MoERunner):
                layers.add(module.gate)
            elif isinstance(module, MLAAttention):
                # The backend runs prefill with this reference. Decoding goes through the wrapper.
                layers.add(module.impl.kv_b_proj)
        return layers

    def _linear(self, module: str, matrix: Tensor) -> dict[str, Tensor]:
        found = self._layout.linear(module, matrix)
        config = self._layout.text_config
        if config.model_type == "llama4_text":
            # vLLM rotates the two halves of a head where transformers rotates adjacent pairs. It reorders the rows of
            # base weights to match, but not those of adapters.
            for name, rows in found.items():
                if name.endswith(("q_proj.weight", "k_proj.weight")):
                    found[name] = rows.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        return found


def _linear_update(module: nn.Module) -> Tensor:
    """The update in slot 0. vLLM has already folded the scale into B."""
    a, b = module.lora_a_stacked, module.lora_b_stacked
    if isinstance(module, VocabParallelEmbeddingWithLoRA):
        return a[0] @ b[0, 0].T
    if isinstance(module, LogitsProcessorWithLoRA):
        return b[0, 0] @ a[0, 0]
    return torch.cat([b_slice[0, 0] @ a_slice[0, 0] for a_slice, b_slice in zip(a, b, strict=True)])


def _expert_updates(module: FusedMoEWithLoRA) -> tuple[Tensor, Tensor]:
    """Slices land side by side on the base weight's rows, even in gpt-oss, where those alternate gate and up."""
    slices = zip(module.w13_lora_a_stacked, module.w13_lora_b_stacked, strict=True)
    gate_up = torch.cat([b[0] @ a[0] for a, b in slices], dim=1)
    return gate_up, module.w2_lora_b_stacked[0][0] @ module.w2_lora_a_stacked[0][0]


def _import_model_class(architecture: str) -> None:
    """Otherwise vLLM inspects the class in a subprocess, which is slow and lacks the patches made here."""
    if "torchvision" not in sys.modules and not importlib.util.find_spec("torchvision"):
        # Multimodal classes import it, only to preprocess images. transformers must first see that it is absent.
        importlib.import_module("transformers.image_processing_backends")
        importlib.import_module("transformers.video_processing_utils")
        for suffix in ("", ".transforms", ".transforms.v2", ".transforms.v2.functional"):
            sys.modules[f"torchvision{suffix}"] = MagicMock(__spec__=MagicMock())
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def _join_process_group() -> None:
    if not torch.distributed.is_initialized():
        distributed.init_distributed_environment(1, 0, f"file://{_SCRATCH.name}/store", 0, "gloo")
    # The groups depend on the model: a dense one gets no expert group. Older servers can go on with the newer groups.
    distributed.destroy_model_parallel()
    distributed.initialize_model_parallel(1, 1)
