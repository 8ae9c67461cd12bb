"""`torch.distributed.checkpoint` folders: read as data, and written so that megatron-core loads them at any layout."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..common import arrays, dtypes, limits
from ..common.arrays import Array, contiguous
from ..common.errors import FileError, LoraBridgeError
from ..common.lazy import torch
from . import inert_pickle
from .blocks import Block
from .documents import read_bounded, to_json
from .files import SourceFile
from .slices import RESAVE, Box, Slice, SlicedTensor
from .staging import Stage
from .tasks import Progress
from .tensors import Info, checked_sizes
from .torch_save import StoredTensor, embedded_contents

METADATA = ".metadata"

TORCH_DIST_FILES = (METADATA, "*.distcp")
_PACKAGE = "torch.distributed.checkpoint"
_ALLOWED = {
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
    "torch.serialization._get_layout",
    f"{_PACKAGE}.filesystem._StorageInfo",
    *(f"torch.{dtype}" for dtype in dtypes.BYTES),
    *(f"{_PACKAGE}.planner.{name}" for name in ("SavePlan", "WriteItem", "WriteItemType", "TensorWriteData")),
    *(f"{_PACKAGE}.planner.{name}" for name in ("BytesIOWriteData",)),
    *(f"{_PACKAGE}.metadata.{kind}StorageMetadata" for kind in ("Tensor", "Bytes", "Chunk")),
    *(f"{_PACKAGE}.metadata.{name}" for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    f"{_PACKAGE}.metadata._MEM_FORMAT_ENCODING",
    # megatron-core pickles its own plans up to 0.15, and in that release its own metadata too.
    *(f"megatron.core.dist_checkpointing.strategies.torch.MCore{name}" for name in ("SavePlan", "Metadata")),
}


class Chunk(NamedTuple):
    """A box of a tensor, and where its `torch.save` archive lies."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: SourceFile
    start: int
    length: int


class TorchDist:
    """A torch_dist checkpoint. Chunks are looked up and checked only for the tensors that are asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.infos = folder, dict[str, Info]()
        self._files: dict[str, SourceFile] = {}
        self._tensors: dict[str, SlicedTensor] = {}
        self._preambles: dict[tuple[int, Info], list[bytes]] = {}
        path = folder / METADATA
        if not os.path.lexists(path):
            raise FileError(f"{path} is missing. It is written last, so the save has not ended", RESAVE)
        metadata = inert_pickle.load(read_bounded(path, limits.DOCUMENT_BYTES), _ALLOWED, path)
        try:
            self._entries, self._places = metadata.state["state_dict_metadata"], {}
            for key, entry in self._entries.items():
                if entry.name == "TensorStorageMetadata":
                    dtype = entry.state["properties"].state[0].name
                    if type(key) is not str or dtype not in dtypes.BYTES:
                        raise ValueError(key)
                    self.infos[key] = Info(dtype, checked_sizes(entry.state["size"]))
            for index, place in metadata.state["storage_data"].items():
                if index.state["fqn"] in self.infos:
                    self._places[index.state["fqn"], checked_sizes(index.state["offset"])] = place.state
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self._damaged("it is not the metadata of a torch_dist checkpoint") from None

    @property
    def files(self) -> list[SourceFile]:
        """The data files that `grid` has seen."""
        return list(self._files.values())

    def grid(self, key: str) -> tuple[int, ...]:
        """How many ways each axis is cut. It also proves that the chunks cover the tensor, and are on disk."""
        if key not in self._tensors:
            try:
                chunks = [self._chunk(key, chunk.state) for chunk in self._entries[key].state["chunks"]]
            except (AttributeError, LookupError, TypeError, ValueError):
                raise self._damaged(f"it does not say where the chunks of {key} are") from None
            slices = (Slice(c.offsets, c.sizes, c.file.path, partial(self._fill, key, c)) for c in chunks)
            self._tensors[key] = SlicedTensor(key, self.infos[key], slices)
        return self._tensors[key].grid

    def _chunk(self, key: str, state: dict[str, Any]) -> Chunk:
        offsets, sizes = checked_sizes(state["offsets"]), checked_sizes(state["sizes"])
        place = self._places[key, offsets]
        start, length = checked_sizes((place["offset"], place["length"]))
        if not sizes:
            raise ValueError(key)
        if place.get("transform_descriptors"):
            raise self._damaged(f"{key} is compressed or encrypted")
        file = self._files.get(place["relative_path"]) or self._open(place["relative_path"])
        if start + length > file.size or length < Info(self.infos[key].dtype, sizes).nbytes:
            raise FileError(f"{file.path} is truncated: it lacks part of {key}", RESAVE)
        return Chunk(offsets, sizes, file, start, length)

    def _open(self, name: str) -> SourceFile:
        path = self.folder / name
        if os.path.basename(name) != name or not _is_beside(path, self.folder / METADATA):
            raise self._damaged(f"it points to {name!r}, outside the checkpoint's folder")
        if not path.exists():
            raise FileError(f"{self.folder} lacks {name}", RESAVE)
        return self._files.setdefault(name, SourceFile(path))

    def read(self, key: str, leading: Sequence[range] = ()) -> Array:
        """As `SlicedTensor.read`. `grid` must have seen the key."""
        return self._tensors[key].read(leading)

    def _fill(self, key: str, chunk: Chunk, target: Array, box: Box) -> None:
        """Each chunk is a `torch.save` archive. Like ones begin with the same bytes, so only the first is parsed."""
        info = Info(self.infos[key].dtype, chunk.sizes)
        known = self._preambles.setdefault((chunk.length, info), [])
        start = next((chunk.start + len(p) for p in known if chunk.file.bytes_at(chunk.start, len(p)) == p), None)
        if start is None:
            stored = _parse(key, chunk, info)
            if not stored.is_row_major:
                arrays.as_torch(target).copy_(stored.read()[box])
                return
            start = stored.start()
            if not stored.offset:  # or other values would count as its preamble
                known.append(bytes(chunk.file.bytes_at(chunk.start, start - chunk.start)))
        # Read only the run of the first axis longer than 1, which is the experts' where there are any.
        axis = next((axis for axis, size in enumerate(chunk.sizes) if size > 1), 0)
        shape = (*chunk.sizes[:axis], box[axis].stop - box[axis].start, *chunk.sizes[axis + 1 :])
        buffer = target if target.shape == shape and arrays.is_contiguous(target) else arrays.new_like(target, shape)
        skipped = box[axis].start * info.nbytes // chunk.sizes[axis]
        chunk.file.fill((arrays.bytes_of(buffer), start + skipped))
        if buffer is not target:
            target[...] = buffer[(*box[:axis], slice(None), *box[axis + 1 :])]

    def _damaged(self, why: str) -> LoraBridgeError:
        return FileError(f"{self.folder / METADATA} cannot be used: {why}", RESAVE)


def _parse(key: str, chunk: Chunk, info: Info) -> StoredTensor:
    span = range(chunk.start, chunk.start + chunk.length)
    stored = embedded_contents(chunk.file, span)
    if not isinstance(stored, StoredTensor) or stored.info != info or stored.start() + info.nbytes > span.stop:
        raise FileError(f"a chunk of {key} in {chunk.file.path} is not the tensor that {METADATA} lists", RESAVE)
    return stored


def _is_beside(path: Path, metadata: Path) -> bool:
    """A download from the Hub is links into one folder of its cache, which may link on to files that it shares."""
    homes = (os.path.realpath(metadata.parent), os.path.dirname(os.path.realpath(metadata)))
    if os.path.dirname(os.path.realpath(path)) in homes:
        return True
    if not (path.is_symlink() and metadata.is_symlink()):
        return False
    found_in, expected = (os.path.realpath((link.parent / link.readlink()).parent) for link in (path, metadata))
    return found_in == expected != homes[0]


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
