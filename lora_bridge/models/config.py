"""A model's config.json, read with checks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..common import limits
from ..common.spelling import option
from ..errors import LoraBridgeError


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
            raise LoraBridgeError(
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
        return LoraBridgeError(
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
        raise LoraBridgeError(problem, f"Check {option('model')}.")
