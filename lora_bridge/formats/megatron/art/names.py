"""ART's name table: where its files depart from transformers' names, and the modules that it treats specially."""

from __future__ import annotations

# For a piece of a module's plain name, what the file that ART saves for serving has in its place.
QWEN3_5_RENAMES = {"model.layers.": "model.language_model.layers."}
GEMMA4_RENAMES = {".experts.": ".moe.experts."}
GPT_OSS_RENAMES = {".self_attn.": ".attn."}

QUERIES, KEYS, VALUES = "q_proj", "k_proj", "v_proj"

# How the keys of one expert's factors end.
GATE_UP_A, GATE_UP_B = ".gate_up_proj.lora_A.weight", ".gate_up_proj.lora_B.weight"
DOWN_A, DOWN_B = ".down_proj.lora_A.weight", ".down_proj.lora_B.weight"


def is_experts_key(key: str) -> bool:
    """Whether the key is of a routed expert, under ART's name or transformers'."""
    return ".experts." in key
