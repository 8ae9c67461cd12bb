"""A merged model's folder: the base's files, with each tensor where the base has it."""

from __future__ import annotations

import os
from pathlib import Path

from ..common.text import listing
from ..errors import LoraBridgeError
from ..models.site import Site
from ..storage.blocks import Block, Stack
from ..storage.checkpoint import Checkpoint
from ..storage.raw import SourceFile
from ..storage.staging import Stage
from ..storage.tasks import Progress
from ..storage.tensors import Info
from ..storage.writing import copy_of, write_blocks, writing
from .plan import WeightPlan

_OTHER_RUNTIMES = (".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data")
_TORCH_FILES = (".safetensors", ".bin", ".pt", ".pth", ".bin.index.json")  # these may be side files too


class MergedFolder:
    """Writers may share out its files.

    Attributes:
        changed_keys: The tensors that differ from the base's, scales included.
        notes: On the base's files that are left out.
    """

    def __init__(self, base: Checkpoint, plan: WeightPlan) -> None:
        self._base, self._plan = base, plan
        self.changed_keys = {*plan.changed, *(s.key for s in map(plan.scales, plan.changed.values()) if s)}
        weights = {file.path for file in base.files}
        others = [p for p in sorted(base.folder.iterdir()) if p not in weights and p.name not in (".git", ".cache")]
        self._side_files = [path for path in others if _is_side_file(path)]
        skipped = [path.name for path in others if not _is_side_file(path)]
        self.notes = [f"left out, as they may hold unmerged weights: {listing(skipped)}"] if skipped else []

    def create(self, stage: Stage) -> None:
        """Make every file, empty."""
        for path in (*(file.path for file in self._base.files), *self._side_files):
            stage.create(path.name)

    def write(self, folder: Path, writer: int, writers: int, progress: Progress | None) -> None:
        """Fill the share of the files that falls to this one of several writers."""
        if not folder.is_dir():
            raise LoraBridgeError(f"this rank cannot see {folder}", "The ranks must share a file system.")
        files = self._base.files[writer::writers]
        keys = {key: file for file in files for key in file.infos}
        whole_files = [SourceFile(path) for path in self._side_files] if writer == 0 else []
        verbatim = [_start_of(file.file, file.data_start) for file in files]
        verbatim += [_start_of(file, file.size) for file in whole_files]
        # One thread takes a whole site, so that its block of the adapter is loaded once.
        by_site: dict[Site, list[Block]] = {}
        for matrix in self._plan.changed.values():
            blocks = self._plan.matrix_blocks(matrix)
            # A weight and its scales may be in two writers' files. Then both merge it, to the same result.
            if any(stack.names[0] in keys for stack in blocks[0].stacks):
                by_site.setdefault(matrix.site, []).extend(blocks)
        tensors = [self._plan.copy_block(key) for key in keys if key not in self.changed_keys]
        tensors += map(Block.joined, by_site.values())
        offsets = {block.stacks[0]: 0 for block in verbatim}
        for stack in (stack for block in tensors for stack in block.stacks if stack.names[0] in keys):
            start = keys[stack.names[0]].offsets[stack.names[0]]
            offsets[stack] = start + (stack.entry.number * stack.nbytes if stack.entry else 0)
        write_blocks(folder, offsets, verbatim + tensors, progress)
        for file in files if writer else ():  # the first writer syncs the folder, but may be on another node
            with writing(folder / file.path.name) as descriptor:
                os.fsync(descriptor)


def _is_side_file(path: Path) -> bool:
    """Another copy of the weights would be unmerged, and an adapter's config would make loaders add it again."""
    whole_model = path.name.startswith(("model", "pytorch_model", "consolidated"))
    other_copy = path.name.endswith(_OTHER_RUNTIMES) or (whole_model and path.name.endswith(_TORCH_FILES))
    return path.is_file() and not other_copy and not path.name.startswith("adapter_")


def _start_of(file: SourceFile, length: int) -> Block:
    return copy_of(file, 0, Stack([file.path.name], Info("uint8", (length,)), file.path.name))
