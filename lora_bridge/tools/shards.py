"""The `megatron` format: a pair for each expert, in a safetensors file and a manifest for each rank, as ART has it."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..adapter.adapter import Adapter
from ..adapter.extras import refuse_extras
from ..algebra.layout import Layout
from ..algebra.lora import Lora
from ..architectures.names import for_each_expert
from ..architectures.site import Role, Site
from ..architectures.spec import ModelSpec
from ..common.arrays import Array
from ..common.messages import listing
from ..conversion import marker
from ..conversion.options import WriteOptions
from ..conversion.plan import Output, Plan, SafetensorsFolder
from ..conversion.slots import Slot, at_one_rank, slots_of
from ..megatron.model_types import Split
from ..megatron.names import find_module
from ..megatron.read_shards import read_shards
from ..megatron.shard_files import (
    ManifestEntry,
    Slicing,
    encode_manifest,
    file_names,
    find_shard,
    is_cut,
    rows_in_shards,
    shard_names,
    split_in_shards,
)
from ..megatron.topology import PARALLEL_OPTIONS, Topology
from ..pairs.model_types import round_trip_support
from ..pairs.names import factor_keys
from ..pairs.outputs import plain_config
from ..storage.blocks import Stack
from ..storage.tensors import Info
from .tool import Format, Reader, Tool, beside


@dataclass(frozen=True)
class _RankFactor:
    """What one rank writes of one factor of a slot."""

    global_rank: int
    keys: Sequence[str]
    info: Info
    is_a: bool
    experts: range
    slicing: Slicing | None
    slice_number: int

    def take(self, lora: Lora) -> Array:
        """Its values, from the slot's."""
        factor = (lora.a if self.is_a else lora.b)[self.experts.start : self.experts.stop]
        if not self.slicing or self.slicing.ranks == 1:
            return factor
        size = self.info.shape[self.slicing.axis]
        share = slice(self.slice_number * size, (self.slice_number + 1) * size)
        return factor[:, :, share] if self.slicing.axis else factor[:, share]


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """A file for each rank, with the modules that the adapter has."""
    refuse_extras(adapter.extras, "the megatron format")
    topology, names = Topology.of(options, adapter.spec), shard_names(adapter.spec)

    def modules_by_rank(site: Site) -> dict[str, Layout]:
        """The site's modules, with each rank's rows in one block."""
        modules = {leaf: rows_in_shards(site).only(rows.parts) for leaf, rows in site.separate.items()}
        ranks = topology.ranks_of(site)
        if ranks == 1 or (site.tower and find_module(adapter.spec, site)):  # such a tower stays whole
            return modules
        for rows in modules.values():
            topology.require_even_cut(site, rows, split_in_shards(site))
        if split_in_shards(site) is not Split.PARTS:
            return modules
        return {leaf: rows.interleaved(ranks) for leaf, rows in modules.items()}

    slots, lora_rank, alpha = at_one_rank(slots_of(adapter, modules_by_rank, options), options)
    files = [file_names(index, topology.world) for index in range(topology.world)]
    entries: list[list[tuple[Sequence[str], ManifestEntry]]] = [[] for _ in files]
    outputs: dict[Slot, list[Output]] = {slot: [] for slot in slots}
    for slot in slots:
        for share in _shares(slot, names.name(slot.site, slot.leaf), adapter.spec, topology):
            outputs[slot].append(Output(Stack(share.keys, share.info, files[share.global_rank].weights), share.take))
            entry = ManifestEntry.of(share.slicing, share.slice_number, of_experts=bool(slot.site.experts))
            entries[share.global_rank].append((share.keys, entry))

    def manifests() -> Iterator[tuple[str, bytes]]:
        return (
            (rank_files.manifest, encode_manifest(listed)) for rank_files, listed in zip(files, entries, strict=True)
        )

    # A shard from another save has another tag, and so cannot pass as one of this set.
    tag = {"save": secrets.token_hex(8)} if topology.world > 1 else {}
    unknown = dict.fromkeys(slot.site.pattern(slot.leaf) for slot in slots if not is_cut(slot.site))
    return Plan(
        adapter,
        outputs,
        plain_config(adapter, lora_rank, alpha, [slot.leaf for slot in slots]),
        marker.make("megatron", None, row_order="megatron", **tag),
        SafetensorsFolder([rank_files.weights for rank_files in files], manifests),
        notes=[f"the shards have {listing(unknown)} whole, and as in transformers"] if unknown else [],
    )


def _shares(slot: Slot, module: str, spec: ModelSpec, topology: Topology) -> Iterator[_RankFactor]:
    site, ranks = slot.site, topology.ranks_of(slot.site)
    layer = spec.layers - 1 if site.role is Role.HEAD else site.layer or 0
    first_rank = layer // (spec.layers // topology.pp) * topology.stage_size
    groups = topology.ep if site.experts else 1
    for group in range(groups):
        experts = range(group * site.batch // groups, (group + 1) * site.batch // groups)
        a_keys, b_keys = zip(
            *map(factor_keys, for_each_expert(module, experts) if site.experts else [module]), strict=True
        )
        a_shape, b_shape = map(list, site.factor_shapes(slot.layout.rows, slot.rank))
        for is_a, keys, shape in ((True, a_keys, a_shape), (False, b_keys, b_shape)):
            slicing = _slicing(slot, is_a, ranks)
            if slicing:
                shape[slicing.axis] //= ranks
            for number in range(ranks if slicing else 1):  # the factor that is not cut is written once
                global_rank = first_rank + group * ranks + number
                yield _RankFactor(global_rank, keys, Info(slot.dtype, tuple(shape)), is_a, experts, slicing, number)


def _slicing(slot: Slot, is_a: bool, ranks: int) -> Slicing | None:
    split = split_in_shards(slot.site) if is_cut(slot.site) else Split.NONE
    if is_a:
        return Slicing(ranks, axis=1) if split is Split.COLUMNS else None
    # The rows of an expert's gate and up are interleaved too, but ART both joins and cuts them as plain blocks.
    if split is Split.PARTS and len(slot.layout.parts) > 1 and not slot.site.experts:
        return Slicing(ranks, axis=0, components=slot.layout.sizes)
    return Slicing(ranks, axis=0) if split in (Split.ROWS, Split.PARTS) else None


TOOL = Tool(
    format=Format(plan=plan, write_options=PARALLEL_OPTIONS, for_training=True, support=round_trip_support),
    reader=Reader(find_shard, read_shards, "adapter_model-NN-of-NN shards", beside("adapter_*")),
)
