"""Writing for PEFT: every module keeps its own rank and scale."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ...adapter.adapter import Adapter
from ...adapter.extras import ExtraKind, ExtraTensor
from ...architectures.config import quantisation_method
from ...architectures.derived import spec_of
from ...architectures.names import for_each_expert
from ...architectures.parameters import full_name, modules_of
from ...architectures.site import Role, Site
from ...architectures.spec import ModelSpec
from ...common.errors import FindingKind, Findings, LoraBridgeError, TargetError
from ...common.messages import operation, option
from ...common.versions import Version, installed_transformers, installed_version, parse_version
from ...conversion import marker
from ...conversion.options import WriteOptions
from ...conversion.plan import Plan
from ...conversion.slots import Slot, alpha_of, at_one_rank, least_rank, slots_of
from ...pairs.fused import CURRENT, CURRENT_VERSION, orientation_of
from ...pairs.model_types import facts_of, is_misnamed, keeps_stored_name
from ...pairs.names import INNER, PREFIX, ambiguous_targets
from ...pairs.old_writers import SCALES_EMBEDDING_PAIRS, embedding_scale
from ...pairs.outputs import as_fused, as_pairs, copies_of, nested_slots, plain_config
from ...pairs.settings import suffixes
from .injection import class_name, has_prefix_of, inject, wrapped_spec

_TIED_BY_THE_FLAG = ("modules_to_save", "trainable_token_indices")


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """What the PEFT and transformers that the options name would have saved, or else those that are installed."""
    if options.get("transformers_version") is None and (kept := _with_experts_apart(adapter, options)):
        return kept
    can_be_4 = adapter.spec.source != "transformers"
    return _plan_for(
        adapter, options, options.get("transformers_version") or (installed_transformers() if can_be_4 else 5)
    )


def _with_experts_apart(adapter: Adapter, options: WriteOptions) -> Plan | None:
    """If PEFT saved a module for each expert on transformers 4, the same again, provided that it loads on 5 too."""
    forms = {piece.form for site, piece in adapter.each_piece() if site.experts}
    facts = facts_of(adapter.spec)
    is_from_4 = adapter.stored.saved_by_peft and forms == {"per-expert"} and adapter.spec.storage.separate_in_v4
    if not (is_from_4 and facts and adapter.spec.source == "family" and installed_transformers() == 5):
        return None
    if not all(adapter.has_all_parts_beside(site) for site in adapter.pieces if site.experts):
        return None
    for_4, spec = _plan_for(adapter, options, 4), wrapped_spec(adapter, options.get("model_class"))
    injection, wanted = inject(spec, facts, for_4.config), dict[str, list[Slot]]()
    for slot in for_4.outputs:  # on 5, PEFT fuses gate and up, and their ranks add
        wanted.setdefault(spec.names.name(slot.site, slot.site.leaf if slot.site.experts else slot.leaf), []).append(
            slot
        )
    if injection.refusals or injection.scalings.keys() != wanted.keys():
        return None
    is_alike = all(
        slot.rank * len(slots) == injection.scalings[name].rank
        and math.isclose(slot.scale, injection.scalings[name].scale)
        for name, slots in wanted.items()
        for slot in slots
    )
    return for_4 if is_alike else None


def _plan_for(adapter: Adapter, options: WriteOptions, transformers: int) -> Plan:
    spec, stamp = (
        wrapped_spec(adapter, options.get("model_class")),
        options.get("peft_version") or _default_stamp(transformers),
    )
    version = parse_version(stamp) or CURRENT_VERSION
    orientation = orientation_of(version, spec.storage, transformers)
    if transformers == 4 and spec.source == "transformers":
        problem = f"what transformers 4 makes of a {spec.family} model is not known"
        raise TargetError(problem, f"Drop {option('transformers_version')}, and load it with transformers 5.")
    separate = (transformers == 4 and spec.storage.separate_in_v4) or not spec.storage.fused
    slots = slots_of(adapter, lambda site: site.separate if separate else site.modules, options)
    if options.get("rank") or options.get("alpha"):
        slots = at_one_rank(slots, options).slots
    elif max_error := options.get("max_error"):
        slots = [replace(slot, rank=least_rank(adapter, slot, max_error)) for slot in slots]
    _refuse_what_it_would_lose(adapter, spec, slots, version)
    nested, outputs = nested_slots(slots), {}
    for slot in slots:
        name = spec.names.name(slot.site, slot.leaf, legacy=separate or keeps_stored_name(spec, slot.site, slot.leaf))
        fused = slot.site.experts and not separate
        outputs[slot] = as_fused(slot, name, orientation, slot in nested) if fused else as_pairs(slot, name)
    renamed = adapter.format == "peft" and not has_prefix_of(spec, adapter)
    fuses = any(slot.site.experts for slot in slots) and not separate
    config = config_for(adapter, spec, slots, separate) | {"peft_version": stamp}
    if spec.prefixes.is_headless:  # PEFT's class for any other task calls what only a model with a head has
        config["task_type"] = "FEATURE_EXTRACTION"
    notes = [f"the source's keys were another class's: load the result onto {class_name(spec)}"] if renamed else []
    tensors = [_as_peft_loads(extra, spec, slots) for extra in adapter.extras if isinstance(extra, ExtraTensor)]
    return Plan(
        adapter,
        outputs,
        config | _carried_settings(adapter, options, renamed, fuses),
        marker.make("peft", orientation=orientation, packing="rank-major", row_order="hf"),
        copies=copies_of(tensors),
        notes=notes + quantisation_notes(adapter),
        marks_config=False,  # its stamp says the same
    )


def _default_stamp(transformers: int) -> str:
    """The installed PEFT's, if that runs on this transformers. All from today's orientation on get one stamp."""
    stamp = installed_version("peft") if transformers == installed_transformers() else None
    version = parse_version(stamp)
    if stamp is None or version is None:
        return CURRENT if transformers == 5 else "0.18.1"
    return CURRENT if version >= CURRENT_VERSION else stamp


def card_lines(adapter: Adapter, folder: str) -> list[str]:
    """For a model card."""
    return ["from peft import PeftModel", f"model = PeftModel.from_pretrained(base_model, {folder!r})"]


def forbids_lora_bias(adapter: Adapter) -> bool:
    """Whether it has a module on which PEFT does not take that setting, which holds for all modules or none."""
    return any(site.is_embedding or site.experts or site.role is Role.ROUTER for site in adapter.pieces)


def _refuse_what_it_would_lose(adapter: Adapter, spec: ModelSpec, slots: Sequence[Slot], version: Version) -> None:
    findings, described = Findings(), spec_of(spec.config) if spec.source == "transformers" else spec
    for slot in slots:
        site, name, reason = slot.site, spec.names.name(slot.site, slot.leaf), None
        if is_misnamed(spec, name) and not keeps_stored_name(spec, site, slot.leaf):
            reason = "it takes that key for a checkpoint's, even in its own save, and renames it"
        elif site.tower and not described.names.parse(name):
            reason = "this model's class has no module of that name"
        elif version < SCALES_EMBEDDING_PAIRS and embedding_scale(spec, site) != 1:
            reason = "before 0.18, it leaves out the embedding's scale"
        if reason and "partial-load" not in adapter.allowed:
            findings.add(
                FindingKind.UNSUPPORTED,
                f"PEFT would not apply {slot.name}: {reason}",
                f"Merged weights keep it ({operation('merge')}). To do without what it learnt, pass "
                f"{option('exclude', site.pattern(slot.leaf))}.",
                f"To write it all the same, pass {option('allow', 'partial-load')}.",
                group=site.pattern(slot.leaf),
            )
    for extra in adapter.extras if forbids_lora_bias(adapter) else ():
        if extra.kind is ExtraKind.LORA_BIAS:
            findings.add(
                FindingKind.UNSUPPORTED,
                f"{extra.name} is {extra.kind.value}, which PEFT does not take beside embeddings, routers or experts",
                f"Give {option('model')} the base's weights: then it is added to the base's own bias.",
            )
    findings.raise_any()


def _as_peft_loads(extra: ExtraTensor, spec: ModelSpec, slots: Sequence[Slot]) -> ExtraTensor:
    """PEFT loads any parameter of the base, under the name that it has once its module is wrapped."""
    if extra.kind is not ExtraKind.BASE_WEIGHT:
        return extra
    if extra.module and extra.module.expert is not None:
        problem = f"{extra.name} is {extra.kind.value}, which PEFT cannot load for one expert"
        raise LoraBridgeError(problem, extra.way_out, kind=FindingKind.UNSUPPORTED)
    parent, _, leaf = full_name(spec, extra.tensor).rpartition(".")
    module, experts = spec.names.parse(parent), spec.names.experts_under(parent)
    wrappers = sum(
        slot.site in experts or bool(module and slot.site == module.site and slot.layout.overlaps(module.rows))
        for slot in slots
    )
    return replace(extra, name=f"{PREFIX}{parent}{INNER * wrappers}.{leaf}")


def quantisation_notes(adapter: Adapter) -> list[str]:
    """PEFT adds the experts' update to their parameter, whatever that holds."""
    method = quantisation_method(adapter.spec.config)
    if method in (None, "bitsandbytes") or not adapter.adapts_experts:
        return []
    return [f"PEFT cannot adapt experts that are quantised with {method}: load the base dequantised"]


def _carried_settings(adapter: Adapter, options: WriteOptions, renamed: bool, fuses: bool) -> dict[str, Any]:
    """Extras pass through untouched, which is right only while what they belong to stays as it is."""
    settings: dict[str, Any] = {}
    for extra in adapter.extras:
        what = f"{extra.name} is {extra.kind.value}"
        if extra.kind is ExtraKind.BASE_WEIGHT:
            continue
        depends_on_pairs = extra.exclude is None or extra.kind is ExtraKind.LORA_BIAS
        rescaled = any(map(options.get, ("rank", "alpha", "max_error"))) and extra.kind not in (
            ExtraKind.DORA,
            ExtraKind.DORA_MAGNITUDE,
        )
        if depends_on_pairs and (fuses or rescaled):
            problem = f"{what}, which cannot go with {option('rank')}, {option('alpha')} or fused experts"
            raise TargetError(problem, extra.way_out)
        if isinstance(extra, ExtraTensor) and renamed:
            problem = f"{what}, under a key that PEFT would not load with the rest"
            raise TargetError(problem, "Save the adapter with PEFT's save_pretrained.", extra.way_out)
        for field, value in extra.settings.items():
            settings[field] = sorted({*settings.get(field, ()), *value}) if field == "modules_to_save" else value
    if adapter.config.get("ensure_weight_tying") and any(name in settings for name in _TIED_BY_THE_FLAG):
        settings["ensure_weight_tying"] = True
    return settings


def unheld_edits(adapter: Adapter, options: WriteOptions) -> list[ExtraKind]:
    """At another rank or alpha, the start that PEFT computes for PiSSA would be another."""
    is_rescaled = any(keyword in options for keyword in ("rank", "alpha", "max_error"))
    return [ExtraKind.DECOMPOSING_INIT] * is_rescaled + [ExtraKind.LORA_BIAS] * forbids_lora_bias(adapter)


class _Targets:
    """The names that PEFT matches in a model. With `separate`, each expert is a module of its own."""

    def __init__(self, spec: ModelSpec, separate: bool) -> None:
        self._spec, self._separate = spec, separate
        self._ambiguous = ambiguous_targets(spec, separate)
        self._with_ending: Counter[str] = Counter()
        for site in spec.sites:
            # PEFT also takes the name of an expert's gate or up for the fused experts, so those count too.
            for leaf in site.separate if separate else {**site.separate, **site.modules}:
                self._with_ending.update(ending for name in self.names(site, leaf) for ending in suffixes(name))
        if spec.source != "family":  # a norm or a container may have the same ending as a matrix
            known = {spec.names.name(site, leaf) for site in spec.sites for leaf in site.modules}
            self._with_ending.update(ending for name in modules_of(spec) - known for ending in suffixes(name))

    def is_parameter(self, site: Site) -> bool:
        """Whether PEFT reaches the site through `target_parameters`."""
        return site.role is Role.ROUTER or (bool(site.experts) and not self._separate)

    def names(self, site: Site, leaf: str) -> list[str]:
        """The name of a module or a parameter, or the names of that module in each expert."""
        name = self._spec.names.name(site, leaf, legacy=self._separate)
        if site.experts and self._separate:
            return for_each_expert(name, range(site.experts))
        return [f"{name}.weight" if site.role is Role.ROUTER else name]

    def shortest(self, names: Collection[str]) -> list[str]:
        """For each name, the shortest ending that picks out nothing but these names."""
        if self._spec.multimodal:  # the config may not describe a tower, so only a full name is sure to miss it
            return sorted(names)
        chosen = Counter(ending for name in names for ending in suffixes(name))
        exact = {ending for ending, count in chosen.items() if count == self._with_ending[ending]} - self._ambiguous
        return sorted({next((ending for ending in suffixes(name) if ending in exact), name) for name in names})


def config_for(adapter: Adapter, spec: ModelSpec, slots: Collection[Slot], separate: bool) -> dict[str, Any]:
    """The commonest rank and alpha are its own, and the others go into its patterns."""
    targets, modules, parameters = _Targets(spec, separate), set[str](), set[str]()
    by_rank_and_alpha: dict[tuple[int, float], set[str]] = defaultdict(set)
    for slot in slots:
        names = targets.names(slot.site, slot.leaf)
        (parameters if targets.is_parameter(slot.site) else modules).update(names)
        by_rank_and_alpha[slot.rank, alpha_of(slot.scale, slot.rank)].update(names)
    commonest = min(by_rank_and_alpha, key=lambda pair: (-len(by_rank_and_alpha[pair]), pair))
    config = plain_config(adapter, *commonest, targets.shortest(modules))
    del by_rank_and_alpha[commonest]
    patterns = {
        re.escape(ending): pair for pair, group in by_rank_and_alpha.items() for ending in targets.shortest(group)
    }
    config["rank_pattern"] = {pattern: rank for pattern, (rank, _) in patterns.items()}
    config["alpha_pattern"] = {pattern: alpha for pattern, (_, alpha) in patterns.items()}
    if any(slot.site.transposed and not (slot.site.experts or slot.site.is_embedding) for slot in slots):
        config["fan_in_fan_out"] = True
    dropout = adapter.config.get("lora_dropout")
    if parameters:  # PEFT has no dropout for these
        config["target_parameters"] = targets.shortest(parameters)
    elif isinstance(dropout, float) and 0 < dropout < 1:
        config["lora_dropout"] = dropout
    return config
