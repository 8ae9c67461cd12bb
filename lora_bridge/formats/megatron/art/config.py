"""The fields that ART 0.5.20 and later add to an adapter's config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....conversion.base_model import as_dict
from ....conversion.options import ConfigLike

FORMAT_FIELD = "art_lora_format"
SERVED, CHECKPOINT = "vllm", "art-trainer-rank-v1"  # its values
LAYOUT_FIELD = "art_lora_layout"


def is_arts(config: ConfigLike | None) -> bool:
    """Whether it says that ART saved its tensors."""
    return config is not None and as_dict(config).get(FORMAT_FIELD) is not None


def expansion(config: Mapping[str, Any]) -> int:
    """The file's rank over the trainer's. To serve separate As as one, ART multiplies both the rank and alpha."""
    trained = config.get("art_lora_native_config")
    ranks = config.get("r"), trained.get("r") if isinstance(trained, dict) else None
    return max(ranks[0] // ranks[1], 1) if type(ranks[0]) is int and type(ranks[1]) is int and ranks[1] else 1
