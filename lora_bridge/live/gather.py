"""`from_megatron`: every rank describes its slices, all agree, and then each slice is sent once."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from ..adapter import Adapter, Piece, in_model_order
from ..algebra.layout import Layout
from ..algebra.lora import Lora
from ..base import dtypes
from ..base.errors import LoraBridgeError, listing
from ..base.lazy import torch
from ..base.ranks import distributed, together
from ..formats.base_model import Base, find_base
from ..formats.bridge.modules import as_trained
from ..formats.options import Exclusions, validate
from ..formats.reading import finite
from ..spec import ModelSpec, Site
from ..storage.raw import bytes_of, empty
from .model import Cut, LocalModel, chunks_of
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

    def describe() -> dict[_Slice, tuple[str, int]]:
        validate({"expert_fc2": expert_fc2}, ["expert_fc2"])
        if dst not in ranks:
            raise LoraBridgeError(f"dst is {dst}, which is no rank of the group")
        bases.append(_find_base(model, base))
        described = {}
        for piece, name, values in _slices(LocalModel(model, bases[0].spec), expert_fc2, Exclusions(exclude)):
            own[piece], described[piece] = values, (name, zlib.crc32(bytes_of(finite(values, [name]))))
        return described

    with torch.no_grad():
        owners = _owners(dict(zip(ranks, together(describe, _NOTHING_SENT, group), strict=True)), dst)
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
    return Adapter("live", spec, in_model_order(spec, blocks), naming)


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
