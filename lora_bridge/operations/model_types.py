"""What works, and what is proved, for each model type."""

from __future__ import annotations

from ..conversion.format import Support
from ..formats.peft.model_types import peft_facts
from ..formats.table import FORMATS
from ..models.families import FAMILIES


def support_table(word: str = "") -> dict[str, dict[str, Support | str]]:
    """A row for each model type on record that has this word in its name, in any case and with any punctuation."""
    return {name: _row(name) for name in sorted({*FAMILIES, *peft_facts()}) if _letters(word) in _letters(name)}


def _row(model_type: str) -> dict[str, Support | str]:
    facts = peft_facts()[model_type]
    row: dict[str, Support | str] = {
        "kind": "MoE" if facts.experts else "dense",
        "merge": "proved" if facts.merges else "in part",
    }
    return row | {name: format.support(model_type) for name, format in FORMATS.items()}


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))
