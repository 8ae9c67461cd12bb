"""`from_megatron`: every rank describes its slices, all agree, and then each slice is sent once."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..adapter import Adapter, LeftOut, Piece
from ..adapter.piece import in_model_order
from ..algebra.lora import Lora
from ..common import dtypes
from ..common.lazy import torch
from ..common.spelling import option
from ..common.text import listing
from ..conversion.base_model import BaseModel, find_base
from ..conversion.exclusions import Exclusions
from ..conversion.options import ExpertFc2, ModelLike, ReadOptions
from ..conversion.reading import finite
from ..errors import LoraBridgeError, warn
from ..formats.megatron.bridge.modules import EXPERT_BIAS_NOTE, as_trained
from ..formats.megatron.names import MegatronNames
from ..models.site import Site
from ..models.spec import ModelSpec
from ..ranks import Ranks
from ..storage.raw import bytes_of, empty
from .local_slice import LocalSlice
from .lora_modules import LoraSignature, find_lora_modules
from .model import LocalModel, PipelineShare, chunks_of, known_bases, sort_models

FactorName = Literal["A", "B"]
Wholes = dict[tuple[LoraSignature, FactorName], "torch.Tensor"]


@dataclass(frozen=True)
class _Slice:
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
class _Share:
    """What one rank holds. `excluded` has a name for each pattern that has matched there."""

    slices: dict[_Slice, _Replica]
    pipeline: PipelineShare
    has_expert_bias: bool
    excluded: dict[str, str]


def from_megatron(
    chunks: Any = None,
    *,
    model: ModelLike | Any = None,
    base: ModelLike | None = None,
    dst: int = 0,
    expert_fc2: ExpertFc2 | None = None,
    exclude: Sequence[str] = (),
    group: Any = None,
) -> Adapter | None:
    """Gather the adapter of a running Megatron model onto one rank's CPU. Every rank of the group must call it.

    Args:
        chunks: The Megatron model, or its list of pipeline chunks. They may be passed as `model` instead.
        model: The base model's folder, hub id or config. It is not needed after `load_into_megatron`.
        base: Another name for that.
        dst: The global rank that gets the adapter. The others get None.
        expert_fc2: As for `open_adapter`.
        exclude: Patterns for LoRA modules to leave out, by Megatron's names.
        group: A torch.distributed group that spans the model. By default, all ranks.

    >>> adapter = lora_bridge.from_megatron(chunks, model="base")
    >>> if adapter is not None:
    ...     done = lora_bridge.convert(adapter, "gathered", to="vllm")
    """
    (chunks, model), ranks = sort_models(chunks, model, base), Ranks.of(group)
    with torch.no_grad(), ranks.explaining("Nothing was gathered."):
        if dst not in ranks.members:
            raise LoraBridgeError(f"dst is {dst}, which is no rank of the group")
        found = ranks.each(lambda: _find_base(chunks, model))
        share, values = ranks.each(
            lambda: _local_share(chunks, found.spec, ReadOptions(expert_fc2=expert_fc2, exclude=exclude))
        )
        shares = dict(zip(ranks.members, ranks.together(lambda: share), strict=True))
        _require_whole_pipeline(found.spec, [share.pipeline for share in shares.values()])
        senders = _senders(shares, dst)
        wholes = ranks.each(lambda: _allocate(list(senders)) if ranks.own == dst else {})
        device = next(chunks_of(chunks)[0].parameters()).device
        for piece, sender in senders.items():
            if ranks.own == dst:
                whole = wholes[piece.module, piece.factor]
                target = piece.slice.of(whole[piece.experts.start : piece.experts.stop] if piece.experts else whole)
                target.copy_(values[piece] if sender == dst else _receive(target, device, sender, group))
            elif ranks.own == sender:
                torch.distributed.send(values[piece].contiguous(), dst, group)
    return _adapter(found, wholes, list(shares.values()), Exclusions(exclude)) if ranks.own == dst else None


def _find_base(chunks: Any, model: ModelLike | None) -> BaseModel:
    chunk = chunks_of(chunks)[0]
    if model is None and chunk in known_bases:
        return known_bases[chunk]
    model = model or getattr(getattr(chunk, "config", None), "hf_model_id", None)  # Bridge's providers record it
    if model is None:
        raise LoraBridgeError("the model does not name its base", "Pass model=: a folder, a hub id or a config.")
    return find_base(model)


def _local_share(chunks: Any, spec: ModelSpec, options: ReadOptions) -> tuple[_Share, dict[_Slice, torch.Tensor]]:
    """What the other ranks need to know, and the values."""
    local, excluded = LocalModel(chunks, spec), Exclusions(options.exclude)
    modules, foreign = find_lora_modules(local, options.expert_fc2)
    if foreign := [name for name in foreign if not excluded(name)]:
        advice = f"Name it in {option('exclude')}."
        raise LoraBridgeError(f"{listing(foreign, 3)}: LoRA outside the language model", advice)
    slices, values = {}, {}
    for module in (module for module in modules if not excluded(module.name)):
        factors: dict[FactorName, Any] = {"A": module.a, "B": module.b}
        for name, factor in factors.items():
            experts = None if factor.shared else module.experts
            own = _Slice(module.signature, name, experts, factor.slice, dtypes.name_of(factor.values.dtype))
            slices[own] = _Replica(module.name, zlib.crc32(bytes_of(finite(factor.values, [module.name]))))
            values[own] = factor.values
    return _Share(slices, local.pipeline_share(), local.has_expert_bias(), excluded.matched), values


def _require_whole_pipeline(spec: ModelSpec, shares: Sequence[PipelineShare]) -> None:
    held = {position for share in shares for position in share.positions}
    if not held:  # bare LoRA modules, with no decoder around them
        return
    missing = [f"layer {position}" for position in MegatronNames(spec).positions if position not in held]
    if not any(share.has_embedding for share in shares):
        missing.append("the embedding")
    if not any(share.has_head for share in shares):
        missing.append("the head")
    if missing:
        raise LoraBridgeError(
            f"this is only part of the model: no rank has {listing(missing)}",
            "Pass the list of all pipeline chunks, on every rank, with a group that spans all stages.",
        )


def _senders(shares: Mapping[int, _Share], dst: int) -> dict[_Slice, int]:
    """Who sends each slice. Every rank works this out from the same data, and so raises alike."""
    senders: dict[_Slice, int] = {}
    for rank in sorted(shares, key=lambda rank: rank != dst):
        for piece, replica in shares[rank].slices.items():
            first = senders.setdefault(piece, rank)
            if shares[first].slices[piece].checksum != replica.checksum:
                raise LoraBridgeError(
                    f"the replicas of {replica.name} on ranks {first} and {rank} disagree",
                    "Finish the optimizer step and its parameter sync first.",
                )
    if not senders:
        raise LoraBridgeError("the model has no LoRA modules")
    return senders


def _allocate(slices: Sequence[_Slice]) -> Wholes:
    by_factor: dict[tuple[LoraSignature, FactorName], list[_Slice]] = {}
    for piece in slices:
        by_factor.setdefault((piece.module, piece.factor), []).append(piece)
    wholes = {}
    for (module, factor), pieces in by_factor.items():
        site, first = module.site, pieces[0]
        experts = site.batch if first.experts else 1
        if sum(len(piece.experts) if piece.experts else 1 for piece in pieces) != experts * first.slice.count:
            problem = f"the ranks do not hold all of {site.name(site.leaf)}, or hold it at different ranks or scales"
            raise LoraBridgeError(problem, "Call this on every rank of the model.")
        shape = (module.rank, site.inputs) if factor == "A" else (module.rows, module.rank)
        wholes[module, factor] = empty((experts, *shape), first.dtype)
    return wholes


def _receive(like: torch.Tensor, device: torch.device, sender: int, group: Any) -> torch.Tensor:
    values = torch.empty(like.shape, dtype=like.dtype, device=device)
    torch.distributed.recv(values, sender, group)
    return values


def _adapter(base: BaseModel, wholes: Wholes, shares: Sequence[_Share], excluded: Exclusions) -> Adapter:
    pieces: dict[Site, list[Piece]] = {}
    for module in dict.fromkeys(module for module, _ in wholes):
        site, lora = module.site, Lora(wholes[module, "A"], wholes[module, "B"][:, : module.layout.rows], module.scale)
        if module.fc2_fault_ranks:
            lora = as_trained(site, lora, module.fc2_fault_ranks)
        name, dtype = " + ".join(map(site.name, site.leaves(module.layout))), dtypes.name_of(lora.a.dtype)
        pieces.setdefault(site, []).append(Piece(name, module.layout, lora.rank, lora.scale, dtype, lora.of))
    for share in shares:
        excluded.matched |= share.excluded
    notes = excluded.notes()
    if any(share.has_expert_bias for share in shares):
        notes.append(f"the model {EXPERT_BIAS_NOTE}")
    warn(notes)
    return Adapter(
        format="live",
        spec=base.spec,
        pieces=in_model_order(base.spec, pieces),
        config=base.naming,
        notes=notes,
        notes_with_flags=notes,
        left_out=LeftOut(unmeasured=bool(excluded.matched)),  # those modules stayed on their ranks
    )
