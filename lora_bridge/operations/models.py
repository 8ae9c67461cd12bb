"""What works, and what is proved, for each model type."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ..architectures.families import FAMILIES
from ..conversion.base_model import find_base
from ..conversion.public import public
from ..megatron.model_types import megatron_types
from ..pairs.model_types import peft_facts
from ..tools.table import formats
from .display import Shown


class ModelTypes(dict[str, dict[str, str]], Shown):
    """What `models` found: by model type, its `kind`, and how far a merge and each format go on it."""

    def summary(self) -> Iterator[str]:
        """A table, with its columns aligned."""
        rows = [("model_type", *next(iter(self.values()), ())), *((name, *row.values()) for name, row in self.items())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@public
def models(word: str | os.PathLike[str] = "") -> ModelTypes:
    """Say what works, and what is proved, for each model type on record.

    Args:
        word: Only the types with this in their name, in any case and with any punctuation. A model's folder, its
            config.json or its hub id means that model's type.

    >>> lora_bridge.models("Qwen3-MoE")["qwen3_moe"]["vllm"]
    'proved'
    """
    if not isinstance(word, str) or "/" in word or os.path.isfile(os.path.join(word, "config.json")):
        family = find_base(word).spec.family
        return ModelTypes({family: _row(family)})
    names = sorted({*FAMILIES, *peft_facts(), *megatron_types()})
    return ModelTypes({name: _row(name) for name in names if _letters(word) in _letters(name)})


def _row(model_type: str) -> dict[str, str]:
    row = {"kind": "unknown", "merge": "unproved"}
    if facts := peft_facts().get(model_type):
        row = {"kind": "MoE" if facts.experts else "dense", "merge": "proved" if facts.merges else "in part"}
    for name, format in formats().items():
        row[name] = format.support(model_type)
        row |= {f"{name} {release}": support(model_type) for release, support in format.older_support.items()}
    return row


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))
