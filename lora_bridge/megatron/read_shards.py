"""Reading a set of shards at any parallel layout, as whole tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ..adapter.adapter import Adapter, Evidence
from ..algebra.layout import Layout
from ..architectures.site import Site
from ..common import arrays, dtypes
from ..common.arrays import Array, as_torch, bytes_of
from ..common.errors import FileError, FindingKind, LoraBridgeError, wrong_model
from ..common.lazy import torch
from ..conversion.options import CheckpointOptions, LayoutOptions
from ..conversion.reading import Reading, Source
from ..pairs.names import Pair, parse_keys
from ..pairs.read import refuse_gaps
from ..pairs.read_pairs import read_pairs
from ..pairs.settings import PeftSettings
from ..storage.safetensors import SafetensorsFile
from ..storage.slices import Box, Slice, SlicedTensor
from ..storage.tensors import Info
from .model_types import Split
from .shard_files import (
    UNNUMBERED,
    Shard,
    Slicing,
    cut_axis,
    decode_entry,
    numbered,
    open_shards,
    rows_in_shards,
    split_in_shards,
)


def read_shards(source: Source) -> Adapter:
    """All the shards of a folder, with the config beside them."""
    with source.adapter_config() as config:
        reading = source.start_reading(config, of_one_file=False)
        reading.note_unused("shards", LayoutOptions, CheckpointOptions)
        settings = PeftSettings(config, reading.alpha(config.get("lora_alpha"), "the config"))
        shards, marker = open_shards(source.folder)
        if not marker:  # ours share a tag
            reading.refuse_stale([shard.file.path for shard in shards])
        tensors = JoinedShards(reading, shards)
        read_pairs(reading, tensors, settings, partial(_stored_rows, reading, tensors), {})
        reading.refuse_copies({file.file: file.data_start for file in tensors.files()})
    if not marker:
        refuse_gaps(reading, settings)
    manifests = "their manifests" if shards[0].manifest is not None else "the model's sizes, as there are no manifests"
    reading.stored.kind, reading.stored.row_order = "shards", "megatron"
    reading.evidence["shards"] = Evidence(str(len(shards)), f"all present, and joined by {manifests}")
    reading.evidence["row order"] = Evidence("megatron", "shards always have it")
    return reading.finish(str(marker.get("format", "megatron")), config)


def _stored_rows(reading: Reading, tensors: JoinedShards, site: Site, module_rows: Layout, pair: Pair) -> Layout:
    """The order of B's rows once each rank's slice is put after the last."""
    rows, key = rows_in_shards(site).only(module_rows.parts), next(iter(pair.b.values()))
    ranks, _, components = tensors.slicing_of(key)
    if ranks == 1:
        return rows
    if components and (components != rows.sizes or rows.repeats > 1):
        problem = f"the manifest gives {key} the components {list(components)}, but the model has {list(rows.sizes)}"
        reading.findings.add(FindingKind.COMPONENTS, problem, wrong_model())
    elif len(rows.parts) == 1 or split_in_shards(site) is not Split.PARTS:
        return rows
    elif components is None and not site.experts:
        problem = f"{key} is cut {ranks} ways, and with no manifest nothing tells which rows each rank has"
        reading.findings.add(FindingKind.COMPONENTS, problem, "Restore the adapter_manifest files.")
    elif any(size % ranks for size in rows.sizes):
        reading.findings.add(FindingKind.COMPONENTS, f"{ranks} ranks cannot share the rows of {key}", wrong_model())
    elif components or site.experts:
        # ART calls its cut of an expert's gate and up uniform, but each rank trained [gate slice; up slice].
        return rows.interleaved(ranks)
    return rows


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
        self._slices: dict[str, tuple[_SliceInFile, ...]] = {}  # replicas among them
        self._covering: set[tuple[tuple[_SliceInFile, ...], Info]] = set()  # thousands of keys are cut alike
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
        by_rank = ({one.rank: one.file for one in reversed(slices)} for slices in dict.fromkeys(self._slices.values()))
        return list(dict.fromkeys(files[rank] for files in by_rank for rank in sorted(files)))

    def slicing_of(self, key: str) -> Slicing:
        """How the shards cut this tensor."""
        return self._slices[key][0].slicing

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Whole tensors of one shape, along a new first axis."""
        if self.infos[keys[0]].dtype in dtypes.EPSILON:
            return as_torch(self.arrays(keys))
        raise FileError(f"{keys[0]} has dtype {self.infos[keys[0]].dtype}, and shards hold only floats")

    def arrays(self, keys: Sequence[str], rows: range | None = None) -> Array:
        """The same in numpy, or a run of the first axis of each. Replicas must agree."""
        slicing = self.slicing_of(keys[0])
        if any(self.slicing_of(key) != slicing for key in keys):
            raise FileError(f"{keys[0]} is not cut as the same factor of the other experts is", _MISMATCH)
        try:
            whole = self._stacked(keys).read()
        except LoraBridgeError:
            for key in keys:  # to name the one
                self._stacked([key]).read()
            raise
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
        for index, shard_slice in enumerate(slices):
            by_expert[numbered(key, index // ranks % experts)].append(shard_slice._replace(alias=key))
        return {name: tuple(of_expert) for name, of_expert in by_expert.items()}

    def _inferred(self, key: str, slices: Sequence[_SliceInFile]) -> Sequence[_SliceInFile]:
        """With no manifest, the model's sizes tell slices, which join in file order, from replicas."""
        pairs, shape = parse_keys([key]).pairs, self.infos[key].shape
        module = self._reading.spec.names.parse(pairs[0].module) if pairs else None
        if module and len(shape) == 2:
            axis, size = (1, module.site.inputs) if pairs[0].a else (0, module.rows.rows)
            if shape[axis] * len(slices) == size:
                slicing = Slicing(len(slices), axis, components=None)
                return [shard_slice._replace(rank=rank, slicing=slicing) for rank, shard_slice in enumerate(slices)]
        return slices

    def _join(self, key: str, slices: Sequence[_SliceInFile]) -> None:
        first = slices[0]
        info, slicing = first.file.infos[first.alias or key], first.slicing
        for shard_slice in slices:
            if (
                shard_slice.slicing != slicing
                or shard_slice.file.infos[shard_slice.alias or key] != info
                or len(info.shape) != 2
            ):
                files = f"{first.file.path.name} and {shard_slice.file.path.name}"
                problem = f"{files} disagree on the shape, dtype or split of {key}"
                self._reading.findings.add(FindingKind.SLICES, problem, _MISMATCH)
                return
        shape = list(info.shape)
        shape[slicing.axis] *= slicing.ranks
        self.infos[key], self._slices[key] = Info(info.dtype, tuple(shape)), tuple(slices)
        if (self._slices[key], info) in self._covering:
            return
        try:
            self._stacked([key])
            self._covering.add((self._slices[key], info))
        except LoraBridgeError as error:
            self._reading.findings.absorb(error)

    def _stacked(self, keys: Sequence[str]) -> SlicedTensor:
        """Tensors that are cut alike, as one. A file's run of them is one slice, so that it is read in one call."""
        (dtype, shape), (ranks, axis, _) = self.infos[keys[0]], self.slicing_of(keys[0])
        sizes = [size // ranks if other == axis else size for other, size in enumerate(shape)]
        slices, start = [], 0
        for in_files, group in groupby(keys, self._slices.__getitem__):
            run = list(group)
            for one in in_files:
                offsets = [one.rank * size if other == axis else 0 for other, size in enumerate(sizes)]
                fill = partial(_fill, one.file, [one.alias or key for key in run])
                slices.append(Slice((start, *offsets), (len(run), *sizes), one.file.path, fill))
            start += len(run)
        return SlicedTensor(keys[0], Info(dtype, (len(keys), *shape)), slices)


def _fill(file: SafetensorsFile, keys: Sequence[str], target: Array, whole: Box) -> None:
    """Shards are only ever read whole."""
    if arrays.is_contiguous(target):
        file.fill(bytes_of(target), keys)
    else:
        target[...] = file.arrays(keys)
