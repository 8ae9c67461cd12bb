"""The state dicts that FSDP's ranks saved one each, read as whole tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common import dtypes
from ..common.arrays import as_torch
from ..common.errors import FileError
from ..common.lazy import torch
from .inert_pickle import Record, attributes
from .slices import RESAVE, Slice, SlicedTensor
from .tensors import Info, checked_sizes
from .torch_save import StoredTensor, TorchSaveFile

# torch has moved DTensor's classes between these modules from release to release.
_DTENSOR_MODULES = ("", ".api", "._api", ".placement_types", "._dtensor_spec")
_DTENSOR_CLASSES = (
    *("DTensor", "DTensorSpec", "TensorMeta", "ShardOrderEntry"),
    *("Shard", "_StridedShard", "Replicate", "Partial"),
)
_ALLOWED = {
    f"torch.distributed.{name}"
    for name in (
        *(f"{p}{m}.{name}" for p in ("tensor", "_tensor") for m in _DTENSOR_MODULES for name in _DTENSOR_CLASSES),
        "device_mesh.DeviceMesh",
        "_mesh_layout._MeshLayout",
        "_mesh_layout._FlatLayout",
        "remote_device._remote_device",
        "_shard.metadata.ShardMetadata",
        "_shard.sharded_tensor.api.ShardedTensor",
        "_shard.sharded_tensor.shard.Shard",
        "_shard.sharded_tensor.metadata.ShardedTensorMetadata",
        "_shard.sharded_tensor.metadata.TensorProperties",
        "_shard.sharded_tensor.metadata.MEM_FORMAT_ENCODING",
        "_shard.sharding_spec.api.EnumerableShardingSpec",
        "_shard.sharding_spec.chunk_sharding_spec.ChunkShardingSpec",
    )
}


class _Local(NamedTuple):
    """What one rank has of a tensor.

    Attributes:
        info: That of the whole tensor.
        axis: The one along which it is cut.
        shards: By their order along that axis.
        coordinate: The rank's place in the device mesh, if there is one.
    """

    info: Info
    axis: int
    shards: dict[int, StoredTensor]
    coordinate: tuple[int, ...] | None = None


class FsdpShards:
    """DTensors, ShardedTensors or plain tensors in a `torch.save` file for each rank. It is a `Tensors`."""

    def __init__(self, paths: Sequence[Path], choose: Callable[[Collection[str]], Iterable[str]]) -> None:
        """`choose` picks the keys to keep. No value of the others is ever read."""
        self.infos: dict[str, Info] = {}
        axes: dict[str, int] = {}
        shards: dict[str, dict[int, list[StoredTensor]]] = {}  # by their order, each with its replicas
        places: dict[tuple[int, ...], Path] = {}
        for path in paths:
            found = _read_rank(path, choose)
            if path is paths[0]:
                for key, local in found.items():
                    self.infos[key], axes[key], shards[key] = local.info, local.axis, {}
            for key in sorted(found.keys() ^ self.infos.keys()):
                raise FileError(f"only one of {paths[0]} and {path.name} has {key}", RESAVE)
            for key, local in found.items():
                if (local.info, local.axis) != (self.infos[key], axes[key]):
                    raise FileError(f"{paths[0]} and {path.name} differ in the shape or dtype of {key}", RESAVE)
                if local.coordinate and (other := places.setdefault(local.coordinate, path)) is not path:
                    raise FileError(f"{other} and {path.name} were saved by the same rank", RESAVE)
                for position, shard in local.shards.items():
                    shards[key].setdefault(position, []).append(shard)
        self._tensors = {
            key: SlicedTensor(key, info, _slices(key, info, axes[key], shards[key])) for key, info in self.infos.items()
        }

    @property
    def is_replicated(self) -> bool:
        """Whether several ranks saved every shard. Reading compares them, and so finds a file from another save."""
        return all(tensor.is_replicated for tensor in self._tensors.values())

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        return torch.stack([self.read(key) for key in keys])

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        return as_torch(self._tensors[key].read([] if rows is None else [rows]))


def _slices(key: str, info: Info, axis: int, shards: Mapping[int, Sequence[StoredTensor]]) -> Iterator[Slice]:
    """A shard records its order, and not its offset: each begins where the last ends."""
    start = 0
    for _, replicas in sorted(shards.items()):
        offsets = tuple(start if other == axis else 0 for other in range(len(info.shape)))
        for replica in replicas:
            if replica.info.dtype != info.dtype:
                raise FileError(
                    f"{key} is {replica.info.dtype} in {replica.member.file.path}, and not {info.dtype}", RESAVE
                )
            yield replica.as_slice(offsets)
        start += math.prod(replicas[0].info.shape[axis : axis + 1])


def _read_rank(path: Path, choose: Callable[[Collection[str]], Iterable[str]]) -> dict[str, _Local]:
    state = TorchSaveFile(path, _ALLOWED).contents
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise FileError(f"{path} holds no state dict")
    found = {}
    for key in choose(state):
        try:
            local = _local(state[key])
            # With more ranks than rows, the last have nothing, and not always in the tensor's shape.
            found[key] = local._replace(shards={at: shard for at, shard in local.shards.items() if shard.span})
        except (AttributeError, LookupError, TypeError, ValueError):
            raise FileError(
                f"{key} in {path} is no tensor that is whole or cut along one axis, as FSDP alone leaves it",
                "Gather it with the trainer's own tool, such as verl.model_merger.",
            ) from None
    return found


def _local(value: Any) -> _Local:
    if isinstance(value, StoredTensor):
        return _Local(value.info, 0, {0: value})
    dtype, shape = value.arguments[1:3]
    if dtype.name not in dtypes.BYTES:
        raise ValueError(dtype)
    return {"DTensor": _of_dtensor, "ShardedTensor": _of_sharded}[value.name](
        value, Info(dtype.name, checked_sizes(shape))
    )


def _of_dtensor(value: Record, info: Info) -> _Local:
    fields = attributes(value.state)
    spec = attributes(fields["_spec"].state)
    coordinate = checked_sizes(attributes(spec["mesh"].state)["_coordinate_on_dim"])
    cuts = [(place, at) for place, at in zip(spec["placements"], coordinate, strict=True) if place.name != "Replicate"]
    if not cuts:
        return _Local(info, 0, {0: fields["_local_tensor"]}, coordinate)
    ((placement, position),) = cuts
    if placement.name != "Shard":
        raise ValueError(placement)
    axis = range(len(info.shape))[attributes(placement.state)["dim"]]
    return _Local(info, axis, {position: fields["_local_tensor"]}, coordinate)


def _of_sharded(value: Record, info: Info) -> _Local:
    shards = {}
    for shard in value.state[0]:
        fields = attributes(shard.state)
        first, *others = checked_sizes(attributes(fields["metadata"].state)["shard_offsets"])
        if any(others):
            raise ValueError(others)
        shards[first] = fields["tensor"]
    return _Local(info, 0, shards)
