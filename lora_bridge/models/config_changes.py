"""What a trainer has changed in a model's config, such as RoPE's scaling, apart from how each release spells it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .config import Config

# These do not change what the language model computes, or are settled from the adapter's tensors.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_(version|token_ids?|config|implementation|coef|init|name)|(.*_)?(dtype|pdrop)|.*(dropout|jitter|layerdrop).*"
    r"|output_.*|initializer_.*|unsloth.*|.*(mtp|nextn).*|architectures|auto_map|model_type|use_cache|return_dict"
    r"|gradient_checkpointing|pretraining_tp|vocab_size|tie_word_embeddings|id2label|label2id|num_labels|problem_type"
    r"|max_position_embeddings|max_length|min_length|do_sample|temperature|top_k|top_p|num_beams|task_specific_params"
    r"|rope_(parameters|scaling|theta)"
)
_ROPE_TYPES = {"mrope": "default", "su": "longrope"}  # transformers renames these as it loads them
_SCALED_LAYERS = "full_attention"  # where each kind of layer has its own RoPE, only these were ever scaled


def changes_between(base: Mapping[str, Any], trained: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the base's language model that must change for it to compute as in training, in its spelling.

    A field that only one of them has is a default that a release wrote out.
    """
    before, after = Config(base).fields, Config(trained).fields
    if before.get("hidden_size") != after.get("hidden_size"):  # it is another model's config
        return {}
    changes = {
        name: value
        for name, value in after.items()
        if None not in (value, before.get(name)) and value != before[name] and not _WITHOUT_EFFECT.fullmatch(name)
    }
    has_no_switch = "use_sliding_window" not in before and "use_sliding_window" not in after
    if has_no_switch and before.get("sliding_window") and after.get("sliding_window", True) is None:
        changes["sliding_window"] = None
    old, new = _rope(before), _rope(after)
    if any(old[name] != new[name] for name in old.keys() & new.keys()):
        changes |= _spelled_as(before, new)
        changes |= {name: after[name] for name in ["max_position_embeddings"] if name in after}
    return changes


def apply_changes(config: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Put the changes into the config of the language model."""
    (config["text_config"] if Config(config).multimodal else config).update(changes)


def _rope(fields: Mapping[str, Any]) -> dict[str, Any]:
    listed = fields.get("rope_scaling") or fields.get("rope_parameters")
    rope = listed if isinstance(listed, dict) else {}
    rope = rope[_SCALED_LAYERS] if isinstance(rope.get(_SCALED_LAYERS), dict) else rope
    kind = str(rope.get("rope_type") or rope.get("type") or "default")
    found = {"rope_theta": fields.get("rope_theta"), **rope, "rope_type": _ROPE_TYPES.get(kind, kind), "type": None}
    return {name: value for name, value in found.items() if value is not None}


def _spelled_as(fields: Mapping[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    parameters = fields.get("rope_parameters")
    if isinstance(parameters, dict):
        return {"rope_parameters": parameters | {_SCALED_LAYERS: rope} if _SCALED_LAYERS in parameters else rope}
    theta = {"rope_theta": rope.pop("rope_theta")} if "rope_theta" in rope else {}
    return {"rope_scaling": None if rope == {"rope_type": "default"} else rope, **theta}
