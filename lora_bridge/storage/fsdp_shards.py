"""The state dicts that FSDP's ranks saved one each, read as whole tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common import dtypes
from ..common.arrays import bytes_of
from ..common.lazy import torch
from ..errors import LoraBridgeError
from .inert_pickle import Record, attributes
from .raw import empty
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
_MIXED = "They are not all of one save, or its world size was another. Copy every rank's file again."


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
        self._axes: dict[str, int] = {}
        self._shards: dict[str, dict[int, list[StoredTensor]]] = {}  # each with its replicas
        places: dict[tuple[int, ...], Path] = {}
        for path in paths:
            found = _read_rank(path, choose)
            if path is paths[0]:
                for key, local in found.items():
                    self.infos[key], self._axes[key], self._shards[key] = local.info, local.axis, {}
            for key in sorted(found.keys() ^ self.infos.keys()):
                raise LoraBridgeError(f"only one of {paths[0]} and {path.name} has {key}", _MIXED)
            for key, local in found.items():
                if (local.info, local.axis) != (self.infos[key], self._axes[key]):
                    raise LoraBridgeError(f"{paths[0]} and {path.name} differ in the shape or dtype of {key}", _MIXED)
                if local.coordinate and (other := places.setdefault(local.coordinate, path)) is not path:
                    raise LoraBridgeError(f"{other} and {path.name} were saved by the same rank", _MIXED)
                for position, shard in local.shards.items():
                    self._shards[key].setdefault(position, []).append(shard)
        for key in self.infos:
            self._require_whole(key, paths)

    @property
    def is_replicated(self) -> bool:
        """Whether several ranks saved every shard. Reading compares them, and so finds a file from another save."""
        return all(len(replicas) > 1 for shards in self._shards.values() for replicas in shards.values())

    def _require_whole(self, key: str, paths: Sequence[Path]) -> None:
        (dtype, shape), axis = self.infos[key], self._axes[key]
        held = [replicas[0].info for replicas in self._shards[key].values()]
        others = {(info.dtype, len(info.shape), *info.shape[:axis], *info.shape[axis + 1 :]) for info in held}
        alike = others <= {(dtype, len(shape), *shape[:axis], *shape[axis + 1 :])}
        if not alike or sum(math.prod(info.shape) for info in held) != math.prod(shape):
            sizes = [list(info.shape) for info in held[:8]]
            problem = f"the {len(paths)} rank files in {paths[0].parent} have {sizes} of {key}, which is {list(shape)}"
            raise LoraBridgeError(problem, _MIXED)

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        return torch.stack([self.read(key) for key in keys])

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        (dtype, shape), axis = self.infos[key], self._axes[key]
        parts, start = [], 0
        for _, replicas in sorted(self._shards[key].items()):
            if rows is not None:
                height = replicas[0].info.shape[0]
                own = range(height)[max(rows.start - start, 0) : max(rows.stop - start, 0)]
                start += 0 if axis else height
                replicas = [replica.rows(own) for replica in replicas]
            if replicas[0].span:
                parts.append(_agreed(key, replicas))
        if not parts:
            return empty(shape if rows is None else (len(rows), *shape[1:]), dtype)
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _agreed(key: str, replicas: Sequence[StoredTensor]) -> torch.Tensor:
    values = replicas[0].read()
    for replica in replicas[1:]:
        if replica.info != replicas[0].info or bytes_of(replica.read()) != bytes_of(values):
            files = f"{replicas[0].member.file.path} and {replica.member.file.path.name}"
            raise LoraBridgeError(f"the replicas of {key} in {files} disagree", _MIXED)
    return values


def _read_rank(path: Path, choose: Callable[[Collection[str]], Iterable[str]]) -> dict[str, _Local]:
    state = TorchSaveFile(path, _ALLOWED).contents
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise LoraBridgeError(f"{path} holds no state dict")
    found = {}
    for key in choose(state):
        try:
            local = _local(state[key])
            # With more ranks than rows, the last have nothing, and not always in the tensor's shape.
            found[key] = local._replace(shards={at: shard for at, shard in local.shards.items() if shard.span})
        except (AttributeError, LookupError, TypeError, ValueError):
            raise LoraBridgeError(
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
