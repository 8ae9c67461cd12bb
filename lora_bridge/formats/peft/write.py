"""`--to peft`: every module keeps its own rank and scale."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...adapter import Adapter, Extra
from ...algebra.layout import Layout
from ...base.errors import LoraBridgeError
from ...base.lazy import torch
from ...spec import ModelSpec, Site
from ...storage.stream import Block, Stack
from .. import marker
from ..fit import Slot, alpha_of, one_rank, slots_of
from ..options import Wishes
from ..plan import WEIGHTS_FILE, Plan
from ..quantisation import quantisation_method
from .extras import is_as_peft_saves_it
from .model_class import class_name, has_prefix_of, wrapped_spec
from .outputs import as_fused, as_pairs, expert_modules, plain_config
from .packing import orientation_of
from .patterns import suffixes
from .settings import parse_version

CURRENT = "0.19.1"  # the first release with today's orientation


def plan_peft(adapter: Adapter, wishes: Wishes) -> Plan:
    spec, transformers = wrapped_spec(adapter), wishes.get("transformers_version") or 5
    stamp = wishes.get("peft_version") or (CURRENT if transformers == 5 else "0.18.1")
    version = parse_version(stamp)
    if version is None:
        raise LoraBridgeError(f"--peft-version is {stamp!r}, but must be a release such as 0.18.1")
    orientation = orientation_of(version, spec.storage, transformers)
    separate = transformers == 4 and spec.storage.separate_in_v4

    def modules(site: Site) -> Mapping[str, Layout]:
        return site.separate if separate else site.modules

    slots = slots_of(adapter, modules, wishes)
    if wishes.get("rank") or wishes.get("alpha"):
        slots = one_rank(slots, wishes)[0]
    expert_slots = [slot for slot in slots if slot.site.experts]
    outputs = {}
    for slot in slots:
        name = spec.full_name(slot.site, slot.leaf, legacy=separate)
        fused = slot.site.experts and not separate
        outputs[slot] = as_fused(slot, name, expert_slots, orientation) if fused else as_pairs(slot, name)
    config = _config(adapter, spec, slots, separate) | {"peft_version": stamp}
    moved = adapter.format == "peft" and not has_prefix_of(spec, adapter)
    config |= _carried_settings(adapter, moved, bool(expert_slots or wishes.get("rank") or wishes.get("alpha")))
    layout = marker.make("peft", orientation=orientation, packing="rank-major", row_order="hf")
    notes = [f"the source's keys were another class's: load the result onto {class_name(spec)}"] * moved
    notes += quantisation_notes(adapter)
    return Plan(adapter, outputs, config, layout, copies=list(_copies(adapter.extras)), notes=notes)


def quantisation_notes(adapter: Adapter) -> list[str]:
    """PEFT adds the experts' update to their parameter, whatever that holds."""
    method = quantisation_method(adapter.spec.config)
    if method in (None, "bitsandbytes") or not any(site.experts for site in adapter.blocks):
        return []
    return [f"PEFT cannot adapt experts that are quantised with {method}: load the base dequantised"]


def _carried_settings(adapter: Adapter, moved: bool, regrouped: bool) -> dict[str, Any]:
    """Extras pass through untouched, which is right only while what they belong to stays as it is."""
    settings: dict[str, Any] = {}
    for extra in adapter.extras:
        if regrouped and (extra.exclude is None or "lora_bias" in extra.settings):
            problem = f"{extra.name} is {extra.kind}, which cannot go with --rank, --alpha or adapted experts"
            raise LoraBridgeError(problem, extra.way_out)
        if extra.info and (moved or not is_as_peft_saves_it(extra)):
            problem = f"{extra.name} is {extra.kind}, under a key that PEFT would not load with the rest"
            raise LoraBridgeError(problem, "Save the adapter with PEFT's save_pretrained.", extra.way_out)
        for field, value in extra.settings.items():
            settings[field] = sorted({*settings.get(field, ()), *value}) if field == "modules_to_save" else value
    return settings


def _copies(extras: Collection[Extra]) -> Iterator[Block]:
    for extra in extras:
        if extra.info and extra.load:

            def compute(extra: Extra = extra) -> list[torch.Tensor]:
                return [extra.load()] if extra.load else []

            yield Block([Stack(WEIGHTS_FILE, [extra.name], extra.info)], compute)


def _targets(spec: ModelSpec, site: Site, leaf: str, separate: bool) -> tuple[list[str], bool]:
    """The names that PEFT matches, and whether they are parameters and not modules."""
    name = spec.full_name(site, leaf, legacy=separate)
    if site.experts:
        return (expert_modules(name, range(site.experts)), False) if separate else ([name], True)
    return ([f"{name}.weight"], True) if site.role == "router" else ([name], False)


def _config(adapter: Adapter, spec: ModelSpec, slots: Collection[Slot], separate: bool) -> dict[str, Any]:
    modules, parameters = set[str](), set[str]()
    by_scaling: dict[tuple[int, float], set[str]] = defaultdict(set)
    for slot in slots:
        names, is_parameter = _targets(spec, slot.site, slot.leaf, separate)
        (parameters if is_parameter else modules).update(names)
        by_scaling[slot.rank, alpha_of(slot.scale, slot.rank)].update(names)
    for module, rank, scale in (extra.pair for extra in adapter.extras if extra.pair):
        modules.add(module)
        by_scaling[rank, alpha_of(scale, rank)].add(module)

    # PEFT also reads a bare gate_proj as the fused experts, so those count as having that name.
    everything = Counter(
        ending
        for site in spec.sites
        for leaf in (site.separate if separate else {**site.separate, **site.modules})
        for name in _targets(spec, site, leaf, separate)[0]
        for ending in suffixes(name)
    )

    def shortest(names: Collection[str]) -> list[str]:
        """For each name, the shortest ending that picks out nothing but these names."""
        chosen = Counter(ending for name in names for ending in suffixes(name))
        # Other towers are not in the spec, so only a full name is sure to miss them.
        usable = {e for e, count in chosen.items() if count == everything[e] and not spec.multimodal}
        usable -= {"weight", "gate_up_proj"} | (set() if separate or not spec.experts else {"down_proj"})
        return sorted({next((e for e in suffixes(name) if e in usable), name) for name in names})

    rank, alpha = min(by_scaling, key=lambda scaling: (-len(by_scaling[scaling]), scaling))
    rank_pattern, alpha_pattern = {}, {}
    for (own_rank, own_alpha), group in by_scaling.items():
        if (own_rank, own_alpha) != (rank, alpha):
            for ending in shortest(group):
                rank_pattern[re.escape(ending)], alpha_pattern[re.escape(ending)] = own_rank, own_alpha
    config = plain_config(adapter, rank, alpha, shortest(modules))
    config |= {"rank_pattern": rank_pattern, "alpha_pattern": alpha_pattern}
    if parameters:  # PEFT has no dropout for these
        return config | {"target_parameters": shortest(parameters)}
    dropout = adapter.config.get("lora_dropout")
    return config | {"lora_dropout": dropout if isinstance(dropout, float) and 0 < dropout < 1 else 0.0}
