"""The tokenizer, chat template and processor that were saved with an adapter. They travel with it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from ..adapter.adapter import Adapter
from ..storage.file_kinds import SIDE_FILES, TOKENIZER_CONFIG, TOKENIZER_SETTINGS, VOCABULARY, is_named
from ..storage.places import Place

_IN_A_STEP = "huggingface"  # where verl and SkyRL keep them


_Folder = TypeVar("_Folder", Path, Place)


def side_files(adapter: Adapter) -> dict[str, Path]:
    """By their names."""
    folder = adapter.origin.folder
    return (
        next(filter(None, map(_files_in, side_folders(folder, adapter.stored.kind == "checkpoint"))), {})
        if folder
        else {}
    )


def side_folders(folder: _Folder, is_checkpoint: bool) -> list[_Folder]:
    """Where they may be: in the adapter's folder, or where its trainer keeps them in that step."""
    places = [folder, folder / _IN_A_STEP, folder.parent / _IN_A_STEP]
    if is_checkpoint or folder.parent.name == _IN_A_STEP:
        places.append(folder.parent)
    return places


def has_tokenizer(names: Collection[str]) -> bool:
    """Whether a tokenizer can be loaded from these files alone."""
    return TOKENIZER_CONFIG in names and bool(_matching(names, VOCABULARY))


def laid_over(base: Mapping[str, Path], from_adapter: Mapping[str, Path]) -> dict[str, Path]:
    """The base's files with an adapter's. One of the base's goes too if it would override or contradict those."""
    stale = _matching(base, VOCABULARY) if _matching(from_adapter, VOCABULARY) else set()
    stale |= _matching(base, TOKENIZER_SETTINGS) if TOKENIZER_CONFIG in from_adapter else set()
    return {name: path for name, path in base.items() if name not in stale} | dict(from_adapter)


def _files_in(folder: Path) -> dict[str, Path]:
    found = sorted(path for pattern in SIDE_FILES for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in found}


def _matching(names: Iterable[str], patterns: Collection[str]) -> set[str]:
    """A `*` stays within a name, so the files of another part of the model, in a subfolder, are never meant."""
    return {name for name in names if is_named(name, (p for p in patterns if p.count("/") == name.count("/")))}
