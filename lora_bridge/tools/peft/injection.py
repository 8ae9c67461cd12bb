"""Which class PEFT 0.22 wraps on transformers 5, where it puts adapters, and at which rank and scale.

Its config alone decides where. Its keys are those of the class that it wrapped: on any other, it finds none of them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...adapter.adapter import Adapter, edits_of
from ...architectures.names import Prefixes
from ...architectures.parameters import modules_of
from ...architectures.site import EMBEDDINGS, Role
from ...architectures.spec import ModelSpec
from ...common.errors import TargetError
from ...common.messages import option
from ...conversion.options import ModelClass, is_alpha
from ...pairs.model_types import PeftFacts
from ...pairs.names import FUSED_GATE_AND_UP, PREFIX, in_model, renamed_targets
from ...pairs.settings import PeftSettings, Scaling, suffixes


def wrapped_spec(adapter: Adapter, asked: ModelClass | None = None) -> ModelSpec:
    """The spec of the class that is asked for, or else that PEFT wrapped, or else that the model's config names."""
    specs = _specs_by_class(adapter)
    if asked and asked not in specs:
        problem = f"this {adapter.spec.family} model has no {asked} class with all the modules that the adapter changes"
        raise TargetError(problem, f"Give {option('model_class')} {' or '.join(specs)}.")
    if asked:
        return specs[asked]
    fitting = [spec for spec in specs.values() if adapter.format == "peft" and has_prefix_of(spec, adapter)]
    if fitting and (adapter.stored.saved_by_peft or fitting[0] is adapter.spec):
        return fitting[0]
    is_headless = adapter.config.get("task_type") == "FEATURE_EXTRACTION"
    return specs.get("headless", adapter.spec) if is_headless else adapter.spec


def _specs_by_class(adapter: Adapter) -> dict[ModelClass, ModelSpec]:
    """Those that have every module which the adapter changes, the config's own first."""
    spec = adapter.spec
    specs: dict[ModelClass, ModelSpec] = {"multimodal" if spec.multimodal else "text": spec}
    sites = [*adapter.pieces, *(edit.module.site for edit in edits_of(adapter) if edit.module)]
    if spec.multimodal and not any(site.tower for site in sites):
        specs["text"] = replace(spec, prefixes=Prefixes())
    if not any(site.role is Role.HEAD for site in adapter.pieces):
        specs["headless"] = replace(spec, prefixes=spec.prefixes.headless)
    return specs


def has_prefix_of(spec: ModelSpec, adapter: Adapter) -> bool:
    """Whether the source's keys are that class's. Those without PEFT's own prefix say nothing against it."""
    return all(
        in_model(piece.name).startswith(f"{spec.prefixes.body}{site.path.partition('.')[0]}.")
        for site, piece in adapter.each_piece()
        if site.layer is not None and PREFIX in piece.name
    )


def class_name(spec: ModelSpec) -> str:
    """What messages call the model's class."""
    if spec.prefixes.is_headless:
        return "AutoModel"
    is_whole = spec.multimodal and spec.prefixes.body != Prefixes().body
    return "the multimodal class" if is_whole else "the causal language model's class"


_DEFAULT_ALPHA = 8


@dataclass
class Injection:
    """What PEFT makes of a config and a model. Names are full ones.

    Attributes:
        scalings: Of each adapter that it makes. One on the weight of a router or a linear goes by that module's name.
        modules: All that the model has, adapted or not.
        adapts_parameters: Some of those adapters are on parameters.
        refusals: Why it raises an error.
    """

    scalings: dict[str, Scaling] = field(default_factory=dict)
    modules: Collection[str] = ()
    adapts_parameters: bool = False
    refusals: list[str] = field(default_factory=list)


class _Model:
    """The names by which PEFT finds things in a model.

    Attributes:
        modules: All of them.
        adaptable: The modules that it can wrap.
        linears: Those that "all-linear" means.
        parameters: The weights that it can wrap, each with the name that `Injection.scalings` has for it.
    """

    def __init__(self, spec: ModelSpec, facts: PeftFacts) -> None:
        self.adaptable, self.linears = set[str](), set[str]()
        self.modules, self.parameters = modules_of(spec), dict[str, str]()
        for site in spec.sites:
            for name in (spec.names.name(site, leaf) for leaf in site.modules):
                if site.experts:
                    self.parameters[name] = name
                    continue
                self.parameters[f"{name}.weight"] = name
                if site.role is not Role.ROUTER or facts.linear_router:
                    self.adaptable.add(name)
                    if not (site.is_embedding or site.kernel or site.role is Role.HEAD):
                        self.linears.add(name)


def inject(spec: ModelSpec, facts: PeftFacts, config: Mapping[str, Any]) -> Injection:
    """What PEFT wraps for this config."""
    alpha = config.get("lora_alpha", _DEFAULT_ALPHA)
    fields = {**config, "lora_alpha": alpha if is_alpha(alpha) else 0}
    model, injection = _Model(spec, facts), Injection()
    targets = fields.get("target_modules")
    all_linear = isinstance(targets, str) and targets.lower() == "all-linear"
    is_rewritten = bool(spec.experts and facts.rewrites_targets)
    if is_rewritten and isinstance(targets, str) and not all_linear:
        is_rewritten = bool(_leaves_matched(spec, model, fields))
    if is_rewritten:
        fields |= _for_fused_experts(spec, model, PeftSettings(fields, zero_alpha=True), all_linear, injection)
    elif nulls := [field for field in ("rank_pattern", "alpha_pattern") if config.get(field, {}) is None]:
        injection.refusals.append(f"its {nulls[0]} is null")
    elif all_linear:
        fields["target_modules"] = model.linears
    elif targets is None and facts.default_targets:
        fields["target_modules"] = facts.default_targets
    settings = PeftSettings(fields, zero_alpha=True)
    modules = {name for name in model.modules if settings.targets_module(name)}
    tied = {spec.names.name(site, site.leaf) for site in spec.sites if site.role in EMBEDDINGS and spec.tied}
    if config.get("ensure_weight_tying") and modules & tied:
        modules |= tied
    parameters = {name for name in model.parameters if settings.targets_parameter(name)}
    injection.modules, injection.adapts_parameters = model.modules, bool(parameters)
    if not modules and not parameters:
        injection.refusals.append("it targets nothing in this model")
    if unsupported := modules - model.adaptable:
        injection.refusals.append(f"it targets {min(unsupported)}, which is no linear module")
    if refused := {name for name in modules if name.rpartition(".")[2] in facts.refuses}:
        injection.refusals.append(f"it targets {min(refused)}, which this model's kernels would bypass")
    if twice := modules & {model.parameters[name] for name in parameters}:
        injection.refusals.append(f"it targets {min(twice)} both as a module and as a parameter")
    for name in modules | parameters:
        injection.scalings[model.parameters.get(name, name)] = settings.rank_and_scale(name)
    return injection


def _leaves_matched(spec: ModelSpec, model: _Model, fields: Mapping[str, Any]) -> set[str]:
    """The list that PEFT makes of a pattern. If it is empty, PEFT rewrites nothing."""
    settings, fused_names = PeftSettings(fields, zero_alpha=True), renamed_targets(spec)
    stacked = [name.rpartition(".") for name in model.parameters if not name.endswith(".weight")]
    former = [f"{parent}.{old}" for parent, _, leaf in stacked for old, new in fused_names.items() if new == leaf]
    names = (*model.modules, *model.parameters, *former)
    return {name.rpartition(".")[2] for name in names if settings.targets_module(name)}


def _for_fused_experts(
    spec: ModelSpec, model: _Model, settings: PeftSettings, all_linear: bool, injection: Injection
) -> dict[str, Any]:
    """The fields that PEFT rewrites, on the belief that the config is from when each expert was a module."""
    fused_names = renamed_targets(spec)
    gate, up = (old for old, new in fused_names.items() if new == FUSED_GATE_AND_UP)
    targets: Collection[str] = settings.modules
    if all_linear:
        targets = {name.rpartition(".")[2] for name in model.linears} | fused_names.keys()
    elif isinstance(settings.fields.get("target_modules"), str):
        targets = _leaves_matched(spec, model, settings.fields)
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
        parameter = target.replace(leaf, fused_names[leaf])
        alone = PeftSettings(settings.fields | {"target_modules": [target]}, zero_alpha=True)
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
        rewritten["rank_pattern"] = settings.ranks | {rf".*\.{FUSED_GATE_AND_UP}": 2 * settings.rank}
        rewritten["alpha_pattern"] = settings.alphas | {rf".*\.{FUSED_GATE_AND_UP}": 2 * settings.alpha}
    return rewritten
