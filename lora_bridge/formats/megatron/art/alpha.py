"""The alpha that ART trained with. Its backend's is a constant, but each step copies the config that it began from."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....common.spelling import option
from ....conversion.options import ReadOptions
from ....errors import LoraBridgeError
from .config import CHECKPOINT, FORMAT_FIELD, SERVED, expansion
from .releases import ALPHA

_STEP = re.compile(r"\d{4,12}")
_OPTIMIZER = "optimizer_states*"  # beside the checkpoints. ART's other backends have no such folder


def step_of_backend(folder: Path | None, config: Mapping[str, Any]) -> int | None:
    """The step's number, if ART's Megatron backend keeps this folder."""
    folder = Path(os.path.abspath(folder or os.devnull))
    if folder.parent.name != "checkpoints" or not _STEP.fullmatch(folder.name):
        return None
    is_megatrons = config.get(FORMAT_FIELD) == SERVED or any(folder.parents[1].glob(_OPTIMIZER))
    return int(folder.name) if is_megatrons and config.get(FORMAT_FIELD) != CHECKPOINT else None


def with_trained_alpha(config: Mapping[str, Any], folder: Path | None, options: ReadOptions) -> dict[str, Any]:
    """The config of a file for serving, or of shards. Step 0 is not trained yet, and so means what it says."""
    alpha, of_backend, step = config.get("lora_alpha"), ALPHA * expansion(config), step_of_backend(folder, config)
    if step is None and alpha != of_backend and options.get("source_alpha") is None:
        raise LoraBridgeError(
            f"the config's alpha is {alpha!r}, but ART's backend trains with {of_backend} whatever the config says",
            f"Pass {option('source_alpha', of_backend)} if the backend trained this, and the config's alpha if "
            "TrainerRank did.",
        )
    return {**config, "lora_alpha": of_backend} if step else dict(config)
