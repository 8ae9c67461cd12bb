"""Folding adapters into a checkpoint, whose files, names, layout and dtypes stay as they are."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, Unpack

from ..base import dtypes
from ..base.errors import LoraBridgeError, explain_os_errors, listing, warn
from ..base.lazy import torch
from ..base.ranks import together
from ..formats.base_model import find_base, recorded_base
from ..formats.detect import Source, open_several
from ..formats.options import Hints
from ..left_out import measure_omission
from ..storage.hub import locate
from ..storage.raw import SourceFile, bytes_of, write_at
from ..storage.safetensors import SafetensorsFile
from ..storage.staging import Stage, staged
from ..storage.stream import writing
from ..storage.tasks import Progress, Task, run_all
from ..weights.checkpoint import HUB_FILES, Checkpoint
from ..weights.matrices import Matrix
from ..weights.merger import Loss, Merger, rounding_notes

T = TypeVar("T")

_OTHER_RUNTIMES = (".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data")
_TORCH_FILES = (".safetensors", ".bin", ".pt", ".pth", ".bin.index.json")  # these may be side files too
_COPY_BYTES = 2**24


@dataclass(frozen=True)
class Merge:
    """What `merge` did."""

    path: Path
    merged: int  # tensors
    copied: int
    lost: float  # the norm of the rounding error over the norm of the update
    notes: tuple[str, ...]


@explain_os_errors
def merge(
    adapter: Source | Sequence[Source],
    destination: str | os.PathLike[str],
    *,
    force: bool = False,
    group: Any = None,
    progress: Progress | None = None,
    **hints: Unpack[Hints],
) -> Merge:
    """Write the base `model` plus the update of one adapter, or the sum of several.

    With a torch.distributed `group`, all its ranks must call this, and they share out the files.
    """
    rank, ranks = (
        (0, 1) if group is None else (torch.distributed.get_rank(group), torch.distributed.get_world_size(group))
    )
    path = Path(os.path.expanduser(destination))

    def everywhere(step: Callable[[], T]) -> list[T]:
        return [step()] if group is None else together(explain_os_errors(step), "Nothing was written.", group)

    with ExitStack() as publishing:
        job: list[_Job] = []
        everywhere(lambda: job.append(_Job(adapter, hints)))
        staging = staged(path, force, job[0].sources)
        stage = everywhere(lambda: job[0].create_files(publishing.enter_context(staging)) if rank == 0 else Path())[0]
        losses = everywhere(lambda: job[0].write(stage, rank, ranks, progress))
        everywhere(publishing.close)
    loss = Loss([pair for loss in losses for pair in loss.squares])
    notes = [*job[0].notes, *rounding_notes(loss.lost)]
    warn(notes if rank == 0 else ())
    changed = len(job[0].changed)
    every_note = (*(note for one in job[0].adapters for note in one.notes), *notes)
    return Merge(path, changed, len(job[0].base.infos) - changed, loss.lost, every_note)


class _Job:
    def __init__(self, adapter: Source | Sequence[Source], hints: Hints) -> None:
        self.adapters = open_several(adapter, hints)
        if not self.adapters:
            raise LoraBridgeError("there is no adapter to merge")
        named = {recorded_base(one.config) for one in self.adapters} - {None}
        if len(named) > 1 and not hints.get("model"):
            raise LoraBridgeError(
                f"the adapters name different bases: {listing(sorted(map(str, named)))}", "Pass --model."
            )
        model = hints.get("model") or next(iter(named), None)
        if not isinstance(model, str | os.PathLike):
            raise LoraBridgeError("a merge needs the base model's weights", "Pass --model: a folder or a hub id.")
        located = locate(model, HUB_FILES, "the model")
        folder = located if located.is_dir() else located.parent
        self.base = Checkpoint(folder)
        self.merger = Merger(self.base, find_base(folder).spec, self.adapters)
        self.changed = {*self.merger.changed, *(scales.key for scales in self.merger.scales.values() if scales)}
        self.sources = [folder, *(one.path for one in self.adapters if one.path)]
        weights = {file.path for file in self.base.files}
        others = sorted(
            path for path in folder.iterdir() if path not in weights and path.name not in (".git", ".cache")
        )
        # Another copy of the weights would be unmerged, and an adapter's config would make loaders add it again.
        skipped = [
            path.name
            for path in others
            if not path.is_file() or path.name.startswith("adapter_") or self._is_other_copy(path)
        ]
        self.side_files = [path for path in others if path.name not in skipped]
        self.notes = [f"left out, as they may hold unmerged weights: {listing(skipped)}"] if skipped else []
        self.notes += [note for one in self.adapters for note in measure_omission(one).notes]

    @staticmethod
    def _is_other_copy(path: Path) -> bool:
        whole_model = path.name.startswith(("model", "pytorch_model", "consolidated"))
        return path.name.endswith(_OTHER_RUNTIMES) or (whole_model and path.name.endswith(_TORCH_FILES))

    def create_files(self, stage: Stage) -> Path:
        for path in (*(file.path for file in self.base.files), *self.side_files):
            stage.create(path.name)
        return stage.folder

    def write(self, stage: Path, rank: int, ranks: int, progress: Progress | None) -> Loss:
        if not stage.is_dir():
            raise LoraBridgeError(f"this rank cannot see {stage}", "The ranks must share a file system.")
        loss, tasks = Loss(), list[tuple[int, Task]]()
        for file in self.base.files[rank::ranks]:
            target = stage / file.path.name
            tasks.append((file.data_start, _copy(file.file, target, 0, file.data_start)))
            for key in file.infos.keys() - self.changed:
                size = file.infos[key].nbytes
                tasks.append((size, _copy(file.file, target, file.offsets[key], size)))
            by_site: dict[object, list[Matrix]] = {}
            for key, matrix in self.merger.changed.items():
                scales = self.merger.scales[key]
                if key in file.infos or (scales and scales.key in file.infos):
                    by_site.setdefault(matrix.site, []).append(matrix)
            for matrices in by_site.values():
                size = sum(self.base.infos[matrix.key].nbytes for matrix in matrices)
                tasks.append((size, self._merge(file, target, matrices, loss)))
        for path in self.side_files if rank == 0 else ():
            source = SourceFile(path)
            tasks.append((source.size, _copy(source, stage / path.name, 0, source.size)))
        run_all([task for _, task in tasks], sum(size for size, _ in tasks), progress)
        for file in self.base.files[rank::ranks] if rank else ():  # rank 0 may be on another node, with its own cache
            with writing(stage / file.path.name) as descriptor:
                os.fsync(descriptor)
        return loss

    def _merge(self, file: SafetensorsFile, target: Path, matrices: Sequence[Matrix], loss: Loss) -> Task:
        """A weight and its scales may be in different files. Then it is merged for each, to the same result."""
        with writing(target) as descriptor:

            def put(key: str, values: torch.Tensor, elements_before: int) -> None:
                if key in file.infos:
                    offset = file.offsets[key] + elements_before * dtypes.BYTES[file.infos[key].dtype]
                    write_at(descriptor, bytes_of(values), offset)

            for matrix in matrices:
                (rows, columns), scales = matrix.shape, self.merger.scales[matrix.key]
                for index, expert in enumerate(matrix.experts):
                    for band in self.merger.merged(matrix, expert, loss if matrix.key in file.infos else None):
                        put(matrix.key, band.weight, (index * rows + band.rows.start) * columns)
                        if scales and band.scales is not None:
                            first = index * scales.grid[0] + band.rows.start // scales.cell[0]
                            put(scales.key, band.scales, first * scales.grid[1])
                        yield band.weight.nbytes


def _copy(source: SourceFile, target: Path, offset: int, length: int) -> Task:
    buffer = memoryview(bytearray(min(length, _COPY_BYTES)))
    with source.open() as reader, writing(target) as writer:
        for start in range(offset, offset + length, _COPY_BYTES):
            piece = buffer[: offset + length - start]
            source.read_into(reader, piece, start)
            write_at(writer, piece, start)
            yield len(piece)
