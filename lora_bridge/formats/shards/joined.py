"""Shards seen as whole tensors: the slices of each key, in rank order, with proof that none is missing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from ...base.errors import LoraBridgeError, listing
from ...base.lazy import torch
from ...storage.documents import parse_json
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
    """Where a slice is. Thousands of keys share one of these."""

    file: SafetensorsFile
    rank: int = 0
    cut: Cut = Cut()
    alias: str | None = None  # its key in that file, if that is another


class JoinedShards:
    def __init__(self, reading: Reading, shards: Sequence[Shard]) -> None:
        self._reading = reading
        self.infos: dict[str, Info] = {}
        self._slices: dict[str, tuple[_Copy, ...]] = {}  # every copy, until it is joined
        self._replicas: dict[str, list[_Copy]] = {}
        for shard in shards:
            own = self._copies_in(shard)
            self._slices |= own | {key: self._slices[key] + own[key] for key in own.keys() & self._slices.keys()}
            self.infos |= shard.file.infos
        for key in [key for key in self._slices if _UNNUMBERED in key]:
            info, numbered = self.infos.pop(key), self._numbered(key, self._slices.pop(key))
            self._slices |= {name: (*self._slices.get(name, ()), *copies) for name, copies in numbered.items()}
            self.infos |= dict.fromkeys(numbered, info)
        for key, copies in self._slices.items():
            if len(copies) > 1 or copies[0].cut.ways > 1:
                self._join(key, self._inferred(key, copies) if shards[0].manifest is None else copies)
        reading.findings.raise_any()

    def files(self) -> list[SafetensorsFile]:
        """Those that values are taken from, and that hold more than replicas."""
        return list(dict.fromkeys(copy.file for copies in self._slices.values() for copy in copies))

    def cut_of(self, key: str) -> Cut:
        return self._slices[key][0].cut

    def _copies_in(self, shard: Shard) -> dict[str, tuple[_Copy, ...]]:
        if shard.manifest is None:
            return dict.fromkeys(shard.file.infos, (_Copy(shard.file),))
        own, seen = {}, dict[tuple[bytes, bool], tuple[_Copy, ...]]()
        for key, text in shard.manifest.items():
            kind = bytes(text), ".lora_A" in key
            own[key] = seen.get(kind) or seen.setdefault(kind, (self._declared(shard.file, key, kind[0]),))
        return own

    def _declared(self, file: SafetensorsFile, key: str, text: bytes) -> _Copy:
        with suppress(KeyError, TypeError, LoraBridgeError):
            entry = parse_json(text, key)
            count, rank, sharded = entry["shard_world_size"], entry["shard_rank"], entry["sharded"]
            if count == 1 and rank == 0 and sharded in (True, False):
                return _Copy(file)
            axis = entry.get("export_shard_dim", int(".lora_A" in key))
            components = tuple(entry.get("component_sizes") or ())
            strategy = "componentwise" if components else "uniform"
            whole_numbers = all(type(number) is int for number in (count, rank, axis, *components))
            in_range = whole_numbers and sharded is True and 0 <= rank < count and axis == int(".lora_A" in key)
            if in_range and entry.get("export_shard_strategy", strategy) == strategy and not (axis and components):
                return _Copy(file, rank, Cut(count, axis, components))
        problem = f"the manifest of {file.path.name} does not describe {key}: it says {text.decode(errors='replace')}"
        self._reading.findings.add("manifest", problem, _MISMATCH)
        return _Copy(file)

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
            numbered[key.replace("{expert}", str(index // count % experts))].append(copy._replace(alias=key))
        return numbered

    def _inferred(self, key: str, copies: Sequence[_Copy]) -> Sequence[_Copy]:
        """With no manifest, the model's sizes tell slices, which join in file order, from replicas."""
        pairs = keys.group([key])[0]
        known = self._reading.spec.by_name.get(keys.canonical(pairs[0].module, self._reading.spec)) if pairs else None
        shape = self.infos[key].shape
        if known and len(shape) == 2:
            axis, size = (1, known[0].inputs) if pairs[0].a else (0, known[1].rows)
            if shape[axis] * len(copies) == size:
                return [copy._replace(rank=rank, cut=Cut(len(copies), axis, None)) for rank, copy in enumerate(copies)]
        return copies

    def _join(self, key: str, copies: Sequence[_Copy]) -> None:
        first = copies[0]
        info, cut = first.file.infos[first.alias or key], first.cut
        slices: dict[int, _Copy] = {}
        for copy in copies:
            if copy.cut != cut or copy.file.infos[copy.alias or key] != info or len(info.shape) != 2:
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
        self._slices[key] = tuple(slices[rank] for rank in range(cut.ways))

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        cut = self.cut_of(keys[0])
        if any(self.cut_of(key) != cut for key in keys):
            raise LoraBridgeError(f"{keys[0]} is not cut as the same factor of the other experts is", _MISMATCH)
        slices = [self._stack_slice(keys, rank) for rank in range(cut.ways)]
        for index, key in enumerate(keys):
            for copy in self._replicas.get(key, ()):
                if bytes_of(copy.file.read(copy.alias or key)) != bytes_of(slices[copy.rank][index]):
                    names = f"{self._slices[key][copy.rank].file.path.name} and {copy.file.path.name}"
                    advice = "One is stale, or the ranks drifted apart in training. Save them again."
                    raise LoraBridgeError(f"the replicas of {key} in {names} disagree", advice)
        return slices[0] if cut.ways == 1 else torch.cat(slices, 1 + cut.axis)

    def _stack_slice(self, keys: Sequence[str], rank: int) -> torch.Tensor:
        first = self._slices[keys[0]][rank]
        info = first.file.infos[first.alias or keys[0]]
        result = empty((len(keys), *info.shape), info.dtype)
        buffer = bytes_of(result)
        for copy, run in groupby(keys, lambda key: self._slices[key][rank]):
            names = [copy.alias or key for key in run]
            copy.file.fill(buffer, names)
            buffer = buffer[len(names) * info.nbytes :]
        return result

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        whole = self.stack([key])[0]
        return whole if rows is None else whole[rows.start : rows.stop]
