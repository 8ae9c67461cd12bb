"""In each of vLLM's workers: holding an upload's bytes, and loading it from them whenever vLLM asks for its path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import torch
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import PackedLoRALayerWeights
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.v1.worker.worker_base import WorkerBase

from ..common import dtypes
from ..common.arrays import bytes_of
from ..pairs.names import key_of_b
from ..servers.versions import UPLOADED
from ..storage.safetensors import Header
from ..tools.vllm.uploads import ReadBack, manifest_of
from .read_back import differences

METHOD = "lora_bridge_call"


class ExpertForm(NamedTuple):
    """The last segments of the experts' names in an upload, and whether fused gate and up rows take turns."""

    first: list[str]
    second: str
    is_interleaved: bool


class _Upload(NamedTuple):
    data: torch.Tensor
    experts: ExpertForm


_uploads: dict[str, _Upload] = {}  # by path


def install() -> None:
    """Give workers our method, and have their loader know our paths. No extension class is taken up."""
    load_folder = WorkerLoRAManager._load_adapter

    def load(manager: Any, request: Any) -> Any:
        if request.lora_path.startswith(UPLOADED):
            return _lora_model(manager._adapter_manager, request.lora_path, request.lora_int_id)
        return load_folder(manager, request)

    WorkerLoRAManager._load_adapter = load
    setattr(WorkerBase, METHOD, _call)


def _call(worker: Any, function: str, *arguments: Any) -> tuple[Any, str | None]:
    """An error is returned, since one that only some workers raised would leave the others' answers unread."""
    try:
        return _FUNCTIONS[function](worker, *arguments), None
    except Exception as error:
        return None, str(error) or type(error).__name__


def _begin(worker: Any, path: str, size: int, experts: list[Any]) -> None:
    _uploads[path] = _Upload(torch.empty(size, dtype=torch.uint8, device="cpu"), ExpertForm(*experts))


def _write(worker: Any, path: str, offset: int, chunk: bytes) -> None:
    bytes_of(_uploads[path].data)[offset : offset + len(chunk)] = chunk


def _free(worker: Any, path: str, number: int | None) -> None:
    _uploads.pop(path, None)
    if number is not None:
        worker.remove_lora(number)


def _read_back(worker: Any, path: str, request: bytes) -> bytes:
    """Hold the slots of the request's adapter, which is loaded if it has none, against the upload at this path."""
    adapter, manager = msgspec.msgpack.decode(request, type=LoRARequest), worker.get_model().lora_manager
    worker.add_lora(adapter)
    expected = _lora_model(manager, path, adapter.lora_int_id)
    manager._create_merged_loras_inplace(expected)
    found = differences(manager, manager.lora_index_to_id.index(adapter.lora_int_id), expected)
    return msgspec.json.encode(ReadBack(found, dtypes.name_of(manager.lora_config.lora_dtype)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {"begin": _begin, "write": _write, "free": _free, "read_back": _read_back}


def _lora_model(manager: Any, path: str, number: int) -> Any:
    data, experts = _uploads[path]
    header = Header(path, len(data), lambda offset, length: bytearray(bytes_of(data)[offset : offset + length]))
    manifest, dtype, tensors = manifest_of(header), manager.lora_config.lora_dtype, {}
    for key, first in ({key: key for key in header.infos} | manifest.copies).items():
        info, offset = header.infos[first], header.offsets[first]
        values = data[offset : offset + info.nbytes].view(dtypes.to_torch(info.dtype)).view(info.shape)
        is_b = key_of_b(key) == key and ".lora_" in key
        tensors[key] = values.to(dtype, copy=True) if is_b else values  # vLLM scales B in place
    config = {"r": manifest.rank, "lora_alpha": manifest.alpha, "target_modules": []}
    helper = PEFTHelper.from_dict(config | {"modules_to_save": manifest.saved_modules or None})
    helper.validate_legal(manager.lora_config)
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    model = LoRAModel.from_lora_tensors(
        number, tensors, helper, "cpu", dtype, manager.vocab_size, mapper and mapper.get_rename_mapper()
    )
    manager._validate_classification_head_lora(model)
    for name, module in manager.modules.items():
        if isinstance(module, FusedMoEWithLoRA):
            _pack_experts(manager, model, name, module, experts)
    return model


def _pack_experts(manager: Any, model: Any, name: str, module: Any, form: ExpertForm) -> None:
    """Make of a layer's stacks the lists that vLLM would build from a tensor for each expert."""
    found = [manager._get_lora_layer_weights(model, f"{name}.{leaf}") for leaf in (*form.first, form.second)]
    if not all(found):  # reading back names any that are left over
        return
    *first, down = (model.loras.pop(weights.module_name).optimize() for weights in found)
    pairs = [(weights.lora_a, weights.lora_b) for weights in (first[0], down)]
    buffers = [(module.w13_lora_a_stacked[0], module.w13_lora_b_stacked[0])]
    buffers.append((module.w2_lora_a_stacked[0], module.w2_lora_b_stacked[0]))
    if not isinstance(module, FusedMoE3DWithLoRA):  # it wants gate, down and up, even if there is no gate
        pairs.append((first[-1].lora_a, first[-1].lora_b))
        buffers.append(buffers[0])
        if len(first) < len(module.w13_lora_b_stacked):
            a, b = pairs[0]
            gate, up = (b[:, 0::2], b[:, 1::2]) if form.is_interleaved else b.chunk(2, dim=1)
            pairs[0], pairs[2] = (a, gate), (a, up)
    all_a, all_b = (
        [_of_local_experts(pair[side], buffer[side], name, module) for pair, buffer in zip(pairs, buffers, strict=True)]
        for side in (0, 1)
    )
    model.loras[name] = PackedLoRALayerWeights(name, model.rank, [], all_a, all_b, scaling=[1] * len(pairs))


def _of_local_experts(factor: torch.Tensor, buffer: torch.Tensor, name: str, module: Any) -> torch.Tensor:
    count = buffer.shape[1]
    if len(factor) == 1:
        return factor.expand(count, -1, -1).contiguous()  # vLLM pins it, which a view with no stride cannot be
    if count < module.local_num_experts:  # vLLM would give all experts the first one's
        raise ValueError(f"the experts of {name} share no factor. Start the server without --enable-moe-shared-loras.")
    start = module.ep_rank * count if module.use_ep else 0
    return factor[start : start + count].contiguous()
