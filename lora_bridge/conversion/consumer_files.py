"""Consumers are given a folder, and are stricter about its files than we are."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ..adapter import Adapter
from ..common import limits
from ..storage.documents import read_bounded
from .source import CONFIG_FILE
from .verdict import Verdict


def add_if_not_whole(verdict: Verdict, adapter: Adapter) -> bool:
    """Add that the consumer refuses all but one file of PEFT's kind, and return whether the adapter is another."""
    is_another = adapter.stored.kind != "whole" or not adapter.stored.like_peft
    if is_another:
        verdict.add("refused", "this folder", "it reads one adapter_model file")
    return is_another


def add_if_not_utf8(verdict: Verdict, adapter: Adapter) -> None:
    """Add that the consumer refuses the config, if it is not UTF-8."""
    folder = adapter.origin.folder
    if folder and (folder / CONFIG_FILE).is_file():
        start = read_bounded(folder / CONFIG_FILE, limits.CONFIG_BYTES)[:4]
        if json.detect_encoding(start) != "utf-8":
            verdict.add("refused", CONFIG_FILE, "it reads only UTF-8, with no byte order mark")


def add_if_another_file(verdict: Verdict, adapter: Adapter, names: Sequence[str]) -> None:
    """Add a problem unless the file that we read is the first of these `names` that the folder has."""
    weights = adapter.origin.weights
    if weights is None:
        return
    taken = next((name for name in names if weights.with_name(name).exists()), None)
    if taken is None:
        verdict.add("refused", weights.name, f"it looks for {' or '.join(names)}")
    elif taken != weights.name:
        verdict.add("misread", "this folder", f"it reads {taken}, and not {weights.name}")
