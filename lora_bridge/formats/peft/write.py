"""Writing for PEFT: every module keeps its own rank and scale."""

from __future__ import annotations

from typing import Any

from ...adapter import Adapter, ExtraKind, ExtraTensor
from ...common.spelling import option
from ...common.text import listing
from ...common.versions import parse_version
from ...conversion import marker
from ...conversion.options import WriteOptions
from ...conversion.plan import Plan
from ...conversion.slots import at_one_rank, slots_of
from ...errors import LoraBridgeError
from ...models.quantisation import quantisation_method
from .fused_layout import CURRENT, orientation_of
from .model_class import class_name, has_prefix_of, wrapped_spec
from .model_types import is_misnamed
from .outputs import as_fused, as_pairs, copies_of, nested_slots, plain_config
from .write_config import config_for

_TIED_BY_THE_FLAG = ("modules_to_save", "trainable_token_indices")


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """What the PEFT and transformers that the options name would have saved."""
    spec, transformers = wrapped_spec(adapter), options.transformers_version or 5
    stamp = options.peft_version or (CURRENT if transformers == 5 else "0.18.1")
    version = parse_version(stamp)
    if version is None:
        raise LoraBridgeError(f"{option('peft_version')} must be a release such as 0.18.1, not {stamp!r}")
    orientation = orientation_of(version, spec.storage, transformers)
    if transformers == 4 and spec.source == "transformers":
        problem = f"what transformers 4 makes of a {spec.family} model is not known"
        raise LoraBridgeError(problem, f"Drop {option('transformers_version')}, and load it with transformers 5.")
    separate = (transformers == 4 and spec.storage.separate_in_v4) or not spec.storage.fused
    slots = slots_of(adapter, lambda site: site.separate if separate else site.modules, options)
    if options.rank or options.alpha:
        slots = at_one_rank(slots, options).slots
    nested, outputs = nested_slots(slots), {}
    for slot in slots:
        name = spec.names.name(slot.site, slot.leaf, legacy=separate)
        fused = slot.site.experts and not separate
        outputs[slot] = as_fused(slot, name, orientation, slot in nested) if fused else as_pairs(slot, name)
    renamed = adapter.format == "peft" and not has_prefix_of(spec, adapter)
    fuses = any(slot.site.experts for slot in slots) and not separate
    config = config_for(adapter, spec, slots, separate) | {"peft_version": stamp}
    notes = [f"the source's keys were another class's: load the result onto {class_name(spec)}"] if renamed else []
    if lost := {s.site.pattern(s.leaf): None for s in slots if is_misnamed(spec, spec.names.name(s.site, s.leaf))}:
        notes.append(f"PEFT 0.22 loses {listing(lost)} as it loads them, even from its own save: merge instead")
    return Plan(
        adapter,
        outputs,
        config | _carried_settings(adapter, options, renamed, fuses),
        marker.make("peft", orientation=orientation, packing="rank-major", row_order="hf"),
        copies=copies_of(extra for extra in adapter.extras if isinstance(extra, ExtraTensor)),
        notes=notes + quantisation_notes(adapter),
        marks_config=False,  # its stamp says the same
        only_moves=True,
    )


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
        depends_on_pairs = extra.exclude is None or extra.kind is ExtraKind.LORA_BIAS
        rescaled = bool(options.rank or options.alpha) and extra.kind not in (ExtraKind.DORA, ExtraKind.DORA_MAGNITUDE)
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
