"""`--to megatron`: a shard and a manifest for each rank of any layout that divides the model."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ...adapter import Adapter, refuse_extras
from ...algebra.layout import Layout
from ...algebra.lora import Lora
from ...base.lazy import torch
from ...spec import ModelSpec, Site
from ...storage.stream import Stack
from ...storage.tensors import Info
from .. import marker
from ..fit import Slot, one_rank, slots_of
from ..options import Wishes
from ..peft.keys import PREFIX, factor_keys
from ..peft.outputs import expert_modules, plain_config
from ..plan import Output, Plan
from ..topology import Topology
from .files import file_names


def megatron_modules(site: Site) -> Mapping[str, Layout]:
    return {leaf: site.fused.only(layout.parts) for leaf, layout in site.separate.items()}


def plan_megatron(adapter: Adapter, wishes: Wishes) -> Plan:
    refuse_extras(adapter, "the megatron format")
    return plan_shards(adapter, wishes, "megatron", megatron_modules)


def plan_shards(
    adapter: Adapter,
    wishes: Wishes,
    format: str,
    modules: Callable[[Site], Mapping[str, Layout]],
    required: Callable[[Site], bool] = lambda _: False,
) -> Plan:
    topology = Topology.of(wishes, adapter.spec)

    def dealt(site: Site) -> dict[str, Layout]:
        """With each rank's rows in one block."""
        ways, own = topology.ways(site), modules(site)
        for layout in own.values():
            topology.check(site, layout)
        return {leaf: layout.dealt(ways) if site.split == "parts" else layout for leaf, layout in own.items()}

    slots, rank, alpha = one_rank(slots_of(adapter, dealt, wishes, required), wishes)
    names = [file_names(index, topology.world) for index in range(topology.world)]
    entries: dict[str, list[tuple[Sequence[str], dict[str, Any]]]] = {weights: [] for weights, _ in names}
    outputs: dict[Slot, list[Output]] = {slot: [] for slot in slots}
    for slot in slots:
        for index, keys, info, entry, take in _cut(slot, adapter.spec, topology):
            outputs[slot].append(Output(Stack(names[index][0], keys, info), take))
            entries[names[index][0]].append((keys, entry))

    def manifests() -> Iterator[tuple[str, bytes]]:
        for weights, manifest in names:
            texts = ((keys, json.dumps(entry, separators=(",", ":"))) for keys, entry in entries[weights])
            yield manifest, ("{" + ",".join(f'"{key}":{text}' for keys, text in texts for key in keys) + "}").encode()

    # A shard from another save has another tag, and so cannot pass as one of this set.
    tag = {"save": secrets.token_hex(8)} if topology.world > 1 else {}
    config = plain_config(adapter, rank, alpha, [slot.leaf for slot in slots])
    return Plan(adapter, outputs, config, marker.make(format, row_order="megatron", **tag), list(entries), manifests)


def _cut(
    slot: Slot, spec: ModelSpec, topology: Topology
) -> Iterator[tuple[int, Sequence[str], Info, dict[str, Any], Callable[[Lora], torch.Tensor]]]:
    """Each stack of a slot: its rank, keys, shape and manifest entry, and how to take it from the factors."""
    site, ways = slot.site, topology.ways(slot.site)
    layer = site.layer if site.layer is not None else spec.layers - 1 if site.role == "head" else 0
    first_rank = layer // (spec.layers // topology.pp) * topology.stage
    module = PREFIX + ("" if site.role == "head" else "model.") + slot.name
    groups = topology.ep if site.experts else 1
    for group in range(groups):
        experts = range(group * site.batch // groups, (group + 1) * site.batch // groups)
        keys = list(zip(*map(factor_keys, expert_modules(module, experts) if site.experts else [module]), strict=True))
        for factor, shape in enumerate(([slot.rank, site.inputs], [slot.layout.rows, slot.rank])):
            axis = 1 - factor  # A is cut by columns, B by rows; the other factor is written once
            sharded = site.split != "none" and (site.split == "columns") == (factor == 0)
            count = ways if sharded else 1
            shape[axis] //= count
            for rank in range(count):
                take = partial(_take, factor=factor, experts=experts, count=count, rank=rank)
                entry = _manifest_entry(slot, axis if sharded else None, count, rank)
                yield first_rank + group * ways + rank, keys[factor], Info(slot.dtype, tuple(shape)), entry, take


def _take(lora: Lora, factor: int, experts: range, count: int, rank: int) -> torch.Tensor:
    return (lora.a, lora.b)[factor][experts.start : experts.stop].chunk(count, 2 - factor)[rank]


def _manifest_entry(slot: Slot, axis: int | None, count: int, rank: int) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "domain": "expert_tp" if slot.site.experts else "tp",
        "sharded": axis is not None,
        "shard_dim": None if axis is None else -1 - axis,
        "shard_world_size": count,
        "shard_rank": rank,
    }
    if axis is not None:
        entry |= {"export_shard_dim": axis, "export_shard_strategy": "uniform"}
    # An expert's gate_up_proj is dealt too, but ART both joins and cuts it as plain blocks.
    if axis == 0 and slot.site.split == "parts" and len(slot.layout.parts) > 1 and not slot.site.experts:
        sizes = [size for _, size in slot.layout.concatenated().runs]
        entry |= {"export_shard_strategy": "componentwise", "component_sizes": sizes}
    return entry
