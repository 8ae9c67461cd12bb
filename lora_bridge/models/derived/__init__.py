"""The spec of a model type that has no hand-written family: an inventory of names and shapes, plus rules."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ...common import limits
from ...common.spelling import option
from ...common.versions import parse_version
from ...errors import LoraBridgeError
from ..config import Config, require_few_enough_experts
from ..families import FAMILIES
from ..spec import ModelSpec
from . import from_headers
from .assembling import assemble
from .cache import cached
from .inventory import Inventory, Shape

_LIMITS = {
    re.compile(r"(num|n)_\w*(layers?|blocks)|(\w+_)?depth|(en|de)coder_layers"): limits.LAYERS,
    re.compile(r"(\w+_)?(num|n)_\w*experts"): limits.EXPERTS,
    re.compile(r"(hidden|intermediate|moe_intermediate|vocab)_size|head_dim|n_embd|d_model|\w*_heads?"): limits.SIZE,
}


class _Derived(msgspec.Struct):
    """What transformers makes of a config: the type that it takes it for, and the inventory unless we have a family."""

    model_type: str | None = None
    inventory: Inventory | None = None


def spec_of(document: Mapping[str, Any], shapes: Callable[[], Mapping[str, Shape]] = dict) -> ModelSpec:
    """The spec of the model with this config.json. `shapes` gives those of its checkpoint's tensors, if there is one.

    A hand-written family comes first, then transformers' own model, and last the checkpoint.
    """
    family = document.get("model_type")
    if not isinstance(family, str):
        raise LoraBridgeError(f"the model config's model_type is {family!r}", f"Check {option('model')}.")
    if family in FAMILIES:
        return FAMILIES[family](Config(document))
    _require_within_limits(document)
    installed = importlib.metadata.version("transformers")
    # Before 5, transformers has other modules for experts, and declares nothing of them.
    can_derive = (parse_version(installed) or (5,)) >= (5,)
    derived = cached(document, _Derived, lambda: _derive(document)) if can_derive else _Derived()
    if derived.inventory:
        return assemble(derived.inventory, {**document, "model_type": derived.model_type}, "transformers")
    if derived.model_type:
        return spec_of({**document, "model_type": derived.model_type})
    if found := shapes():
        return assemble(from_headers.inventory_of(found, document), document, "checkpoint")
    problem = f"transformers {installed} has no model type {family!r}"
    if not can_derive:
        problem = f"a {family} model needs transformers 5, and {installed} is installed"
    elif (parse_version(saved := document.get("transformers_version")) or ()) > (parse_version(installed) or ()):
        problem += f": the config is from {saved}, which is newer"
    advice = f"Upgrade transformers, or give {option('model')} a folder that has the base's safetensors files."
    raise LoraBridgeError(problem, advice)


def _derive(document: Mapping[str, Any]) -> _Derived:
    from . import building, from_transformers

    model_type = building.known_type(document)
    if model_type is None or model_type in FAMILIES:
        return _Derived(model_type)
    return _Derived(model_type, from_transformers.inventory_of(building.build({**document, "model_type": model_type})))


def _require_within_limits(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            _require_within_limits(value)
        for pattern, most in _LIMITS.items() if isinstance(value, int | float) else ():
            if value > most and pattern.fullmatch(str(name)):
                raise Config(fields).invalid(name, f"at most {most}")
    config = Config(fields)
    counts = [config.fields.get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts")]
    if isinstance(layers := config.fields.get("num_hidden_layers"), int):
        require_few_enough_experts(layers, max(count if isinstance(count, int) else 0 for count in counts))
