"""The spec of a model type that has no hand-written family: an inventory of names and shapes, plus rules."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Callable, Mapping
from typing import Any

from ...common import limits
from ...common.errors import BaseModelError
from ...common.messages import option
from ...common.versions import parse_version
from ..config import Config, require_few_enough_experts
from ..families import FAMILIES
from ..spec import ModelSpec
from .asking import derive
from .assembling import assemble
from .inventory import Derived, Shape, inventory_of_headers

_LIMITS = {
    re.compile(r"(num|n)_\w*(layers?|blocks)|(\w+_)?depth|(en|de)coder_layers"): limits.LAYERS,
    re.compile(r"(\w+_)?(num|n)_\w*experts"): limits.EXPERTS,
    re.compile(r"(hidden|intermediate|moe_intermediate|vocab)_size|head_dim|n_embd|d_model|\w*_heads?"): limits.SIZE,
}


def spec_of(document: Mapping[str, Any], shapes: Callable[[], Mapping[str, Shape]] = dict) -> ModelSpec:
    """The spec of the model with this config.json. `shapes` gives those of its checkpoint's tensors, if there is one.

    A hand-written family comes first, then transformers' own model, and last the checkpoint.
    """
    family = document.get("model_type")
    if not isinstance(family, str):
        raise BaseModelError(f"the model config's model_type is {family!r}", f"Check {option('model')}.")
    if family in FAMILIES:
        return FAMILIES[family](Config(document))
    _require_within_limits(document)
    installed = importlib.metadata.version("transformers")
    # Before 5, transformers has other modules for experts, and declares nothing of them.
    can_derive = (parse_version(installed) or (5,)) >= (5,)
    derived = derive(document) if can_derive else Derived()
    if derived.inventory:
        return assemble(derived.inventory, {**document, "model_type": derived.model_type}, "transformers")
    if derived.model_type:
        return spec_of({**document, "model_type": derived.model_type})
    if found := shapes():
        return assemble(inventory_of_headers(found, document), document, "checkpoint")
    problem = f"transformers {installed} has no model type {family!r}"
    if not can_derive:
        problem = f"a {family} model needs transformers 5, and {installed} is installed"
    elif (parse_version(saved := document.get("transformers_version")) or ()) > (parse_version(installed) or ()):
        problem += f": the config is from {saved}, which is newer"
    advice = f"Upgrade transformers, or give {option('model')} a folder that has the base's safetensors files."
    raise BaseModelError(problem, advice)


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
