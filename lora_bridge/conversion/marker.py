"""The marker in what we write: the format, its version and its layout."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ..errors import LoraBridgeError
from ..storage.documents import parse_json

KEY = "lora_bridge"
NAME = f"the {KEY} marker"  # in messages
VERSION = 2  # the latest that is read. What is written has the earliest that describes it


def make(format: str, **layout: str) -> dict[str, Any]:
    """A marker of the first version."""
    return {"format": format, "version": 1, **layout}


def as_metadata(marker: Mapping[str, Any]) -> dict[str, str]:
    """A file's metadata with the marker. There it stays with its tensors, while trainers copy configs forward."""
    return {"format": "pt", KEY: json.dumps(marker, sort_keys=True)}


def read(holder: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """The marker in a file's metadata or in a config, or an empty dict."""
    marker = holder.get(KEY)
    if marker is None:
        return {}
    if isinstance(marker, str):
        marker = parse_json(marker.encode(errors="replace"), f"the marker in {origin}")
    version = marker.get("version") if isinstance(marker, dict) else None
    if type(version) is not int or version < 1:
        raise LoraBridgeError(f"{origin} has the marker {marker!r}, which gives no version", "Copy or save it again.")
    if version > VERSION:
        raise LoraBridgeError(
            f"{origin} has format version {version}, and this release reads up to {VERSION}", "Upgrade lora-bridge."
        )
    return dict(marker)
