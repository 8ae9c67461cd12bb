"""Writing for PEFT: every module keeps its own rank and scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...adapter import Adapter, ExtraKind, ExtraTensor
from ...common.spelling import operation, option
from ...common.versions import Version, installed_transformers, installed_version, parse_version
from ...conversion import marker
from ...conversion.options import WriteOptions
from ...conversion.plan import Plan
from ...conversion.slots import Slot, at_one_rank, slots_of
from ...errors import FindingKind, Findings, LoraBridgeError
from ...models.derived import spec_of
from ...models.parameters import full_name
from ...models.quantisation import quantisation_method
from ...models.site import Role
from ...models.spec import ModelSpec
from .fused_layout import CURRENT, CURRENT_VERSION, orientation_of
from .injection import inject
from .model_class import class_name, has_prefix_of, wrapped_spec
from .model_types import facts_of, is_misnamed, keeps_stored_name
from .names import INNER, PREFIX
from .old_writers import SCALES_EMBEDDING_PAIRS, embedding_scale
from .outputs import as_fused, as_pairs, copies_of, nested_slots, plain_config
from .write_config import config_for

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
        raise LoraBridgeError(problem, f"Drop {option('transformers_version')}, and load it with transformers 5.")
    separate = (transformers == 4 and spec.storage.separate_in_v4) or not spec.storage.fused
    slots = slots_of(adapter, lambda site: site.separate if separate else site.modules, options)
    if options.get("rank") or options.get("alpha"):
        slots = at_one_rank(slots, options).slots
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
        only_moves=True,
    )


def _default_stamp(transformers: int) -> str:
    """The installed PEFT's, if that runs on this transformers. All from today's orientation on get one stamp."""
    stamp = installed_version("peft") if transformers == installed_transformers() else None
    version = parse_version(stamp)
    if stamp is None or version is None:
        return CURRENT if transformers == 5 else "0.18.1"
    return CURRENT if version >= CURRENT_VERSION else stamp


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


def plan_plain_pairs(adapter: Adapter, options: WriteOptions) -> Plan:
    """A pair for every module and expert, at one rank. It needs nothing but transformers' names and row orders."""
    slots, rank, alpha = at_one_rank(slots_of(adapter, lambda site: site.separate, options), options)
    outputs = {slot: as_pairs(slot, adapter.spec.names.name(slot.site, slot.leaf)) for slot in slots}
    config = plain_config(adapter, rank, alpha, [slot.leaf for slot in slots])
    return Plan(adapter, outputs, config, marker.make("peft", row_order="hf"))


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
        rescaled = bool(options.get("rank") or options.get("alpha")) and extra.kind not in (
            ExtraKind.DORA,
            ExtraKind.DORA_MAGNITUDE,
        )
        if depends_on_pairs and (fuses or rescaled):
            problem = f"{what}, which cannot go with {option('rank')}, {option('alpha')} or fused experts"
            raise LoraBridgeError(problem, extra.way_out)
        if isinstance(extra, ExtraTensor) and renamed:
            problem = f"{what}, under a key that PEFT would not load with the rest"
            raise LoraBridgeError(problem, "Save the adapter with PEFT's save_pretrained.", extra.way_out)
        for field, value in extra.settings.items():
            settings[field] = sorted({*settings.get(field, ()), *value}) if field == "modules_to_save" else value
    if adapter.config.get("ensure_weight_tying") and any(name in settings for name in _TIED_BY_THE_FLAG):
        settings["ensure_weight_tying"] = True
    return settings
