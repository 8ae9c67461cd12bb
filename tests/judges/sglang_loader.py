"""SGLang's own LoRA manager, adapter, memory pool and layer wrappers on a CPU, read back as transformers' parameters.

The model is SGLang's class, with its LoRA hooks, but filled with weightless layers of the right sizes, as if launched
with `--disable-shared-experts-fusion`. The rest of SGLang needs a GPU even to import, and is stubbed out, so this
module cannot share a process with a working SGLang.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tests.judges.vllm_layout import PACKED, Layout

_MODEL_FILES = {
    "DeepseekV3ForCausalLM": "deepseek_v2",
    "Glm4MoeForCausalLM": "glm4_moe",
    "GptOssForCausalLM": "gpt_oss",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "OlmoeForCausalLM": "olmoe",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen2MoeForCausalLM": "qwen2_moe",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3NextForCausalLM": "qwen3_next",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe",
    "Qwen3_5ForCausalLM": "qwen3_5_text",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5_text",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5",
}
_LORA_FILES = ("eviction_policy", "layers", "lora", "lora_config", "lora_manager", "lora_registry", "mem_pool", "utils")
_REAL = {
    "sglang.srt.layers.utils.common",
    *(f"sglang.srt.lora.{name}" for name in _LORA_FILES),
    *(f"sglang.srt.models.{name}" for name in (*_MODEL_FILES.values(), "qwen3_vl")),
}


def updates(
    model_folder: str | Path, adapter_folder: str | Path, *, lora_target_modules: set[str] | None = None
) -> dict[str, Tensor]:
    """Every non-zero dense update of a server launched with this adapter in `--lora-paths`.

    Raises what SGLang raises, at launch or on the adapter's first request.
    """
    layout = Layout(model_folder)
    path = str(Path(adapter_folder).resolve())
    reference = _srt("lora.lora_registry").LoRARef(lora_name="adapter", lora_path=path, pinned=False)
    with _Unpinned():
        manager = _srt("lora.lora_manager").LoRAManager(
            base_model=_model(layout),
            base_hf_config=layout.config,
            max_device_loras=2,
            load_config=None,
            dtype=torch.float32,
            server_args=None,
            target_modules=lora_target_modules,
            lora_paths=[reference],
        )
        manager.fetch_new_loras({reference.lora_id})
    slot = manager.memory_pool.get_buffer_id(reference.lora_id)
    scale = manager.loras[reference.lora_id].scaling

    found = {}
    for layer in manager.lora_modules:
        for name, module in layer.items():
            if isinstance(module.base_layer, _Experts):
                found |= layout.experts(name, *_expert_updates(module, slot))
            else:
                found |= layout.linear(name, scale * _linear_update(module, slot))
    if embedding := manager.embed_tokens_module:
        update = embedding.embedding_B_buffer[slot] @ embedding.embedding_A_buffer[slot]
        found |= layout.linear("embed_tokens", scale * update.T)
    if head := manager.lm_head_module:
        found |= layout.linear("lm_head", scale * head.lm_head_B_buffer[slot] @ head.lm_head_A_buffer[slot])
    return {name: update for name, update in found.items() if update.any()}


def _linear_update(module: nn.Module, slot: int) -> Tensor:
    """Each block of B's rows has a block of A to itself."""
    a, b = module.lora_a[slot], module.lora_b[slot]
    blocks = zip(pairwise(module.lora_offsets), a.split(b.shape[1]), strict=True)
    return torch.cat([b[start:stop] @ a_block for (start, stop), a_block in blocks])


def _expert_updates(module: nn.Module, slot: int) -> tuple[Tensor, Tensor]:
    """The pool has already folded the scale into the experts' B.

    The kernel pairs the first half of B's rows with gate's A and the second half with up's. It does so even in gpt-oss,
    whose rows the pool has made to alternate.
    """
    a_blocks = module.gate_up_lora_a_weights[slot].chunk(2, dim=1)
    b_blocks = module.gate_up_lora_b_weights[slot].chunk(2, dim=1)
    gate_up = torch.cat([b @ a for a, b in zip(a_blocks, b_blocks, strict=True)], dim=1)
    return gate_up, module.down_lora_b_weights[slot] @ module.down_lora_a_weights[slot]


class _Linear(nn.Module):
    """The sizes that SGLang's LoRA wrappers read from a linear layer, at a tensor parallel size of 1."""

    def __init__(self, columns: int, rows: list[int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0))
        self.input_size_per_partition = columns
        self.output_size = sum(rows)
        self.output_sizes = self.output_partition_sizes = rows
        self.tp_group = self.kv_tp_group = None


class _Column(_Linear): ...


class _Merged(_Column): ...


class _Row(_Linear): ...


class _Replicated(_Linear): ...


class _QKV(_Column):
    def __init__(self, columns: int, rows: list[int]) -> None:
        super().__init__(columns, rows)
        # Only the products of head counts and head size matter to the wrapper.
        self.head_size = self.num_kv_head_replicas = 1
        self.total_num_heads = self.q_proj_shard_size = rows[0]
        self.total_num_kv_heads = self.kv_proj_shard_size = rows[1]


class _Embedding(_Linear):
    def __init__(self, columns: int, rows: list[int]) -> None:
        super().__init__(columns, rows)
        self.embedding_dim = columns
        self.num_embeddings = self.org_vocab_size = rows[0]


class _Head(_Embedding): ...


class _Experts(nn.Module):
    is_shared_fused_moe = should_fuse_routed_scaling_factor_in_topk = False
    moe_tp_size, moe_tp_rank = 1, 0

    def __init__(self, count: int, width: int, alternating: bool) -> None:
        super().__init__()
        self.num_local_experts = count
        self.intermediate_size_per_partition = width
        # SGLang takes gpt-oss's activation constant as the sign that rows alternate.
        self.moe_runner_config = SimpleNamespace(is_gated=True, gemm1_alpha=1.702 if alternating else None)
        self.dispatcher = self.runner = None
        self.quant_method = MagicMock()


_LAYER_CLASSES = {
    "down_proj": _Row,
    "embed_tokens": _Embedding,
    "gate_up_proj": _Merged,
    "in_proj_ba": _Merged,
    "in_proj_qkvz": _Merged,
    "kv_b_proj": _Column,
    "lm_head": _Head,
    "o_proj": _Row,
    "out_proj": _Row,
    "q_b_proj": _Column,
    "qkv_proj": _QKV,
}


def _model(layout: Layout) -> nn.Module:
    model = _hollow(_model_class(layout.architecture), layout.config)
    config = layout.text_config
    if config.model_type.startswith("qwen3_5"):
        # The multimodal class asks this one for its sizes.
        model.model = _hollow(_srt("models.qwen3_5").Qwen3_5ForCausalLM, config)
    if not hasattr(config, "intermediate_size"):
        # SGLang's own config class for Qwen3.5-MoE has a default, which the pool reads and then overrules.
        config.intermediate_size = 0
    for path, layer in _layers(layout).items():
        *parents, leaf = (path if path == "lm_head" else f"model.{path}").split(".")
        node = model
        for parent in parents:
            if not hasattr(node, parent):
                node.add_module(parent, nn.Module())
            node = getattr(node, parent)
        node.add_module(leaf, layer)
    return model


def _model_class(architecture: str) -> type[nn.Module]:
    # Some model files import Triton. The stub must not outlive the import, or torch and vLLM would take it for real.
    stub = sys.modules.setdefault("triton", _Off())
    try:
        return getattr(_srt(f"models.{_MODEL_FILES[architecture]}"), architecture)
    finally:
        if isinstance(stub, _Off):
            del sys.modules["triton"]


def _hollow(model_class: type[nn.Module], config: object) -> nn.Module:
    model = model_class.__new__(model_class)
    nn.Module.__init__(model)
    model.config = config
    return model


def _layers(layout: Layout) -> dict[str, nn.Module]:
    config = layout.text_config
    packed_name = {part: name for name, parts in PACKED.items() if name != "fused_qkv_a_proj" for part in parts}
    layers = {}
    for path, shape in layout.shapes.items():
        parent, dot, leaf = path.rpartition(".")
        if len(shape) == 3:
            if leaf == "gate_up_proj":
                width = shape[1] * shape[2] // (2 * config.hidden_size)
                layers[parent] = _Experts(shape[0], width, alternating=config.model_type == "gpt_oss")
            continue
        rows = [shape[0]]
        if leaf in packed_name:
            leaf = packed_name[leaf]
            rows = [layout.shapes[f"{parent}.{part}"][0] for part in PACKED[leaf]]
        if leaf == "in_proj_qkvz":
            keys = config.linear_num_key_heads * config.linear_key_head_dim
            values = config.linear_num_value_heads * config.linear_value_head_dim
            rows = [keys, keys, values, values]
        layers[parent + dot + leaf] = _LAYER_CLASSES.get(leaf, _Replicated)(shape[1], rows)
    return layers


class _Unpinned(TorchFunctionMode):
    """Pinning memory takes a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is Tensor.pin_memory:
            return args[0]
        return func(*args, **{key: value for key, value in (kwargs or {}).items() if key != "pin_memory"})


class _Off(MagicMock):
    """Whatever is asked of it, the answer is falsy: no GPU, no optional feature."""

    def __init__(self, *args, **kwargs) -> None:
        super().__init__(*args, **kwargs)
        self.__bool__ = lambda self: False
        self.__or__ = self.__ror__ = lambda self, other: object


class _StubClass(type):
    def __getattr__(cls, name: str) -> _Off:
        # Constants and enum members only, since model classes inherit from stubs and are probed for hooks.
        if not name.isupper():
            raise AttributeError(name)
        return _Off()


class _StubModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        if f"{self.__name__}.{name}" in _REAL:
            return importlib.import_module(f"{self.__name__}.{name}")
        is_class = name[0].isupper() and not name.isupper()
        value = _StubClass(name, (), {"__init__": lambda *args, **kwargs: None}) if is_class else _Off()
        setattr(self, name, value)
        return value


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self._root = Path(PathFinder.find_spec("sglang").origin).parents[1]

    def find_spec(self, name, path, target=None) -> ModuleSpec | None:
        if name in _REAL:
            return importlib.util.spec_from_file_location(name, self._root / f"{name.replace('.', '/')}.py")
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "sglang" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StubModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _WeightFiles:
    """Stands in for SGLang's checkpoint reader, which takes every safetensors file in the folder."""

    def __init__(self, load_config: None) -> None:
        self.load_config = load_config

    @staticmethod
    def Source(folder: str, **options) -> Path:
        return Path(folder)

    def _get_weights_iterator(self, folder: Path):
        for file in sorted(folder.glob("*.safetensors")):
            yield from load_file(file).items()


def _srt(name: str) -> ModuleType:
    return importlib.import_module(f"sglang.srt.{name}")


def _install_stubs() -> None:
    sys.meta_path.insert(0, _Finder())
    one_gpu = _Off(tp_size=1, tp_rank=0, attn_tp_size=1, moe_ep_size=1, moe_ep_rank=0, moe_tp_size=1, moe_tp_rank=0)
    flags = _Off(device_lora_eviction_policy="lru", experts_shared_outer_loras=None)
    moe_backend = _Off()
    moe_backend.is_lora.return_value = False
    stand_ins = {
        "distributed.utils": {"get_group_rank_size": lambda group: (0, 1)},
        "layers.linear": {
            "ColumnParallelLinear": _Column,
            "LinearBase": _Linear,
            "MergedColumnParallelLinear": _Merged,
            "QKVParallelLinear": _QKV,
            "ReplicatedLinear": _Replicated,
            "RowParallelLinear": _Row,
        },
        "layers.moe.fused_moe_triton.layer": {"FusedMoE": _Experts},
        "layers.moe.utils": {"get_moe_runner_backend": lambda: moe_backend},
        "layers.utils": {"get_layer_id": _srt("layers.utils.common").get_layer_id},
        "layers.vocab_parallel_embedding": {"ParallelLMHead": _Head, "VocabParallelEmbedding": _Embedding},
        "managers.io_struct": {"LoRAUpdateOutput": SimpleNamespace},
        "model_loader.loader": {"DefaultModelLoader": _WeightFiles},
        "runtime_context": {"get_lora": lambda: flags, "get_parallel": lambda: one_gpu},
    }
    for module, members in stand_ins.items():
        vars(_srt(module)).update(members)


_install_stubs()
