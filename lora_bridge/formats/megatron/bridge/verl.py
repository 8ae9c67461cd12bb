"""Bridge's checkpoint for verl's Megatron engine, with the overrides that make verl build the same LoRA."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Any

from ....adapter import Adapter
from ....common import shell
from ....common.versions import installed_version
from ....conversion.options import WriteOptions
from ....conversion.plan import Plan
from ....storage.file_kinds import VERL_OVERRIDES
from .recipe import Recipe, recipe_for, trainer
from .releases import PACKAGE
from .write import ITERATION, plan_checkpoint

PINNED_BRIDGE = "0.5.2"  # by verl 0.9
_MODEL, _ENGINE = "actor_rollout_ref.model", "actor_rollout_ref.actor.megatron"
_SIZES = {
    "tp": "tensor_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


def with_its_bridge(options: WriteOptions) -> WriteOptions:
    """The options, naming the release that the user does, or the one beside an installed verl, or the pinned one."""
    installed = installed_version(PACKAGE) if installed_version("verl") else None
    return options | {"bridge_version": options.get("bridge_version") or installed or PINNED_BRIDGE}


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """The checkpoint, and the words to add to verl's command."""
    options = with_its_bridge(options)
    recipe = recipe_for(adapter, options, trainer(options).holds(adapter))
    overrides = partial(_overrides, recipe, options)
    return replace(plan_checkpoint(recipe, options), next_step=overrides, next_step_file=VERL_OVERRIDES)


def _overrides(recipe: Recipe, options: WriteOptions, path: str) -> str:
    """verl's loader asks only for the modules that these build, and passes over the rest in silence."""
    lora = {"type": recipe.choice.type, "rank": recipe.choice.dim, **recipe.lora, "adapter_path": f"{path}/{ITERATION}"}
    del lora["dim"]
    settings: dict[str, Any] = {f"{_MODEL}.path": recipe.new_base} if recipe.new_base else {}
    settings |= {f"{_MODEL}.lora.{name}": value for name, value in lora.items()}
    model = {field: size for keyword, field in _SIZES.items() if (size := options.get(keyword))}
    if recipe.mixing_site:  # verl has sequence parallelism on
        model[_SIZES["tp"]] = 1
    for name, value in (model | dict(recipe.model)).items():
        settings[
            f"{_ENGINE}.{name}" if name in _SIZES.values() else f"{_ENGINE}.override_transformer_config.{name}"
        ] = value
    # With ++, Hydra takes a key whether or not the config has it.
    return " \\\n".join(shell.shell_word(f"++{name}={_for_hydra(value)}") for name, value in settings.items())


def _for_hydra(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_for_hydra, value))}]"
    if not isinstance(value, str):
        return repr(value)
    text = re.sub(r"(\\*)(\$\{)", r"\1\1\\\2", value)  # or OmegaConf would fill it in
    return '"' + re.sub(r'(\\*)("|\Z)', lambda end: 2 * end[1] + ('\\"' if end[2] else ""), text) + '"'
