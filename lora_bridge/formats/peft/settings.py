"""adapter_config.json, read with checks. Null counts as absent."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from ...adapter import Extra
from ...base import limits
from ...base.errors import LoraBridgeError
from ..options import is_scale
from .patterns import Patterns, suffixes

# Fields that make an adapter compute something other than `scale · B · A`.
_VARIANTS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
}
_INIT_FIELDS = ("init_lora_weights", "loftq_config", "corda_config", "lora_ga_config")
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora", "true", "false")


def _is_rank(value: Any) -> bool:
    return type(value) in (int, float) and 1 <= value <= limits.RANK and value == int(value)


def parse_version(stamp: object) -> tuple[int, int, int] | None:
    """`0.18.2.dev0@1a2b3c` is (0, 18, 2)."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", stamp.strip()) if isinstance(stamp, str) else None
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


class Settings:
    def __init__(self, document: Mapping[str, Any], alpha: float | None = None, *, zero_alpha: bool = False) -> None:
        """`alpha` takes the place of the config's. `zero_alpha` allows one that cancels the adapter, as PEFT does."""

        def is_alpha(value: Any) -> bool:
            return is_scale(value) or (zero_alpha and value == 0)

        self.fields = {key: value for key, value in document.items() if value is not None}
        if alpha is not None:
            self.fields["lora_alpha"] = alpha
        kind = self.fields.get("peft_type", "LORA")
        if str(getattr(kind, "value", kind)).upper() != "LORA":
            raise LoraBridgeError(f"the adapter's peft_type is {kind!r}", "Only LORA adapters can be converted.")
        if self.fields.get("layer_replication"):
            advice = "Merge it with PEFT, which saves the deeper model."
            raise LoraBridgeError("the adapter uses layer_replication, and so has other layers than its base", advice)
        self.rank = int(self._checked("r", _is_rank, f"a whole number from 1 to {limits.RANK}"))
        self.alpha: float = self._checked("lora_alpha", is_alpha, "a number other than 0 (or pass --source-alpha)")
        self.rslora: bool = self._checked("use_rslora", lambda value: value in (True, False), "true or false", False)
        self.ranks = self._table("rank_pattern", _is_rank, "ranks")
        self.alphas = self._table("alpha_pattern", is_alpha, "numbers other than 0")
        self._rank_patterns = Patterns("rank_pattern", self.ranks)
        self._alpha_patterns = Patterns("alpha_pattern", self.alphas)
        self.parameters = self._names("target_parameters")
        self.modules = self._names("target_modules")
        self.saved_modules = self._names("modules_to_save")

    @property
    def patterned(self) -> bool:
        return bool(self.ranks or self.alphas)

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """For a module's or a parameter's full name."""
        rank_key, alpha_key = self._rank_patterns.first(name), self._alpha_patterns.first(name)
        rank = self.rank if rank_key is None else int(self.ranks[rank_key])
        alpha = self.alpha if alpha_key is None else self.alphas[alpha_key]
        return rank, alpha / (math.sqrt(rank) if self.rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return not self.parameters.isdisjoint(suffixes(name))

    def targets_module(self, name: str) -> bool:
        """Whether PEFT would put an adapter on this module."""
        if self._listed("exclude_modules", name):
            return False
        if any(f".{saved}." in f".{name}." for saved in self.saved_modules):
            return False
        if self.fields.get("target_modules") == "all-linear" or name in self.modules:
            return True
        return self._listed("target_modules", name) and self._in_chosen_layer(name)

    def _in_chosen_layer(self, name: str) -> bool:
        layers, containers = self.fields.get("layers_to_transform", []), self.fields.get("layers_pattern") or "layers"
        if layers == []:
            return True
        layer = re.search(r"(?<![^.])layers\.(\d+)\.", name)
        named = "layers" in (containers if type(containers) is list else [containers])
        return layer is not None and named and int(layer[1]) in (layers if type(layers) is list else [layers])

    def variants(self) -> list[Extra]:
        """Settings under which the pairs alone are not the adapter."""
        found = [
            Extra(f"the setting {field}", kind, None, {field: self.fields[field]})
            for field, kind in _VARIANTS.items()
            if self.fields.get(field)
        ]
        init = self.fields.get("init_lora_weights", True)
        if str(init).lower() not in _INITS_THAT_KEEP_THE_BASE:
            advice = "Save it from PEFT with path_initial_model_for_weight_conversion, which gives a plain LoRA."
            kind = "an initialisation that changes the base weights (like PiSSA)"
            own = {field: self.fields[field] for field in _INIT_FIELDS if field in self.fields}
            found.append(Extra(f"init_lora_weights={init}", kind, None, own, advice=advice))
        return found

    @cached_property
    def _matchers(self) -> dict[str, Patterns | frozenset[str]]:
        return {
            field: Patterns(field, [value], whole=True) if isinstance(value, str) else self._names(field)
            for field in ("target_modules", "exclude_modules")
            for value in [self.fields.get(field)]
        }

    def _listed(self, field: str, name: str) -> bool:
        matcher = self._matchers[field]
        return (
            matcher.first(name) is not None if isinstance(matcher, Patterns) else not matcher.isdisjoint(suffixes(name))
        )

    def _names(self, field: str) -> frozenset[str]:
        def valid(value: Any) -> bool:
            return isinstance(value, str | list | set | tuple) and all(isinstance(item, str) for item in value)

        names = self._checked(field, valid, "a list of names", ())
        return frozenset([names] if isinstance(names, str) else names)

    def _table(self, field: str, valid: Callable[[Any], bool], values: str) -> dict[str, float]:
        def all_valid(table: Any) -> bool:
            return isinstance(table, dict) and all(isinstance(k, str) and valid(v) for k, v in table.items())

        return dict(self._checked(field, all_valid, f"a table of {values}", {}))

    def _checked(self, field: str, valid: Callable[[Any], bool], expected: str, default: Any = None) -> Any:
        value = self.fields.get(field, default)
        if not valid(value):
            found = "missing" if value is None else repr(value)
            raise LoraBridgeError(
                f"{field} in the adapter's config is {found}, but must be {expected}",
                "Set the value that training used: it is never guessed.",
            )
        return value
