"""OpenPipe ART's Megatron trainer, and the one file that it starts from. That is as ART would save it for serving."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ...adapter.adapter import Adapter
from ...architectures.names import EXPERTS
from ...architectures.site import Role
from ...architectures.spec import ModelSpec
from ...common.errors import TargetError
from ...common.messages import option
from ...conversion import marker
from ...conversion.options import WriteOptions
from ...conversion.plan import Output, Plan
from ...conversion.slots import Slot, at_one_rank, slots_of
from ...conversion.verdict import Consumer, Verdict, refuse_unsupported
from ...megatron.live.lora_modules import LiveLora
from ...megatron.topology import PARALLEL_OPTIONS
from ...pairs.outputs import as_fused, as_pairs, plain_config
from ..tool import Format, MemoryReader, Reader, Tool, beside
from .live import find_arts_modules, is_arts_module
from .predict import predict_file, predict_oldest
from .read import FAULTY_RELEASE, find_save, has_its_config, read, read_in_memory, zeros_at_the_end
from .releases import (
    ALPHA,
    FORMAT_FIELD,
    HANDLERS,
    KEYS,
    QUERIES,
    SERVED,
    VALUES,
    ArtRelease,
    Handler,
    constants,
    is_arts,
    keys_are_values,
    rank_setting,
)


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """The modules that the adapter has. ART starts the others afresh, but 0.5.18 needs them in the file."""
    release = ArtRelease.of(options)
    spec, handler = adapter.spec, release.handler(adapter.spec)
    refuse_unsupported(adapter, "ART", release.unsupported)
    _require_right_in(release, adapter, options)
    if handler.reads_base_config and not adapter.config.get("base_model_name_or_path"):
        problem = f"{release} looks up the base of a {spec.family} adapter, and this one names none"
        raise TargetError(problem, f"Pass {option('model')}: a folder or a hub id.")
    options = options | {"alpha": options.get("alpha") or ALPHA}
    slots = slots_of(
        adapter,
        partial(release.modules, spec),
        options,
        # Of experts, it takes gate, up and down, or none.
        required=lambda site: release.is_oldest or bool(site.experts and adapter.pieces_beside(site)),
    )
    slots, rank, alpha = at_one_rank(slots, options)
    notes = release.notes
    if alpha != ALPHA and not release.is_oldest:
        notes.append(f"only ART's TrainerRank applies alpha {alpha}: its backend scales by {ALPHA} / rank regardless")
    # ART copies the config into each later save, so it lists all that ART trains by default.
    targets = [EXPERTS if site.experts else leaf for site in spec.sites for leaf in release.modules(spec, site)]
    targets += [leaf for slot in slots if not handler.fuses_experts for leaf in slot.site.separate if slot.site.experts]
    return Plan(
        adapter,
        {slot: _outputs(handler, slot) for slot in slots},
        plain_config(adapter, rank, alpha, targets) | _attention_sizes(spec) | {FORMAT_FIELD: SERVED},
        marker.make("art", orientation="standard", packing="rank-major", row_order="hf"),
        notes=notes,
        next_step=lambda _: "\n".join(_next_step(release, adapter, rank, alpha)),
    )


def _require_right_in(release: ArtRelease, adapter: Adapter, options: WriteOptions) -> None:
    """Every rank cuts its share from the one file, so the layout matters only where a release cuts it wrongly."""
    spec, handler = adapter.spec, release.handler(adapter.spec)
    release.require_settled(adapter)
    if release.is_oldest and handler.fuses_experts and adapter.adapts_experts and (options.get("etp") or 1) > 1:
        problem = f"at an expert TP above 1, {release} gives each rank the wrong rows of an expert's gate and up"
        raise TargetError(problem, f"Train with {option('etp', 1)}, or with a later release.")
    if release.version == FAULTY_RELEASE and any(zeros_at_the_end(handler, site) for site in spec.sites):
        problem = f"{release} loses rows of this model's experts whenever it saves them"
        raise TargetError(problem, f"Upgrade ART, and pass that release as {option('art_version')}.")


def _next_step(release: ArtRelease, adapter: Adapter, rank: int, alpha: float) -> Iterator[str]:
    yield f"# For {release}: copy it to .art/PROJECT/models/NAME/checkpoints/0000, before the model's first step."
    yield f"# {constants(rank, alpha)}" if release.is_oldest else f"# Give the model {rank_setting(rank)}"
    if release.is_oldest and release.handler(adapter.spec).fuses_experts and adapter.adapts_experts:
        yield "# Train at expert TP 1."
    if adapter.is_base_new:
        base = json.dumps(adapter.base)
        setting = (
            f"base_model={base}" if release.is_oldest else f'_internal_config={{"init_args": {{"model_name": {base}}}}}'
        )
        yield f"# It must load the new base: give the model {setting}"


def _outputs(handler: Handler, slot: Slot) -> list[Output]:
    site, name = slot.site, handler.name(slot.site, slot.leaf)
    if site.experts and handler.fuses_experts:
        return as_fused(slot, name, "standard", nested=site.role is Role.EXPERTS_IN)
    if keys_are_values(site) and slot.leaf == KEYS:
        return [*as_pairs(slot, name), *as_pairs(slot, handler.name(site, VALUES))]
    return as_pairs(slot, name)


def _attention_sizes(spec: ModelSpec) -> dict[str, Any]:
    """ART reorders gated queries by these. Without them, 0.5.20 needs the base in its local cache."""
    for site in spec.sites:
        if site.role is Role.QKV and len(site.modules[QUERIES].parts) > 1:
            head_dim = site.modules[KEYS].rows // site.groups
            return {"num_attention_heads": spec.heads, "num_key_value_heads": site.groups, "head_dim": head_dim}
    return {}


def _predict(adapter: Adapter, options: WriteOptions) -> Verdict:
    release = ArtRelease.of(options)
    verdict = (predict_oldest if release.is_oldest else predict_file)(adapter, release)
    if verdict.outcome == "applied":
        release.require_settled(adapter)
    if verdict.outcome == "applied" and not release.is_judged:
        verdict.add("unproved", "this adapter", release.notes[0])
        verdict.mendable = False
    return verdict


TOOL = Tool(
    format=Format(
        plan=plan,
        write_options=(*PARALLEL_OPTIONS, "art_version"),
        predict=_predict,
        for_training=True,
        trainer=lambda options: Consumer("ART", ArtRelease.of(options).unsupported),
        support=lambda model_type: "proved" if model_type in HANDLERS else "refused",
    ),
    # Its one file has PEFT's name, so it is told apart as a trainer's is.
    runs=[Reader(find_save, read, "ART's adapter", beside("adapter_*"), claims_config=has_its_config)],
    in_memory=MemoryReader(lambda source, config: isinstance(source, Mapping) and is_arts(config), read_in_memory),
    live=LiveLora(is_arts_module, find_arts_modules),
)
