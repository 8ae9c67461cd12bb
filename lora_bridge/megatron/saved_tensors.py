"""A checkpoint's tensors as the reader sees them: whole, however they were cut to be saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from ..common.arrays import Array, concatenated
from ..common.errors import FindingKind, LoraBridgeError
from ..storage.files import SourceFile
from ..storage.tensors import Info
from .names import MAMBA_PARTS, parse_key


class SavedTensors(Protocol):
    """Tensors under Megatron's global names, each of which several ranks may have saved a slice of."""

    @property
    def infos(self) -> Mapping[str, Info]:
        """The shape and dtype of every whole tensor."""

    @property
    def files(self) -> list[SourceFile]:
        """Those that hold different slices."""

    def grid(self, key: str) -> tuple[int, ...]:
        """How many ways each axis is cut. It raises if a slice is missing."""

    def read(self, key: str, leading: Sequence[range] = ()) -> Array:
        """A run of each of the first axes, and all of the others."""


class JoinedParts:
    """A `Checkpoint` in which Mamba's B, which Bridge saves as a tensor for each part, is one tensor again."""

    def __init__(self, checkpoint: SavedTensors) -> None:
        self._checkpoint, self.infos, self._parts = checkpoint, dict(checkpoint.infos), dict[str, list[str]]()
        for whole, _, part in (key.rpartition(".") for key in checkpoint.infos):
            if part in MAMBA_PARTS and whole not in self.infos and parse_key(whole):
                self._parts[whole] = [f"{whole}.{mamba_part}" for mamba_part in MAMBA_PARTS]
                self.infos[whole] = self._joined(whole)

    @property
    def files(self) -> list[SourceFile]:
        """Those that hold different slices."""
        return self._checkpoint.files

    def part_sizes(self, key: str) -> tuple[int, ...]:
        """The rows of each tensor that this one is joined from. Empty if it was saved as one."""
        return tuple(self._checkpoint.infos[part].shape[0] for part in self._parts.get(key, ()))

    def grid(self, key: str) -> tuple[int, ...]:
        """How many ways each axis is cut. It raises if a slice is missing."""
        return max(map(self._checkpoint.grid, self._parts.get(key, [key])))

    def read(self, key: str, leading: Sequence[range] = ()) -> Array:
        """A run of each of the first axes, and all of the others. A joined tensor is a plain matrix."""
        if key in self._parts:
            return concatenated([self._checkpoint.read(part) for part in self._parts[key]], 0)
        return self._checkpoint.read(key, leading)

    def _joined(self, whole: str) -> Info:
        if missing := [key for key in self._parts[whole] if key not in self.infos]:
            raise LoraBridgeError(
                f"{missing[0]} is missing", "The checkpoint is incomplete.", kind=FindingKind.UNPAIRED
            )
        parts = [self.infos.pop(key) for key in self._parts[whole]]
        dtype, shape = parts[0]
        if len(shape) != 2 or any((part.dtype, part.shape[1:]) != (dtype, shape[1:]) for part in parts):
            problem = f"the parts of {whole} are not matrices of one rank and dtype"
            raise LoraBridgeError(problem, "Copy the checkpoint from the run again.", kind=FindingKind.SHAPE)
        return Info(dtype, (sum(part.shape[0] for part in parts), shape[1]))
