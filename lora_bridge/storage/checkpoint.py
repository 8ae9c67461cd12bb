"""A model's safetensors files, seen as one set of tensors."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from ..common.errors import FileError
from ..common.lazy import torch
from .documents import read_config, read_table
from .file_kinds import MERGE_RECORD, MODEL_CONFIG, files_of_model
from .files import unchanged
from .hub import locate_existing
from .places import Place
from .safetensors import SafetensorsFile
from .tensors import Info

INDEX = "model.safetensors.index.json"
_Wanted = Callable[[str], bool] | None


class Checkpoint:
    """A `Tensors` over the files of a folder, which its index lists: all, or those that have a `wanted` key."""

    def __init__(self, folder: Path, wanted: _Wanted = None) -> None:
        self.folder = folder
        with unchanged(folder / "config.json", folder / INDEX):  # or the files may be of two models
            listed = _index(folder, wanted)
            names = sorted(set(listed.values())) or ["model.safetensors"]
            for name in names:
                if not (folder / name).exists():
                    raise FileError(f"{folder} lacks {name}", "Give the whole model, saved as safetensors.")
            self.files = [SafetensorsFile(folder / name) for name in names]
        self.infos: dict[str, Info] = {}
        self.file_of: dict[str, SafetensorsFile] = {}
        for file in self.files:
            for key in sorted(file.infos, key=file.offsets.__getitem__):
                if self.file_of.setdefault(key, file) is not file:
                    raise FileError(f"{key} is in both {self.file_of[key].path} and {file.path.name}")
                self.infos[key] = file.infos[key]
        if missing := listed.keys() - self.infos.keys():
            key = min(missing)
            raise FileError(f"{INDEX} puts {key} in {listed[key]}, which lacks it", "Download the model again.")

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        return torch.stack([self.read(key) for key in keys])

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        return self.file_of[key].read(key, rows)


def open_checkpoint(
    model: str | os.PathLike[str], wanted: _Wanted = None, whole: bool = False, what: str = "the model"
) -> Checkpoint:
    """That of a folder, of a file in one, or of a hub id. With `whole`, the model's other files are fetched too."""
    folder = locate_existing(model, what).folder
    if folder.is_remote:
        _fetch(folder, wanted, whole)
    return Checkpoint(folder.path, wanted)


def _fetch(folder: Place, wanted: _Wanted, whole: bool) -> None:
    """The weights that the index lists, and no other copy of them."""
    folder.fetch(folder / name for name in (INDEX, MODEL_CONFIG, MERGE_RECORD))
    names: list[str | PurePosixPath] = [*_index(folder.path, wanted).values(), "model.safetensors"]
    if whole:
        names += files_of_model(list(folder.files()), lambda file: read_config((folder / file).fetched()))
    folder.fetch(folder / name for name in names)


def _index(folder: Path, wanted: _Wanted) -> dict[str, str]:
    if not (folder / INDEX).exists():
        return {}
    listed = read_table(folder / INDEX).get("weight_map")
    if not isinstance(listed, dict) or not all(
        isinstance(name, str) and name.isprintable() and Path(name).name == name for name in listed.values()
    ):
        raise FileError(f"the weight_map of {folder / INDEX} must give each tensor a file in that folder")
    if (folder / "model.safetensors").exists() and "model.safetensors" not in listed.values():
        raise FileError(f"{folder} has both model.safetensors and an index of other files", "Remove the stale one.")
    return {key: name for key, name in listed.items() if wanted is None or wanted(key)}
