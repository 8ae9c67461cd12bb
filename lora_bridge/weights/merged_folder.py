"""A merged model's folder: the base's files, with each tensor where the base has it as far as that can be."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..adapter import Adapter, ExtraKind
from ..adapter.edits import files_of
from ..common.text import listing
from ..conversion.side_files import laid_over, side_files
from ..errors import LoraBridgeError
from ..models.site import Site
from ..storage.blocks import Block, Stack
from ..storage.checkpoint import INDEX, Checkpoint
from ..storage.documents import read_config, read_table, to_json
from ..storage.file_kinds import MERGE_RECORD, TOKENIZER_CONFIG, files_of_model
from ..storage.paths import files_under
from ..storage.raw import SourceFile
from ..storage.safetensors import SafetensorsFile
from ..storage.safetensors_writer import lay_out
from ..storage.staging import Stage
from ..storage.tasks import Progress, usable_cores
from ..storage.tensors import Info
from ..storage.writing import copy_of, write_blocks, writing
from . import fingerprint
from .merged_config import changed_configs
from .plan import WeightPlan

_WORKERS_BYTES = 2**32
_MODELOPT_CONFIG = "hf_quant_config.json"


class MergedFolder:
    """Writers may share out its files.

    Attributes:
        notes: On the files that are left out or replaced.
    """

    def __init__(self, base: Checkpoint, plan: WeightPlan, adapters: Sequence[Adapter], dtype: str | None) -> None:
        self._plan, self._tensors = plan, {file.path.name: dict[str, Info]() for file in base.files}
        for key, info in (output for outputs in plan.outputs.values() for output in outputs.items()):
            self._tensors[plan.file_name(key)][key] = info
        self._files = [file for file in base.files if self._tensors[file.path.name]]
        others = [file for file in files_under(base.folder) if str(file) not in self._tensors]
        related = files_of_model(others, lambda file: read_config(base.folder / file))
        of_base = {str(file): base.folder / file for file in related if (base.folder / file).is_file()}
        skipped = [file for file in others if str(file) not in of_base and not file.parts[0].startswith(".")]
        self.notes = [f"left out, as they are no part of the merged model: {listing(skipped)}"] if skipped else []
        of_adapter = next(filter(None, map(side_files, reversed(adapters))), {})
        of_adapter |= {extra.name: extra.path for one in adapters for extra in files_of(one, ExtraKind.VALUE_HEAD)}
        if of_adapter:
            self.notes.append(f"took the adapter's own {listing(of_adapter, 3)}")
        copied = laid_over(of_base, of_adapter)
        configs = changed_configs(plan.model, adapters, copied, TOKENIZER_CONFIG in of_adapter, dtype)
        self._documents = {name: to_json(fields) for name, fields in configs.items()}
        if INDEX in copied and any(self._tensors[file.path.name] != file.infos for file in base.files):
            self._documents[INDEX] = _index(copied[INDEX], self._tensors)
        gone = {*self._documents, MERGE_RECORD, _MODELOPT_CONFIG if dtype else None}
        self._copied = {name: path for name, path in copied.items() if name not in gone}
        written = [*(file.path.name for file in self._files), *self._copied, *self._documents]
        self._documents[MERGE_RECORD] = fingerprint.merge_record(base.folder, adapters, written)

    def create(self, stage: Stage) -> None:
        """Make every file. Those that the writers fill are empty."""
        for name in (*(file.path.name for file in self._files), *self._copied):
            stage.create(name)
        for name, data in self._documents.items():
            stage.create(name, data)

    def write(self, folder: Path, writer: int, writers: int, jobs: int | None, progress: Progress | None) -> None:
        """Fill the share of the files that falls to this one of several writers."""
        if not folder.is_dir():
            raise LoraBridgeError(f"this rank cannot see {folder}", "The ranks must share a file system.")
        files, starts = self._files[writer::writers], dict[str, int]()
        for file in files:
            header, own = self._header(file)
            starts |= own
            with writing(folder / file.path.name) as descriptor, open(descriptor, "wb", closefd=False) as stream:
                stream.write(header)
        verbatim = [_whole(name, SourceFile(path)) for name, path in self._copied.items()] if writer == 0 else []
        # One thread takes a whole site, so that its block of the adapter is loaded once.
        together, others = dict[Site, list[Block]](), list[Block]()
        for key, outputs in self._plan.outputs.items():
            # A weight and its scales may be in two writers' files. Then both merge it, to the same result.
            if not starts.keys().isdisjoint(outputs):
                matrix = self._plan.model.changed.get(key)
                (together.setdefault(matrix.site, []) if matrix else others).extend(self._plan.blocks(key))
        tensors = [*map(Block.joined, together.values()), *others]  # short copies come last, and even out the threads
        offsets = {block.stacks[0]: 0 for block in verbatim}
        for stack in (stack for block in tensors for stack in block.stacks if stack.names[0] in starts):
            offsets[stack] = starts[stack.names[0]] + (stack.entry.number * stack.nbytes if stack.entry else 0)
        write_blocks(folder, offsets, verbatim + tensors, progress, jobs or self._default_jobs())
        for file in files if writer else ():  # the first writer syncs the folder, but may be on another node
            with writing(folder / file.path.name) as descriptor:
                os.fsync(descriptor)

    def _default_jobs(self) -> int:
        """One for each core, within a bound on their memory. At least two, so that one can wait for the disk."""
        return max(min(usable_cores(), _WORKERS_BYTES // self._plan.working_bytes), 2)

    def _header(self, file: SafetensorsFile) -> tuple[bytes, Mapping[str, int]]:
        """With each tensor's offset. It is the base's own, unless a tensor has another name, shape or dtype."""
        infos = self._tensors[file.path.name]
        if infos == file.infos:
            return bytes(file.file.bytes_at(0, file.data_start)), file.offsets
        header, placed = lay_out([Stack([key], info) for key, info in infos.items()], file.metadata or {"format": "pt"})
        return header, {stack.names[0]: len(header) + offset for stack, offset in placed.items()}


def _whole(name: str, file: SourceFile) -> Block:
    return copy_of(file, 0, Stack([name], Info("uint8", (file.size,)), name))


def _index(before: Path, tensors: Mapping[str, Mapping[str, Info]]) -> bytes:
    size = sum(info.nbytes for infos in tensors.values() for info in infos.values())
    weight_map = {key: name for name, infos in tensors.items() for key in infos}
    return to_json(read_table(before) | {"metadata": {"total_size": size}, "weight_map": weight_map})
