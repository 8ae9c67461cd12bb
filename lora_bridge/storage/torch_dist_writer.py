"""Writing a `torch_dist` checkpoint block by block, in the form that megatron-core loads at any parallel layout."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from ..common.arrays import contiguous
from ..common.lazy import torch
from .blocks import Block
from .documents import to_json
from .staging import Stage
from .tasks import Progress
from .torch_dist import METADATA

COMMON = "common.pt"
_DATA_FILE = "__0_0.distcp"


def write_torch_dist(
    stage: Stage, folder: str, blocks: Sequence[Block], common: Mapping[str, Any], progress: Progress | None
) -> None:
    """Write a torch_dist checkpoint. Each stack is one tensor, or one layer's entry on the leading axis of one.

    `common` is the state that is no tensor.
    """
    from torch.distributed.checkpoint import filesystem
    from torch.distributed.checkpoint import metadata as dcp

    entries: dict[str, Any] = {}
    places = {}
    done, total = 0, sum(block.nbytes for block in blocks)
    with stage.create(f"{folder}/{_DATA_FILE}").open("r+b") as file:
        for block in blocks:
            for stack, tensor in block.tensors():
                (name,), shape = stack.names, stack.info.shape
                size, sizes, offsets = shape, shape, (0,) * len(shape)
                if stack.entry:
                    size, sizes, offsets = (stack.entry.length, *shape), (1, *shape), (stack.entry.number, *offsets)
                properties = dcp.TensorProperties(dtype=tensor.dtype)
                chunks = entries.setdefault(name, dcp.TensorStorageMetadata(properties, torch.Size(size), [])).chunks
                start = file.tell()
                _save(contiguous(tensor).cpu().view(sizes), file)
                place = filesystem._StorageInfo(_DATA_FILE, start, file.tell() - start)
                places[dcp.MetadataIndex(name, offsets, len(chunks))] = place
                chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
            done += block.nbytes
            if progress:
                progress(done, total)
    stage.create(f"{folder}/{METADATA}", pickle.dumps(dcp.Metadata(entries, storage_data=places), protocol=4))
    stage.create(f"{folder}/metadata.json", to_json({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
    with stage.create(f"{folder}/{COMMON}").open("r+b") as file:
        _save(common, file)


def _save(value: Any, file: Any) -> None:
    if isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() != value.nbytes:
        value = value.clone()  # a view would drag its whole storage along
    buffer = io.BytesIO()  # given the file, torch would turn a full disk into a RuntimeError
    torch.save(value, buffer)
    file.write(buffer.getbuffer())
