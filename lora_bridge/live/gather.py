"""`from_megatron`: every rank describes its slices, all agree, and then each slice is sent once."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from ..adapter import Adapter, LeftOut, Piece, in_model_order
from ..algebra.layout import Layout
from ..algebra.lora import Lora
from ..base import dtypes
from ..base.errors import LoraBridgeError, listing, warn
from ..base.lazy import torch
from ..base.ranks import distributed, together
from ..formats.base_model import Base, find_base
from ..formats.bridge.modules import EXPERT_BIAS_NOTE, as_trained
from ..formats.options import Exclusions, validate
from ..formats.reading import finite
from ..spec import ModelSpec, Site
from ..storage.raw import bytes_of, empty
from .model import Cut, LocalModel, Stage, chunks_of
from .ports import find_ports

_NOTHING_SENT = "Nothing was gathered."
_bases: WeakKeyDictionary[Any, Base] = WeakKeyDictionary()


def remember_base(model: Any, adapter: Adapter) -> None:
    """So that `from_megatron` needs no `base` after `load_into_megatron`."""
    _bases[chunks_of(model)[0]] = find_base(adapter.spec.config, adapter.config)


@dataclass(frozen=True)
class _Module:
    site: int  # its index in the spec
    layout: Layout
    rows: int
    rank: int
    scale: float
    odd_ways: int


@dataclass(frozen=True)
class _Slice:
    module: _Module
    factor: int  # 0 for A, 1 for B
    experts: range | None  # None: all share it
    cut: Cut
    dtype: str


@dataclass(frozen=True)
class _Share:
    """What one rank holds."""

    slices: dict[_Slice, tuple[str, int]]  # with each one's name and checksum
    stage: Stage
    has_expert_bias: bool
    excluded: dict[str, str]  # for each pattern that matched, one name


def from_megatron(
    model: Any,
    *,
    base: Any = None,
    dst: int = 0,
    expert_fc2: str | None = None,
    exclude: Sequence[str] = (),
    group: Any = None,
) -> Adapter | None:
    """The model's adapter, on the CPU of global rank `dst`, and None elsewhere. Every rank of `group` must call it.

    `base` is the Hugging Face model's folder, hub id or config. `exclude` leaves out LoRA modules by Megatron's names.
    """
    dist = torch.distributed
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD) if distributed() else [0]
    me = dist.get_rank() if distributed() else 0
    own: dict[_Slice, torch.Tensor] = {}
    bases: list[Base] = []

    def describe() -> _Share:
        validate({"expert_fc2": expert_fc2}, ["expert_fc2"])
        if dst not in ranks:
            raise LoraBridgeError(f"dst is {dst}, which is no rank of the group")
        bases.append(_find_base(model, base))
        local, excluded, slices = LocalModel(model, bases[0].spec), Exclusions(exclude), {}
        for piece, name, values in _slices(local, expert_fc2, excluded):
            own[piece], slices[piece] = values, (name, zlib.crc32(bytes_of(finite(values, [name]))))
        return _Share(slices, local.stage(), local.has_expert_bias(), excluded.matched)

    with torch.no_grad():
        shares = together(describe, _NOTHING_SENT, group)
        _require_whole_pipeline(bases[0].spec, [share.stage for share in shares])
        owners = _owners({rank: share.slices for rank, share in zip(ranks, shares, strict=True)}, dst)
        spec, _, naming = bases[0]
        wholes: dict[_Module, list[torch.Tensor]] = {}
        together(lambda: wholes.update(_allocate(spec, list(owners))) if me == dst else None, _NOTHING_SENT, group)
        device = next(chunks_of(model)[0].parameters()).device
        for piece, owner in owners.items():
            if me == dst:
                whole = wholes[piece.module][piece.factor]
                target = piece.cut.of(whole[piece.experts.start : piece.experts.stop] if piece.experts else whole)
                values = own[piece] if owner == me else torch.empty(target.shape, dtype=target.dtype, device=device)
                if owner != me:
                    dist.recv(values, owner, group)
                target.copy_(values)
            elif me == owner:
                dist.send(own[piece].contiguous(), dst, group)
    if me != dst:
        return None
    blocks: dict[Site, list[Piece]] = {}
    for module, (a, b) in wholes.items():
        blocks.setdefault(spec.sites[module.site], []).append(_piece(spec.sites[module.site], module, a, b))
    excluded = Exclusions(exclude)
    excluded.matched = {pattern: name for share in shares for pattern, name in share.excluded.items()}
    notes = excluded.notes()
    if any(share.has_expert_bias for share in shares):
        notes.append(f"the model {EXPERT_BIAS_NOTE}")
    warn(notes)
    left_out = LeftOut(unmeasured=bool(excluded.matched))  # those modules stayed on their ranks
    return Adapter("live", spec, in_model_order(spec, blocks), naming, notes=notes, left_out=left_out)


def _require_whole_pipeline(spec: ModelSpec, stages: Sequence[Stage]) -> None:
    held = frozenset[int]().union(*(stage.layers for stage in stages))
    if not held:  # bare LoRA modules, with no decoder around them
        return
    missing = [f"layer {layer}" for layer in range(spec.layers) if layer not in held]
    if not any(stage.first for stage in stages):
        missing.append("the embedding")
    if not any(stage.last for stage in stages):
        missing.append("the head")
    if missing:
        raise LoraBridgeError(
            f"this is only part of the model: no rank has {listing(missing)}",
            "Pass the list of all pipeline chunks, on every rank, with a group that spans all stages.",
        )


def _find_base(model: Any, base: Any) -> Base:
    chunk = chunks_of(model)[0]
    if base is None and chunk in _bases:
        return _bases[chunk]
    base = base or getattr(getattr(chunk, "config", None), "hf_model_id", None)  # Bridge's providers record it
    if base is None:
        raise LoraBridgeError("the model does not name its base", "Pass base=: a folder, a hub id or a config.")
    return find_base(base)


def _slices(
    model: LocalModel, expert_fc2: str | None, excluded: Exclusions
) -> Iterator[tuple[_Slice, str, torch.Tensor]]:
    ports, foreign = find_ports(model, expert_fc2)
    if foreign := [name for name in foreign if not excluded(name)]:
        raise LoraBridgeError(f"{listing(foreign, 3)}: LoRA outside the language model", "Name it in exclude=[...].")
    index = {site: number for number, site in enumerate(model.spec.sites)}
    for port in (port for port in ports if not excluded(port.name)):
        module = _Module(index[port.site], port.layout, port.rows, port.rank, port.scale, port.odd_ways)
        for number, factor in enumerate((port.a, port.b)):
            dtype = dtypes.name_of(factor.values.dtype)
            yield (
                _Slice(module, number, None if factor.shared else port.experts, factor.cut, dtype),
                port.name,
                factor.values,
            )


def _owners(described: dict[int, dict[_Slice, tuple[str, int]]], dst: int) -> dict[_Slice, int]:
    """Who sends each slice. Every rank works this out from the same data, and so raises alike."""
    owners: dict[_Slice, int] = {}
    for rank in sorted(described, key=lambda rank: rank != dst):
        for piece, (name, checksum) in described[rank].items():
            first = owners.setdefault(piece, rank)
            if described[first][piece][1] != checksum:
                raise LoraBridgeError(
                    f"the replicas of {name} on ranks {first} and {rank} disagree",
                    "Finish the optimizer step and its parameter sync first.",
                )
    if not owners:
        raise LoraBridgeError("the model has no LoRA modules")
    return owners


def _allocate(spec: ModelSpec, slices: Sequence[_Slice]) -> dict[_Module, list[torch.Tensor]]:
    by_factor: dict[tuple[_Module, int], list[_Slice]] = {}
    for piece in slices:
        by_factor.setdefault((piece.module, piece.factor), []).append(piece)
    wholes: dict[_Module, list[torch.Tensor]] = {}
    for (module, factor), pieces in by_factor.items():
        site = spec.sites[module.site]
        experts = site.batch if pieces[0].experts else 1
        if sum(len(piece.experts or [0]) for piece in pieces) != experts * pieces[0].cut.count:
            problem = (
                f"the ranks do not hold all of {site.path}'s {site.megatron}, or hold it at different ranks or scales"
            )
            raise LoraBridgeError(problem, "Call this on every rank of the model.")
        shape = (module.rows, module.rank) if factor else (module.rank, site.inputs)
        wholes.setdefault(module, []).append(empty((experts, *shape), pieces[0].dtype))
    return wholes


def _piece(site: Site, module: _Module, a: torch.Tensor, b: torch.Tensor) -> Piece:
    lora = Lora(a, b[:, : module.layout.rows], module.scale)
    if module.odd_ways:
        lora = as_trained(site, lora, module.odd_ways)
    name = f"decoder.layers.{site.layer}.{site.megatron}" if site.layer is not None else site.megatron
    return Piece(name, module.layout, lora.rank, lora.scale, dtypes.name_of(a.dtype), lora.of)
