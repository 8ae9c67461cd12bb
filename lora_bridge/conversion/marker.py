"""The marker in what we write: the format, its version and its layout."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ..adapter.permutations import ROTARY_HALVES, SWAPPED_QUARTERS, Permutation
from ..common.errors import FindingKind, LoraBridgeError
from ..storage.documents import parse_json

KEY = "lora_bridge"
NAME = f"the {KEY} marker"  # in messages
VERSION = 2  # the latest that is read. What is written has the earliest that describes it


# How a marker states each permutation. A reader of version 1 would take the experts' rows as they are.
_PERMUTATIONS: Mapping[Permutation, Mapping[str, Any]] = {
    ROTARY_HALVES: {"permutation": "rotary-halves"},
    SWAPPED_QUARTERS: {"expert_rows": "for-0.5", "version": 2},
}
# The first releases permuted the rows of these, by format and model type, and did not say so.
_UNSTATED = {("vllm", "llama4"): ROTARY_HALVES, ("vllm", "llama4_text"): ROTARY_HALVES}


def make(format: str, permutation: Permutation | None = None, **layout: object) -> dict[str, Any]:
    """A marker of the earliest version that describes this layout."""
    return {"format": format, "version": 1, **layout, **(_PERMUTATIONS[permutation] if permutation else {})}


def permutation_in(marker: Mapping[str, Any], family: str) -> Permutation | None:
    """The order that we gave the rows for a consumer's sake, if any."""
    for permutation, fields in _PERMUTATIONS.items():
        if all(marker.get(name) == value for name, value in fields.items() if name != "version"):
            return permutation
    if stated := marker.get("permutation") or marker.get("expert_rows"):
        raise LoraBridgeError(
            f"{NAME} gives the unknown permutation {stated!r}", "Upgrade lora-bridge.", kind=FindingKind.RELEASE
        )
    return _UNSTATED.get((str(marker.get("format")), family))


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
        raise LoraBridgeError(
            f"{origin} has the marker {marker!r}, which gives no version",
            "Copy or save it again.",
            kind=FindingKind.RELEASE,
        )
    if version > VERSION:
        raise LoraBridgeError(
            f"{origin} has format version {version}, and this release reads up to {VERSION}",
            "Upgrade lora-bridge.",
            kind=FindingKind.RELEASE,
        )
    return dict(marker)
