"""The tokenizer, chat template and processor that were saved with an adapter. They travel with it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from ..adapter import Adapter
from ..storage.staging.destination import TEMPLATES_FOLDER

TOKENIZER_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE = (
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
)
_VOCABULARY = (
    "tokenizer.json",
    "tokenizer.model*",
    "vocab.*",
    "merges.txt",
    "*.tiktoken",
    "*piece*.model",
    "tekken.json",
)
_SETTINGS = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    f"{TEMPLATES_FOLDER}/*.jinja",
)
PATTERNS = (*_VOCABULARY, *_SETTINGS, "*processor_config.json", GENERATION_CONFIG)
_IN_A_STEP = "huggingface"  # where verl and SkyRL keep them


def side_files(adapter: Adapter) -> dict[str, Path]:
    """By their names. They are beside the adapter's own files, or where its trainer keeps them in that step."""
    folder = adapter.origin.folder
    if folder is None:
        return {}
    places = [folder, folder / _IN_A_STEP, folder.parent / _IN_A_STEP]
    if adapter.stored.kind == "checkpoint" or folder.parent.name == _IN_A_STEP:
        places.append(folder.parent)
    return next(filter(None, map(_files_in, places)), {})


def has_tokenizer(names: Collection[str]) -> bool:
    """Whether a tokenizer can be loaded from these files alone."""
    return TOKENIZER_CONFIG in names and bool(_matching(names, _VOCABULARY))


def laid_over(base: Mapping[str, Path], own: Mapping[str, Path]) -> dict[str, Path]:
    """The base's files with an adapter's. One of the base's goes too if it would override or contradict those."""
    stale = _matching(base, _VOCABULARY) if _matching(own, _VOCABULARY) else set()
    stale |= _matching(base, _SETTINGS) if TOKENIZER_CONFIG in own else set()
    return {name: path for name, path in base.items() if name not in stale} | dict(own)


def _files_in(folder: Path) -> dict[str, Path]:
    found = sorted(path for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in found}


def _matching(names: Iterable[str], patterns: Collection[str]) -> set[str]:
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}
