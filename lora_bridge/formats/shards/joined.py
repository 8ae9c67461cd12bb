"""Shards seen as whole tensors: the slices of each key, in rank order, with proof that none is missing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ...base.errors import LoraBridgeError, listing
from ...base.lazy import torch
from ...storage.raw import bytes_of, empty
from ...storage.safetensors import SafetensorsFile
from ...storage.tensors import Info
from ..peft import keys
from ..reading import Reading
from .files import Shard

# With one expert on each rank, ART leaves this in the key, and only the order of the files tells the number.
_UNNUMBERED = ".experts.{expert}."
_MISMATCH = "The shards are from different saves, or a manifest was edited. Save them again."


class Cut(NamedTuple):
    """How a tensor is sliced. A whole one is cut one way."""

    ways: int = 1
    axis: int = 0
    components: tuple[int, ...] | None = ()  # None: no manifest says


class _Copy(NamedTuple):
    file: SafetensorsFile
    key: str
    rank: int
    cut: Cut


_WHOLE = Cut()


class JoinedShards:
    def __init__(self, reading: Reading, shards: Sequence[Shard]) -> None:
        self._reading = reading
        self.infos: dict[str, Info] = {}
        self.cuts: dict[str, Cut] = {}
        self._slices: dict[str, list[_Copy]] = {}
        self._replicas: dict[str, list[_Copy]] = {}
        copies: dict[str, list[_Copy]] = defaultdict(list)
        for shard in shards:
            for key in shard.file.infos:
                place = (0, _WHOLE) if shard.manifest is None else self._declared(shard, key, shard.manifest[key])
                copies[key].append(_Copy(shard.file, key, *place))
        for key in [key for key in copies if _UNNUMBERED in key]:
            copies.update(self._numbered(key, copies.pop(key)))
        for key, found in copies.items():
            self._join(key, self._inferred(key, found) if shards[0].manifest is None else found)
        reading.findings.raise_any()

    def _declared(self, shard: Shard, key: str, entry: Any) -> tuple[int, Cut]:
        try:
            count, rank, sharded = entry["shard_world_size"], entry["shard_rank"], entry["sharded"]
            if count == 1 and rank == 0 and sharded in (True, False):
                return 0, _WHOLE
            axis = entry.get("export_shard_dim", int(".lora_A" in key))
            components = tuple(entry.get("component_sizes") or ())
            strategy = "componentwise" if components else "uniform"
            whole_numbers = all(type(number) is int for number in (count, rank, axis, *components))
            if whole_numbers and sharded is True and 0 <= rank < count and axis == int(".lora_A" in key):  # noqa: SIM102
                if entry.get("export_shard_strategy", strategy) == strategy and not (axis and components):
                    return rank, Cut(count, axis, components)
        except (KeyError, TypeError, AttributeError):
            pass
        problem = f"the manifest of {shard.file.path.name} does not describe {key}: it says {entry!r}"
        self._reading.findings.add("manifest", problem, _MISMATCH)
        return 0, _WHOLE

    def _numbered(self, key: str, copies: Sequence[_Copy]) -> dict[str, list[_Copy]]:
        """Ranks are numbered with expert TP fastest, then EP, then replicas."""
        experts, count = self._reading.spec.experts, copies[0].cut.ways
        if not experts or len(copies) % (experts * count):
            self._reading.findings.add(
                "missing expert",
                f"{key} is in {len(copies)} shards, which do not cover the model's {experts} experts",
                "With one expert on each rank, ART saves only those of data-parallel rank 0. Train with a lower EP.",
            )
            return {}
        numbered = defaultdict(list)
        for index, copy in enumerate(copies):
            numbered[key.replace("{expert}", str(index // count % experts))].append(copy)
        return numbered

    def _inferred(self, key: str, copies: list[_Copy]) -> list[_Copy]:
        """With no manifest, the model's sizes tell slices, which join in file order, from replicas."""
        pairs = keys.group([key])[0] if len(copies) > 1 else []
        known = self._reading.spec.by_name.get(keys.canonical(pairs[0].module, self._reading.spec)) if pairs else None
        shape = copies[0].file.infos[copies[0].key].shape
        if known and len(shape) == 2:
            axis, size = (1, known[0].inputs) if pairs[0].a else (0, known[1].rows)
            if shape[axis] * len(copies) == size:
                return [copy._replace(rank=rank, cut=Cut(len(copies), axis, None)) for rank, copy in enumerate(copies)]
        return copies

    def _join(self, key: str, copies: list[_Copy]) -> None:
        first = copies[0]
        info, cut = first.file.infos[first.key], first.cut
        self.cuts[key] = cut
        if len(copies) == cut.ways == 1:
            self.infos[key], self._slices[key] = info, copies
            return
        slices: dict[int, _Copy] = {}
        for copy in copies:
            if copy.cut != cut or copy.file.infos[copy.key] != info or len(info.shape) != 2:
                problem = (
                    f"{first.file.path.name} and {copy.file.path.name} disagree on the shape, dtype or split of {key}"
                )
                self._reading.findings.add("slices", problem, _MISMATCH)
                return
            if slices.setdefault(copy.rank, copy) is not copy:
                self._replicas.setdefault(key, []).append(copy)
        if len(slices) < cut.ways:
            problem = f"{key} is cut {cut.ways} ways, but only the slices {listing(sorted(slices))} are there"
            self._reading.findings.add("missing slice", problem, _MISMATCH)
            return
        rows, columns = info.shape
        self.infos[key] = Info(info.dtype, (rows, columns * cut.ways) if cut.axis else (rows * cut.ways, columns))
        self._slices[key] = [slices[rank] for rank in range(cut.ways)]

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        cut = self.cuts[keys[0]]
        if any(self.cuts[key] != cut for key in keys):
            raise LoraBridgeError(f"{keys[0]} is not cut as the same factor of the other experts is", _MISMATCH)
        slices = [self._stack_slice([self._slices[key][rank] for key in keys]) for rank in range(cut.ways)]
        for index, key in enumerate(keys):
            for copy in self._replicas.get(key, ()):
                if bytes_of(copy.file.read(copy.key)) != bytes_of(slices[copy.rank][index]):
                    names = f"{self._slices[key][copy.rank].file.path.name} and {copy.file.path.name}"
                    advice = "One is stale, or the ranks drifted apart in training. Save them again."
                    raise LoraBridgeError(f"the replicas of {key} in {names} disagree", advice)
        return slices[0] if cut.ways == 1 else torch.cat(slices, 1 + cut.axis)

    @staticmethod
    def _stack_slice(copies: Sequence[_Copy]) -> torch.Tensor:
        info = copies[0].file.infos[copies[0].key]
        result = empty((len(copies), *info.shape), info.dtype)
        buffer = bytes_of(result)
        for file, run in groupby(copies, lambda copy: copy.file):
            names = [copy.key for copy in run]
            file.fill(buffer, names)
            buffer = buffer[len(names) * info.nbytes :]
        return result

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        whole = self.stack([key])[0]
        return whole if rows is None else whole[rows.start : rows.stop]
