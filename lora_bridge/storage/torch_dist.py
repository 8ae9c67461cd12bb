"""Reading a `torch.distributed.checkpoint` folder as data, one run of chunks at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common import arrays, dtypes, limits
from ..common.arrays import Array
from ..errors import LoraBridgeError
from . import inert_pickle
from .documents import read_bounded
from .raw import SourceFile, empty
from .tensors import Info, checked_sizes
from .torch_save import StoredTensor, embedded_contents

METADATA = ".metadata"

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
_RESAVE = "Wait for the save to end, or copy every rank's files again."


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
        self._chunks: dict[str, dict[range, list[Chunk]]] = {}
        self._grids: dict[str, tuple[int, ...]] = {}
        self._preambles: dict[tuple[int, Info], list[bytes]] = {}
        path = folder / METADATA
        if not os.path.lexists(path):
            raise LoraBridgeError(f"{path} is missing. It is written last, so the save has not ended", _RESAVE)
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
        if key not in self._grids:
            self._grids[key] = self._find_chunks(key)
        return self._grids[key]

    def _find_chunks(self, key: str) -> tuple[int, ...]:
        shape = self.infos[key].shape
        try:
            chunks = [self._chunk(key, chunk.state) for chunk in self._entries[key].state["chunks"]]
            chunks = [chunk for chunk in chunks if all(chunk.sizes)] or chunks  # FSDP's last ranks may have no rows
            cuts = [sorted({(c.offsets[axis], c.sizes[axis]) for c in chunks}) for axis in range(len(shape))]
            regular = len({c.offsets for c in chunks}) == len(chunks) == math.prod(map(len, cuts))
            ends = [[0, *(start + size for start, size in cut)] for cut in cuts]
            covered = [[*(start for start, _ in cut), size] for cut, size in zip(cuts, shape, strict=True)] == ends
        except (AttributeError, LookupError, TypeError, ValueError):
            regular = covered = False
        if not (regular and covered and shape):
            raise self._damaged(f"its chunks do not cover {key}")
        self._chunks[key] = {}
        for chunk in chunks:
            self._chunks[key].setdefault(range(chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0]), []).append(chunk)
        return tuple(map(len, cuts))

    def _chunk(self, key: str, state: dict[str, Any]) -> Chunk:
        offsets, sizes = checked_sizes(state["offsets"]), checked_sizes(state["sizes"])
        place = self._places[key, offsets]
        start, length = checked_sizes((place["offset"], place["length"]))
        if len(offsets) != len(self.infos[key].shape) or len(sizes) != len(offsets):
            raise ValueError(key)
        if place.get("transform_descriptors"):
            raise self._damaged(f"{key} is compressed or encrypted")
        file = self._files.get(place["relative_path"]) or self._open(place["relative_path"])
        if start + length > file.size or length < Info(self.infos[key].dtype, sizes).nbytes:
            raise LoraBridgeError(f"{file.path} is truncated: it lacks part of {key}", _RESAVE)
        return Chunk(offsets, sizes, file, start, length)

    def _open(self, name: str) -> SourceFile:
        path = self.folder / name
        if os.path.basename(name) != name or not _is_beside(path, self.folder / METADATA):
            raise self._damaged(f"it points to {name!r}, outside the checkpoint's folder")
        if not path.exists():
            raise LoraBridgeError(f"{self.folder} lacks {name}", _RESAVE)
        return self._files.setdefault(name, SourceFile(path))

    def read(self, key: str, leading: Sequence[range] = ()) -> Array:
        """A run of each of the first axes, and all of the others. `grid` must have seen the key.

        It is in numpy if a factor may have its dtype.
        """
        dtype, shape = self.infos[key]
        wanted = [*leading, *map(range, shape[len(leading) :])]
        result = (arrays.new if dtype in dtypes.EPSILON else empty)([len(run) for run in wanted], dtype)
        for first_axis, chunks in self._chunks[key].items():
            for chunk in chunks if first_axis.start < wanted[0].stop and wanted[0].start < first_axis.stop else ():
                inside, own = [], []
                for run, offset, size in zip(wanted, chunk.offsets, chunk.sizes, strict=True):
                    low, high = max(run.start, offset), min(run.stop, offset + size)
                    if low >= high:
                        break
                    inside.append(slice(low - run.start, high - run.start))
                    own.append(slice(low - offset, high - offset))
                else:
                    self._fill(result[tuple(inside)], key, chunk, own)
        return result

    def _fill(self, target: Array, key: str, chunk: Chunk, own: Sequence[slice]) -> None:
        """Each chunk is a `torch.save` archive. Like ones begin with the same bytes, so only the first is parsed."""
        info = Info(self.infos[key].dtype, chunk.sizes)
        known = self._preambles.setdefault((chunk.length, info), [])
        start = next((chunk.start + len(p) for p in known if chunk.file.bytes_at(chunk.start, len(p)) == p), None)
        if start is None:
            stored = _parse(key, chunk, info)
            if not stored.is_row_major:
                arrays.as_torch(target).copy_(stored.read()[tuple(own)])
                return
            start = stored.start()
            if not stored.offset:  # or other values would count as its preamble
                known.append(bytes(chunk.file.bytes_at(chunk.start, start - chunk.start)))
        # Read only the run of the first axis longer than 1, which is the experts' where there are any.
        axis = next((axis for axis, size in enumerate(chunk.sizes) if size > 1), 0)
        shape = (*chunk.sizes[:axis], own[axis].stop - own[axis].start, *chunk.sizes[axis + 1 :])
        buffer = target if target.shape == shape and arrays.is_contiguous(target) else arrays.new_like(target, shape)
        skipped = own[axis].start * info.nbytes // chunk.sizes[axis]
        with chunk.file.open() as descriptor:
            chunk.file.read_into(descriptor, arrays.bytes_of(buffer), start + skipped)
        if buffer is not target:
            target[...] = buffer[(*own[:axis], slice(None), *own[axis + 1 :])]

    def _damaged(self, why: str) -> LoraBridgeError:
        return LoraBridgeError(f"{self.folder / METADATA} cannot be used: {why}", _RESAVE)


def _parse(key: str, chunk: Chunk, info: Info) -> StoredTensor:
    span = range(chunk.start, chunk.start + chunk.length)
    stored = embedded_contents(chunk.file, span)
    if not isinstance(stored, StoredTensor) or stored.info != info or stored.start() + info.nbytes > span.stop:
        raise LoraBridgeError(f"a chunk of {key} in {chunk.file.path} is not the tensor that {METADATA} lists", _RESAVE)
    return stored


def _is_beside(path: Path, metadata: Path) -> bool:
    """A download from the Hub is links into one folder of its cache, which may link on to files that it shares."""
    homes = (os.path.realpath(metadata.parent), os.path.dirname(os.path.realpath(metadata)))
    if os.path.dirname(os.path.realpath(path)) in homes:
        return True
    if not (path.is_symlink() and metadata.is_symlink()):
        return False
    own, expected = (os.path.realpath((link.parent / link.readlink()).parent) for link in (path, metadata))
    return own == expected != homes[0]
