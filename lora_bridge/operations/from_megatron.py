"""`from_megatron`: every rank describes its slices, all agree, and then each slice is sent once."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from ..adapter.adapter import Adapter, LeftOut
from ..adapter.extras import RouterBias
from ..adapter.piece import Piece, in_model_order
from ..algebra.lora import Lora
from ..architectures.site import Site
from ..architectures.spec import MTP, ModelSpec
from ..common import dtypes
from ..common.arrays import bytes_of
from ..common.errors import Allowance, LiveModelError, UsageError
from ..common.lazy import torch
from ..common.messages import listing, option
from ..common.notes import Note
from ..common.ranks import Ranks
from ..conversion.base_model import BaseModel, find_base
from ..conversion.options import ExpertFc2, ModelLike, ReadOptions, pick
from ..conversion.public import public
from ..conversion.reading import finite
from ..conversion.selection import NamePatterns, Selection
from ..megatron.live.lora_modules import LoraSignature, find_lora_modules
from ..megatron.live.model import LocalModel, LocalSlice, PipelineShare, chunks_of, known_bases
from ..megatron.modules import BIAS_RATE, as_trained, has_idle_rows, router_bias
from ..megatron.names import EXPERT_BIAS, MegatronNames
from ..storage.files import empty
from ..tools.table import live_loras

_WORDS_IN_A_SUM = 256
FactorName = Literal["A", "B"]
Wholes = dict[tuple[LoraSignature, FactorName], "torch.Tensor"]


@dataclass(frozen=True)
class _FactorSlice:
    """A slice of a factor, which one rank or several replicas hold. `experts` is None if all share it."""

    module: LoraSignature
    factor: FactorName
    experts: range | None
    slice: LocalSlice
    dtype: str


class _Replica(NamedTuple):
    """One rank's copy of a slice: its module's name, and a checksum of its values."""

    name: str
    checksum: int


@dataclass(frozen=True)
class _Inventory:
    """What one rank holds. `excluded` has a name for each pattern that has matched there."""

    slices: dict[_FactorSlice, _Replica]
    pipeline: PipelineShare
    biases: dict[Site, list[float]]
    bias_rate: float | None
    excluded: dict[str, str]


@public
def from_megatron(
    chunks: Any,
    *,
    model: ModelLike | None = None,
    dst: int = 0,
    expert_fc2: ExpertFc2 | None = None,
    exclude: Sequence[str] = (),
    allow: Sequence[Allowance] = (),
    group: Any = None,
) -> Adapter | None:
    """Gather the adapter of a running Megatron model onto one rank's CPU. Every rank of the group must call it.

    Args:
        chunks: The Megatron model, or its list of pipeline chunks.
        model: The base model's folder, hub id or config. It is not needed after `load_into_megatron`.
        dst: The global rank that gets the adapter. The others get None.
        expert_fc2: As for `open_adapter`.
        exclude: Patterns for LoRA modules to leave out, by Megatron's names.
        allow: As for `open_adapter`.
        group: A torch.distributed group that spans the model. By default, all ranks.

    >>> adapter = lora_bridge.from_megatron(chunks, model="base")
    >>> if adapter is not None:
    ...     done = lora_bridge.convert(adapter, "gathered", to="vllm")
    """
    stated = {"expert_fc2": expert_fc2, "exclude": exclude, "allow": allow}
    return gather(chunks, model, dst, stated, Ranks.group_or_world(group), {})


def gather(
    chunks: Any, model: ModelLike | None, dst: int, stated: Mapping[str, Any], ranks: Ranks, buffers: Wholes
) -> Adapter | None:
    """As `from_megatron`. The result lies in `buffers`, which a later call then fills again without allocating."""
    with torch.no_grad(), ranks.explaining("Nothing was gathered."):
        if dst not in ranks.members:
            raise UsageError(f"dst is {dst}, which is no rank of the group")
        found = ranks.each(lambda: _find_base(chunks, model))
        options = ranks.each(lambda: pick(ReadOptions, stated))
        inventory, values = ranks.each(lambda: _take_inventory(chunks, found.spec, options))
        inventories = dict(zip(ranks.members, ranks.together(lambda: inventory), strict=True))
        _require_whole_pipeline(found.spec, [inventory.pipeline for inventory in inventories.values()])
        senders = _senders(inventories, dst)
        wholes = ranks.each(lambda: _allocate(list(senders), buffers) if ranks.this_rank == dst else {})
        device = next(chunks_of(chunks)[0].parameters()).device
        for factor_slice, sender in senders.items():
            if ranks.this_rank == dst:
                whole = wholes[factor_slice.module, factor_slice.factor]
                target = factor_slice.slice.of(
                    whole[factor_slice.experts.start : factor_slice.experts.stop] if factor_slice.experts else whole
                )
                target.copy_(values[factor_slice] if sender == dst else _receive(ranks, target, device, sender))
            elif ranks.this_rank == sender:
                ranks.send(values[factor_slice].contiguous(), dst)
    return _adapter(found, wholes, list(inventories.values()), Selection(options)) if ranks.this_rank == dst else None


def _find_base(chunks: Any, model: ModelLike | None) -> BaseModel:
    chunk = chunks_of(chunks)[0]
    if model is None and chunk in known_bases:
        return known_bases[chunk]
    model = (
        model or recorded_base(getattr(chunk, "config", None)) or recorded_base(getattr(chunk, "model_config", None))
    )
    if model is None:
        raise LiveModelError(
            "the model does not name its base", f"Pass {option('model')}: a folder, a hub id or a config."
        )
    return find_base(model)


def recorded_base(config: Any) -> str | None:
    """Bridge's providers and its builders' configs each have a place for it."""
    metadata = getattr(config, "extra_checkpoint_metadata", None) or {}
    return getattr(config, "hf_model_id", None) or metadata.get("hf_model_id")


def _take_inventory(
    chunks: Any, spec: ModelSpec, options: ReadOptions
) -> tuple[_Inventory, dict[_FactorSlice, torch.Tensor]]:
    """What the other ranks need to know, and the values."""
    local, excluded = LocalModel(chunks, spec), NamePatterns(options.get("exclude"))
    modules, foreign = find_lora_modules(local, live_loras(), options.get("expert_fc2"))
    if foreign := [name for name in foreign if not excluded(name)]:
        advice = f"Naming it in {option('exclude')} gathers the rest, but loses what was trained there."
        raise LiveModelError(f"{listing(foreign, 3)}: LoRA on a module that lora-bridge does not know", advice)
    slices, values = {}, {}
    for module in (module for module in modules if not excluded(module.name)):
        if (fault := module.signature.fault) and fault.allowance not in (options.get("allow") or ()):
            way_out = [f"To take it as B A, pass {option('allow', fault.allowance)}."] if fault.allowance else []
            raise LiveModelError(fault.problem, fault.advice, *way_out)
        factors: dict[FactorName, Any] = {"A": module.a, "B": module.b}
        for name, factor in factors.items():
            experts = None if factor.shared else module.experts
            factor_slice = _FactorSlice(
                module.signature, name, experts, factor.slice, dtypes.name_of(factor.values.dtype)
            )
            slices[factor_slice] = _Replica(module.name, _checksum(finite(factor.values, [module.name])))
            values[factor_slice] = factor.values
    biases = {
        router.site: bias.tolist()
        for router, bias in local.router_biases()
        if not excluded(f"{router.name}.{EXPERT_BIAS}")
    }
    rate = getattr(local.config, BIAS_RATE, None)
    return _Inventory(slices, local.pipeline_share(), biases, rate, excluded.matched), values


def _checksum(values: torch.Tensor) -> int:
    """Of sums over short runs of its bits, so that only those leave its device."""
    bits = values.contiguous().view(torch.uint8).flatten()
    words = bits.view(torch.int64) if len(bits) % 8 == bits.storage_offset() % 8 == 0 else bits
    whole = len(words) - len(words) % _WORDS_IN_A_SUM
    return zlib.crc32(bytes_of(torch.cat([words[:whole].view(-1, _WORDS_IN_A_SUM).sum(1), words[whole:].long()])))


def _require_whole_pipeline(spec: ModelSpec, shares: Sequence[PipelineShare]) -> None:
    held = {position for share in shares for position in share.positions}
    if not held:  # bare LoRA modules, with no decoder around them
        return
    positions = MegatronNames(spec, shares[0].numbering).positions
    missing = [f"layer {position}" for position in positions if position not in held]
    if not any(share.has_embedding for share in shares):
        missing.append("the embedding")
    if not any(share.has_head for share in shares):
        missing.append("the head")
    if missing:
        raise LiveModelError(
            f"this is only part of the model: no rank has {listing(missing)}",
            "Pass the list of all pipeline chunks, on every rank, with a group that spans all stages.",
        )


def _senders(inventories: Mapping[int, _Inventory], dst: int) -> dict[_FactorSlice, int]:
    """Who sends each slice. Every rank works this out from the same data, and so raises alike."""
    senders: dict[_FactorSlice, int] = {}
    for rank in sorted(inventories, key=lambda rank: rank != dst):
        for factor_slice, replica in inventories[rank].slices.items():
            first = senders.setdefault(factor_slice, rank)
            if inventories[first].slices[factor_slice].checksum != replica.checksum:
                raise LiveModelError(
                    f"the replicas of {replica.name} on ranks {first} and {rank} disagree",
                    "Finish the optimizer step and its parameter sync first.",
                )
    if not senders:
        raise LiveModelError("the model has no LoRA modules")
    return senders


def _allocate(slices: Sequence[_FactorSlice], buffers: Wholes) -> Wholes:
    by_factor: dict[tuple[LoraSignature, FactorName], list[_FactorSlice]] = {}
    for factor_slice in slices:
        by_factor.setdefault((factor_slice.module, factor_slice.factor), []).append(factor_slice)
    wholes = {}
    for (module, factor), of_factor in by_factor.items():
        site, first = module.site, of_factor[0]
        experts = site.batch if first.experts else 1
        if (
            sum(len(factor_slice.experts) if factor_slice.experts else 1 for factor_slice in of_factor)
            != experts * first.slice.count
        ):
            problem = f"the ranks do not hold all of {site.name(site.leaf)}, or hold it at different ranks or scales"
            raise LiveModelError(problem, "Call this on every rank of the model.")
        shape = (module.rank, site.inputs) if factor == "A" else (module.rows, module.rank)
        if (module, factor) not in buffers:
            buffers[module, factor] = empty((experts, *shape), first.dtype)
        wholes[module, factor] = buffers[module, factor]
    return wholes


def _receive(ranks: Ranks, like: torch.Tensor, device: torch.device, sender: int) -> torch.Tensor:
    values = torch.empty(like.shape, dtype=like.dtype, device=device)
    ranks.receive(values, sender)
    return values


def _adapter(base: BaseModel, wholes: Wholes, inventories: Sequence[_Inventory], selection: Selection) -> Adapter:
    pieces: dict[Site, list[Piece]] = {}
    for module in dict.fromkeys(module for module, _ in wholes):
        site, lora = module.site, Lora(wholes[module, "A"], module.in_layout(wholes[module, "B"]), module.scale)
        if module.fc2_fault_ranks:
            lora = as_trained(site, lora, module.fc2_fault_ranks)
        name, dtype = " + ".join(map(site.name, site.leaves(module.layout))), dtypes.name_of(lora.a.dtype)
        piece = Piece(name, module.layout, lora.rank, lora.scale, dtype, lora.of)
        is_padded = has_idle_rows(module.layout, site)
        pieces.setdefault(site, []).append(piece.only(site.outputs.parts) if is_padded else piece)
    for inventory in inventories:
        selection.excluded.matched |= inventory.excluded
    mixing = dict.fromkeys(module.fault.problem for module, _ in wholes if module.fault)
    notes = [*selection.notes(), *(Note("as allowed, ", problem) for problem in mixing)]
    biases = {site: values for inventory in inventories for site, values in inventory.biases.items()}
    in_mtp = sorted({site for site in (*pieces, *biases) if site.tower == MTP}, key=lambda site: site.name(site.leaf))
    spec = replace(base.spec, sites=(*base.spec.sites, *in_mtp))
    return Adapter(
        format="live",
        spec=spec,
        pieces=in_model_order(spec, pieces),
        extras=_as_edits(spec, biases, inventories[0].bias_rate),
        config=base.naming,
        base=base.location,
        notes=notes,
        left_out=LeftOut(unmeasured=bool(selection.excluded.matched)),  # those modules stayed on their ranks
    )


def _as_edits(spec: ModelSpec, biases: Mapping[Site, list[float]], rate: float | None) -> list[RouterBias]:
    if not biases:
        return []
    names = MegatronNames(spec)
    return [
        router_bias(names, site, names.bias_key(site, False), partial(torch.tensor, biases[site], device="cpu"), rate)
        for site in spec.sites
        if site in biases
    ]
