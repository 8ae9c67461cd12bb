"""A model's config.json: reading it with checks, how it is quantised, and what a trainer has changed in it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..common import limits
from ..common.errors import BaseModelError, LimitError, LoraBridgeError
from ..common.messages import option


class Config:
    """The language model's fields, which a multimodal model keeps under `text_config`. Null counts as absent."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        text = document.get("text_config")
        self.document = document
        self.multimodal = isinstance(text, dict)
        self.fields: Mapping[str, Any] = text if isinstance(text, dict) else document

    def overridden(self, fields: Mapping[str, Any]) -> Config:
        """The config with other values for some fields, as one layer may have."""
        return Config({**self.fields, **fields})

    def integer(self, *names: str, default: int | None = None, least: int = 1, most: int = limits.SIZE) -> int:
        """A whole number that goes by any of these names."""
        given = [(name, self.fields[name]) for name in names if self.fields.get(name) is not None]
        if not given and default is not None:
            return default
        if not given:
            raise BaseModelError(
                f"the model config has no {' or '.join(names)}", f"Pass the full config as {option('model')}."
            )
        name, value = given[0]
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise self.invalid(name, f"a whole number from {least} to {most}")
        if any(other != value for _, other in given):
            raise self.invalid(name, f"the same as {given[-1][0]}")
        return int(value)

    def boolean(self, name: str, default: bool = False) -> bool:
        """A field that is true or false."""
        value = self.document.get(name, self.fields.get(name))
        if value is not None and not isinstance(value, bool):
            raise self.invalid(name, "true or false")
        return default if value is None else value

    def sequence(self, name: str, kind: type) -> list[Any] | None:
        """A list of values of one kind, if the field is there."""
        value = self.fields.get(name)
        if value is not None and not (isinstance(value, list) and all(type(item) is kind for item in value)):
            raise self.invalid(name, f"a list of {kind.__name__}")
        return value

    def full_attention(self, layer: int, other: str, interval: int) -> bool:
        """Whether this layer of a hybrid model has full attention, and not the `other` kind."""
        kinds = self.sequence("layer_types", str)
        if kinds is None:
            return (layer + 1) % self.integer("full_attention_interval", default=interval) == 0
        if len(kinds) != self.layers or kinds[layer] not in ("full_attention", other):
            raise self.invalid("layer_types", f"full_attention or {other} for each of the {self.layers} layers")
        return bool(kinds[layer] == "full_attention")

    def invalid(self, name: str, expected: str) -> LoraBridgeError:
        """The error for a field with a wrong value."""
        value = self.fields.get(name, self.document.get(name))
        return BaseModelError(
            f"the model config's {name} is {value!r}, but must be {expected}", f"Check {option('model')}."
        )

    @property
    def layers(self) -> int:
        """How many the model has."""
        return self.integer("num_hidden_layers", most=limits.LAYERS)

    @property
    def hidden(self) -> int:
        """The size of the residual stream."""
        return self.integer("hidden_size")

    @property
    def heads(self) -> int:
        """How many attention heads a layer has."""
        return self.integer("num_attention_heads")

    @property
    def experts(self) -> int:
        """How many routed experts a sparse layer has."""
        count = self.integer("num_experts", "num_local_experts", "n_routed_experts", most=limits.EXPERTS)
        require_few_enough_experts(self.layers, count)
        return count

    def tower(self, name: str) -> Config | None:
        """The config of a vision or audio tower, if the model's config describes that."""
        fields = self.document.get(name)
        return Config(fields) if self.multimodal and isinstance(fields, dict) and fields else None


def require_few_enough_experts(layers: int, experts: int) -> None:
    """Raise if a model with so many is past the limit."""
    if experts * layers > limits.EXPERTS_IN_ALL:
        problem = f"{layers} layers of {experts} experts are more than the limit of {limits.EXPERTS_IN_ALL:,}"
        raise LimitError(problem, f"Check {option('model')}.")


_IMPLIED_METHODS = {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes", "quant_algo": "modelopt"}


def quantisation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Its `quantization_config`, which is empty for a plain model."""
    text = config.get("text_config")
    settings = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    return settings if isinstance(settings, dict) else {"quant_method": settings} if settings else {}


def quantisation_method(config: Mapping[str, Any]) -> str | None:
    """Such as `fp8` or `mxfp4`, and None for a plain model."""
    if not (settings := quantisation_settings(config)):
        return None
    implied = next((method for field, method in _IMPLIED_METHODS.items() if field in settings), "an unnamed method")
    method = settings.get("quant_method", implied)
    return str(getattr(method, "value", method))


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
