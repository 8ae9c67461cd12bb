"""Inventories that have been made before, since importing transformers and building a model takes seconds."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def cached(document: Mapping[str, Any], kind: type[T], make: Callable[[], T]) -> T:
    """What `make` gave for this config, with this transformers and this code. The cache may be absent or damaged."""
    digest = hashlib.sha256(json.dumps([document, importlib.metadata.version("transformers")], default=str).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lora_bridge")
    path = folder / f"{digest.hexdigest()}.json"
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    made = make()
    with suppress(OSError):  # ranks may write side by side, but all write the same bytes, and half is no JSON
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(made))
    return made
