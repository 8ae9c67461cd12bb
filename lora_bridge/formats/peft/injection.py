"""Where PEFT 0.22 puts adapters on transformers 5, and at which rank and scale. Its config alone decides that."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...spec import ModelSpec
from ..options import is_scale
from .patterns import suffixes
from .settings import Settings

DEFAULT_ALPHA = 8
# The families whose q_proj and v_proj it adapts if target_modules is absent.
_DEFAULT_TARGETS = ("gemma4", "llama", "llama4", "mistral", "mixtral", "qwen2", "qwen3")
_LINEAR_ROUTERS = ("gemma4", "gemma4_text", "llama4", "llama4_text")


@dataclass
class Injection:
    """Names are full ones. A parameter of a router or a linear module goes by its module's name."""

    scalings: dict[str, tuple[int, float]] = field(default_factory=dict)  # rank and scale
    modules: Collection[str] = ()  # all that the language model has, adapted or not
    adapts_parameters: bool = False
    refusals: list[str] = field(default_factory=list)


class _Model:
    """The names by which PEFT finds things in a model."""

    def __init__(self, spec: ModelSpec, tower_modules: Collection[str]) -> None:
        self.adaptable, self.parameters = set(tower_modules), dict[str, str]()
        self.linears, self.others = set(tower_modules), {f"{spec.body_prefix}norm"}
        for site in spec.sites:
            for name in (spec.full_name(site, leaf) for leaf in site.modules):
                self.parameters[name if site.experts else f"{name}.weight"] = name
                self.others.update(_parents(name))
                if site.role == "router" and spec.family not in _LINEAR_ROUTERS:
                    self.others.add(name)
                elif not site.experts:
                    self.adaptable.add(name)
                    self.linears.update([name] if site.layer is not None else [])
        for layer in range(spec.layers):
            self.others.update(f"{spec.body_prefix}layers.{layer}.{n}_layernorm" for n in ("input", "post_attention"))
        self.modules = self.adaptable | self.others


def inject(spec: ModelSpec, config: Mapping[str, Any], tower_modules: Collection[str]) -> Injection:
    """`tower_modules` are those outside the language model that the adapter has tensors for."""
    alpha = config.get("lora_alpha", DEFAULT_ALPHA)
    fields = {**config, "lora_alpha": alpha if is_scale(alpha) else 0}
    model, injection = _Model(spec, tower_modules), Injection()
    targets = fields.get("target_modules")
    all_linear = isinstance(targets, str) and targets.lower() == "all-linear"
    if spec.experts and spec.storage.separate_in_v4:
        fields |= _for_fused_experts(spec, model, Settings(fields, zero_alpha=True), all_linear, injection)
    elif nulls := [field for field in ("rank_pattern", "alpha_pattern") if config.get(field, {}) is None]:
        injection.refusals.append(f"its {nulls[0]} is null")
    elif all_linear:
        fields["target_modules"] = model.linears
    elif targets is None and spec.family in _DEFAULT_TARGETS:
        fields["target_modules"] = ["q_proj", "v_proj"]
    settings = Settings(fields, zero_alpha=True)
    modules = {name for name in model.modules if settings.targets_module(name)}
    parameters = {name for name in model.parameters if settings.targets_parameter(name)}
    injection.modules, injection.adapts_parameters = model.modules, bool(parameters)
    if not modules and not parameters:
        injection.refusals.append("it targets nothing in this model")
    if unsupported := modules - model.adaptable:
        injection.refusals.append(f"it targets {min(unsupported)}, which is no linear module")
    if twice := modules & {model.parameters[name] for name in parameters}:
        injection.refusals.append(f"it targets {min(twice)} both as a module and as a parameter")
    for name in modules | parameters:
        injection.scalings[model.parameters.get(name, name)] = settings.rank_and_scale(name)
    return injection


def _parents(name: str) -> Iterator[str]:
    return (name[: dot.start()] for dot in re.finditer(r"\.", name))


def _for_fused_experts(
    spec: ModelSpec, model: _Model, settings: Settings, all_linear: bool, injection: Injection
) -> dict[str, Any]:
    """The fields that PEFT rewrites, on the belief that the config is from when each expert was a module."""
    gate, up, down = (spec.legacy_names.get(f"{part}_proj", f"{part}_proj") for part in ("gate", "up", "down"))
    fused_names = {"gate": "gate.weight", gate: "gate_up_proj", up: "gate_up_proj", down: "down_proj"}
    targets: Collection[str] = settings.modules
    if all_linear:
        targets = {name.rpartition(".")[2] for name in model.linears} | fused_names.keys()
    elif isinstance(settings.fields.get("target_modules"), str):
        stacked = [name.rpartition(".") for name in model.parameters if not name.endswith(".weight")]
        former = [f"{parent}.{old}" for parent, _, leaf in stacked for old, new in fused_names.items() if new == leaf]
        names = (*model.modules, *model.parameters, *former)
        targets = {name.rpartition(".")[2] for name in names if settings.targets_module(name)}
    unwrapped = {
        ending
        for name, module in model.parameters.items()
        if module not in model.adaptable
        for ending in suffixes(name)
    }
    modules, parameters, fused = set[str](), set(settings.parameters), set[str]()
    for target in targets:
        leaf = target.rpartition(".")[2]
        if leaf not in fused_names:
            modules.add(target)
            continue
        parameter = fused_names[leaf].join(target.rsplit(leaf))
        alone = Settings(settings.fields | {"target_modules": [target]}, zero_alpha=True)
        matched = {name for name in model.modules if name.endswith(target) and alone.targets_module(name)}
        if matched and matched <= model.adaptable:
            modules.add(target)
            if parameter not in unwrapped:
                continue
        parameters.add(parameter)
        fused.add(leaf)
    rewritten: dict[str, Any] = {"target_modules": modules, "target_parameters": parameters}
    if (gate in fused) != (up in fused):
        injection.refusals.append(f"it targets one of {gate} and {up}, which this model fuses")
    elif gate in fused:
        rewritten["rank_pattern"] = settings.ranks | {r".*\.gate_up_proj": 2 * settings.rank}
        rewritten["alpha_pattern"] = settings.alphas | {r".*\.gate_up_proj": 2 * settings.alpha}
    return rewritten
