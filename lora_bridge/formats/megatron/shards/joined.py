"""Shards seen as whole tensors: the slices of each key, in rank order, with proof that none is missing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ....common import dtypes
from ....common.arrays import Array, as_torch, bytes_of, concatenated, new
from ....common.lazy import torch
from ....common.text import listing
from ....conversion.reading import Reading
from ....errors import FindingKind, LoraBridgeError
from ....storage.safetensors import SafetensorsFile
from ....storage.tensors import Info
from ...peft.names import parse_keys
from .files import Shard
from .manifest import Slicing, decode_entry
from .names import UNNUMBERED, cut_axis, numbered

_MISMATCH = "The shards are from different saves, or a manifest was edited. Save them again."


class _SliceInFile(NamedTuple):
    """Where one rank's slice of a tensor is. Thousands of keys share one of these."""

    file: SafetensorsFile
    rank: int = 0
    slicing: Slicing = Slicing()
    alias: str | None = None  # its key in that file, if that is another


class JoinedShards:
    """A `Tensors` over a whole set of shards. Making it raises if their manifests do not add up."""

    def __init__(self, reading: Reading, shards: Sequence[Shard]) -> None:
        self._reading = reading
        self.infos: dict[str, Info] = {}
        self._slices: dict[str, tuple[_SliceInFile, ...]] = {}  # replicas among them, until the key is joined
        self._replicas: dict[str, list[_SliceInFile]] = {}
        for shard in shards:
            self._add(self._slices_in(shard))
            self.infos |= shard.file.infos
        for key in [key for key in self._slices if UNNUMBERED in key]:
            info, by_expert = self.infos.pop(key), self._number_experts(key, self._slices.pop(key))
            self._add(by_expert)
            self.infos |= dict.fromkeys(by_expert, info)
        for key, slices in self._slices.items():
            if len(slices) > 1 or slices[0].slicing.ranks > 1:
                self._join(key, self._inferred(key, slices) if shards[0].manifest is None else slices)
        reading.findings.raise_any()

    def files(self) -> list[SafetensorsFile]:
        """Those that values are taken from, and that hold more than replicas."""
        return list(dict.fromkeys(own.file for slices in self._slices.values() for own in slices))

    def slicing_of(self, key: str) -> Slicing:
        """How the shards cut this tensor."""
        return self._slices[key][0].slicing

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Whole tensors of one shape, along a new first axis."""
        if self.infos[keys[0]].dtype in dtypes.EPSILON:
            return as_torch(self.arrays(keys))
        raise LoraBridgeError(f"{keys[0]} has dtype {self.infos[keys[0]].dtype}, and shards hold only floats")

    def arrays(self, keys: Sequence[str], rows: range | None = None) -> Array:
        """The same in numpy, or a run of the first axis of each. Replicas must agree."""
        slicing = self.slicing_of(keys[0])
        if any(self.slicing_of(key) != slicing for key in keys):
            raise LoraBridgeError(f"{keys[0]} is not cut as the same factor of the other experts is", _MISMATCH)
        by_rank = [self._stack_of_rank(keys, rank) for rank in range(slicing.ranks)]
        for index, key in enumerate(keys):
            for replica in self._replicas.get(key, ()):
                if bytes_of(replica.file.arrays([replica.alias or key])) != bytes_of(by_rank[replica.rank][index]):
                    names = f"{self._slices[key][replica.rank].file.path.name} and {replica.file.path.name}"
                    advice = "One is stale, or the ranks drifted apart in training. Save them again."
                    raise LoraBridgeError(f"the replicas of {key} in {names} disagree", advice)
        whole = concatenated(by_rank, 1 + slicing.axis)
        return whole if rows is None else whole[:, rows.start : rows.stop]

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One whole tensor, or a run of its first axis."""
        whole = self.stack([key])[0]
        return whole if rows is None else whole[rows.start : rows.stop]

    def _add(self, more: dict[str, tuple[_SliceInFile, ...]]) -> None:
        in_both = {key: self._slices[key] + more[key] for key in more.keys() & self._slices.keys()}
        self._slices |= more | in_both

    def _slices_in(self, shard: Shard) -> dict[str, tuple[_SliceInFile, ...]]:
        if shard.manifest is None:
            return dict.fromkeys(shard.file.infos, (_SliceInFile(shard.file),))
        slices, decoded = (
            {},
            dict[tuple[bytes, int], tuple[_SliceInFile, ...]](),
        )  # a manifest has a few distinct entries
        for key, text in shard.manifest.items():
            entry = bytes(text), cut_axis(key)
            if entry not in decoded:
                decoded[entry] = (self._declared(shard.file, key, bytes(text)),)
            slices[key] = decoded[entry]
        return slices

    def _declared(self, file: SafetensorsFile, key: str, text: bytes) -> _SliceInFile:
        entry = decode_entry(text)
        if entry and (slicing := entry.slicing(cut_axis(key))):
            return _SliceInFile(file, entry.shard_rank, slicing)
        problem = f"the manifest of {file.path.name} does not describe {key}: it says {text.decode(errors='replace')}"
        self._reading.findings.add(FindingKind.MANIFEST, problem, _MISMATCH)
        return _SliceInFile(file)

    def _number_experts(self, key: str, slices: Sequence[_SliceInFile]) -> dict[str, tuple[_SliceInFile, ...]]:
        """Ranks are numbered with expert TP fastest, then EP, then replicas."""
        experts, ranks = self._reading.spec.experts, slices[0].slicing.ranks
        if not experts or len(slices) % (experts * ranks):
            self._reading.findings.add(
                FindingKind.MISSING_EXPERT,
                f"{key} is in {len(slices)} shards, which do not cover the model's {experts} experts",
                "With one expert on each rank, ART saves only those of data-parallel rank 0. Train with a lower EP.",
            )
            return {}
        by_expert = defaultdict(list)
        for index, own in enumerate(slices):
            by_expert[numbered(key, index // ranks % experts)].append(own._replace(alias=key))
        return {name: tuple(own) for name, own in by_expert.items()}

    def _inferred(self, key: str, slices: Sequence[_SliceInFile]) -> Sequence[_SliceInFile]:
        """With no manifest, the model's sizes tell slices, which join in file order, from replicas."""
        pairs, shape = parse_keys([key]).pairs, self.infos[key].shape
        module = self._reading.spec.names.parse(pairs[0].module) if pairs else None
        if module and len(shape) == 2:
            axis, size = (1, module.site.inputs) if pairs[0].a else (0, module.rows.rows)
            if shape[axis] * len(slices) == size:
                slicing = Slicing(len(slices), axis, components=None)
                return [own._replace(rank=rank, slicing=slicing) for rank, own in enumerate(slices)]
        return slices

    def _join(self, key: str, slices: Sequence[_SliceInFile]) -> None:
        first = slices[0]
        info, slicing = first.file.infos[first.alias or key], first.slicing
        by_rank: dict[int, _SliceInFile] = {}
        for own in slices:
            if own.slicing != slicing or own.file.infos[own.alias or key] != info or len(info.shape) != 2:
                files = f"{first.file.path.name} and {own.file.path.name}"
                problem = f"{files} disagree on the shape, dtype or split of {key}"
                self._reading.findings.add(FindingKind.SLICES, problem, _MISMATCH)
                return
            if by_rank.setdefault(own.rank, own) is not own:
                self._replicas.setdefault(key, []).append(own)
        if len(by_rank) < slicing.ranks:
            problem = f"{key} is cut {slicing.ranks} ways, but only the slices {listing(sorted(by_rank))} are there"
            self._reading.findings.add(FindingKind.MISSING_SLICE, problem, _MISMATCH)
            return
        shape = list(info.shape)
        shape[slicing.axis] *= slicing.ranks
        self.infos[key] = Info(info.dtype, tuple(shape))
        self._slices[key] = tuple(by_rank[rank] for rank in range(slicing.ranks))

    def _stack_of_rank(self, keys: Sequence[str], rank: int) -> Array:
        first = self._slices[keys[0]][rank]
        info = first.file.infos[first.alias or keys[0]]
        result = new((len(keys), *info.shape), info.dtype)
        buffer = bytes_of(result)
        for own, run in groupby(keys, lambda key: self._slices[key][rank]):
            names = [own.alias or key for key in run]
            own.file.fill(buffer, names)
            buffer = buffer[len(names) * info.nbytes :]
        return result
