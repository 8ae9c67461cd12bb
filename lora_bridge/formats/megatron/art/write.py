"""Writing the one file that ART 0.5.20 and later load. It is as ART would save it, since ART also serves it."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from typing import Any

from ....adapter import Adapter
from ....common.spelling import option
from ....conversion import marker
from ....conversion.options import WriteOptions
from ....conversion.plan import Output, Plan
from ....conversion.slots import Slot, at_one_rank, slots_of
from ....conversion.unsupported import refuse_unsupported
from ....errors import LoraBridgeError
from ....models.names import EXPERTS
from ....models.site import Role
from ....models.spec import ModelSpec
from ...peft.outputs import as_fused, as_pairs, plain_config
from .. import topology
from .config import FORMAT_FIELD, SERVED
from .handlers import Handler, keys_are_values
from .lost_rows import FAULTY_RELEASE, zeros_at_the_end
from .names import KEYS, QUERIES, VALUES
from .releases import ALPHA, ONE_FILE, Release, spelled


def plan_file(adapter: Adapter, options: WriteOptions, release: Release) -> Plan:
    """The modules that the adapter has. ART initialises the others afresh, so that they can still learn."""
    spec, handler = adapter.spec, release.handler(adapter.spec)
    for keyword in topology.OPTIONS:
        if keyword in options.given():
            advice = "Leave it out: every rank cuts its share from one file."
            raise LoraBridgeError(f"{option(keyword)} has no meaning for {release}", advice)
    refuse_unsupported(adapter, "ART", release.unsupported)
    if handler.reads_base_config and not adapter.config.get("base_model_name_or_path"):
        problem = f"{release} looks up the base of a {spec.family} adapter, and this one names none"
        raise LoraBridgeError(problem, f"Pass {option('model')}: a folder or a hub id.")
    options = replace(options, alpha=options.alpha or ALPHA)
    slots = slots_of(
        adapter,
        partial(release.modules, spec),
        options,
        required=lambda site: bool(site.experts and adapter.pieces_beside(site)),  # gate, up and down, or none
    )
    slots, rank, alpha = at_one_rank(slots, options)
    notes = release.notes
    if release.version == FAULTY_RELEASE and any(zeros_at_the_end(handler, site) for site in spec.sites):
        notes.append(f"{release} loads this, but loses rows of the experts whenever it saves: use a later release")
    if alpha != ALPHA:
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
        next_step=lambda _: (
            f"# for ART {spelled(ONE_FILE)} and later: copy it to .art/PROJECT/models/NAME/checkpoints/0000, "
            f"and give the model {rank_setting(rank)}"
        ),
    )


def rank_setting(rank: int) -> str:
    """The argument of `art.TrainableModel` that gives its trainer this rank. It does not read the adapter's."""
    return f"lora_config={json.dumps({'rank': rank})}"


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
