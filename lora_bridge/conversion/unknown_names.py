"""What to say of a key that we cannot read, when the model is not the cause."""

from __future__ import annotations

import re

from ..common.spelling import option

# By a pattern in the key: who writes such keys, and how it exports an adapter for PEFT. The first that matches holds.
_WRITERS = {
    r"\.adapter\.linear_|\.adapter\.adapter_|\.adapter\.weight_": (
        "Megatron-Bridge or NeMo",
        "AutoBridge.save_hf_adapter",
    ),
    r"decoder\W+layers\W.*\.linear_\w+\.lora_[AB]": ("ms-swift's Megatron trainer", "--save_safetensors true"),
    r"\.[AB]_T$": ("ART", "the adapter_model.safetensors of a step"),
    r"\.lora_[ab]\.weight$": ("torchtune", "the adapter_model.safetensors beside its checkpoint"),
    r"\.lora_[ab]$": ("mlx-lm", None),
    r"\.lora_(down|up)\.weight$": ("kohya's scripts or LyCORIS", None),
}


def probable_writer(key: str) -> tuple[str, str | None] | None:
    """The trainer whose keys look like this one, and its own way to export."""
    return next((writer for pattern, writer in _WRITERS.items() if re.search(pattern, key[:1000])), None)


def unknown_name(key: str, pattern: str) -> tuple[str, ...]:
    """The problem and the advice. `pattern` would leave the key out."""
    writer, export = probable_writer(key) or (None, None)
    return (
        f"{key} is a name that lora-bridge does not know" + (f". It is probably from {writer}" if writer else ""),
        "A newer lora-bridge may read it." + (f" Or use the trainer's own export: {export}." if export else ""),
        f"{option('exclude', pattern)} converts the rest, but loses what was trained there.",
    )
