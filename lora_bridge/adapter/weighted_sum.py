"""The weighted sum of adapters' updates, as one adapter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from operator import add

from ..algebra.lora import Lora
from ..algebra.regroup import Update, regroup
from ..common import arrays, dtypes
from ..common.arrays import Array
from ..models.site import Site
from .adapter import Adapter, LeftOut
from .compact import compact_site, likeness
from .piece import Piece, in_model_order


def weighted_sum(adapters: Sequence[Adapter], weights: Sequence[float]) -> Adapter:
    """Its rank is the sum of theirs, but pairs with the same A become one. This reads a site at a time."""
    first, spec = adapters[0], adapters[0].spec.with_towers_of(adapter.spec for adapter in adapters)
    pieces = {}
    for site in spec.sites:
        own = (compact_site(site, adapter.pieces.get(site, ())) for adapter in adapters)
        terms = [
            piece.with_scale(piece.scale * weight)
            for found, weight in zip(own, weights, strict=True)
            for piece in found
        ]
        pieces[site] = [_summed(site, group) for group in _by_their_a(site, terms)]
    if len({piece.scale for own in pieces.values() for piece in own}) > 1:
        # The ratios go into B. Where updates cancel, the rounding of a narrow dtype would be much of what is left.
        pieces = {site: list(map(_widened, own)) for site, own in pieces.items()}
    left_out = [
        partial(_times, load, weight)
        for own, weight in zip(adapters, weights, strict=True)
        for load in own.left_out.updates
    ]
    return replace(
        first,
        spec=spec,
        reopen=None,
        pieces=in_model_order(spec, pieces) or first.pieces,
        notes=list(dict.fromkeys(chain.from_iterable(adapter.notes for adapter in adapters))),
        left_out=LeftOut(list(left_out), any(adapter.left_out.unmeasured for adapter in adapters)),
        changes=frozenset({"combined", *chain.from_iterable(adapter.changes for adapter in adapters)}),
        origin=replace(first.origin, other_folders=[a.origin.folder for a in adapters[1:] if a.origin.folder]),
    )


def _times(load: Callable[[], Lora], weight: float) -> Lora:
    lora = load()
    return replace(lora, scale=lora.scale * weight)


def _widened(piece: Piece) -> Piece:
    dtype = dtypes.widest([piece.dtype, "float32"])
    return replace(piece, dtype=dtype, read=lambda experts: piece.read(experts).cast(dtype))


def _by_their_a(site: Site, pieces: Sequence[Piece]) -> list[list[Piece]]:
    def have_one_a(one: Piece, other: Piece, experts: range) -> bool:
        a, b = (piece.load(experts).expand(len(experts)).a.cpu() for piece in (one, other))
        return arrays.same_bits(a, b)

    groups: list[list[Piece]] = []
    candidates: dict[bytes, list[list[Piece]]] = {}
    for piece in pieces:
        alike = candidates.setdefault(likeness(piece.read(range(1))), [])
        for group in alike:
            is_comparable = group[0].rank == piece.rank and group[0].layout.overlaps(piece.layout)
            if is_comparable and have_one_a(group[0], piece, range(site.batch)):
                group.append(piece)
                break
        else:
            groups.append([piece])
            alike.append(groups[-1])
    return groups


def _summed(site: Site, group: Sequence[Piece]) -> Piece:
    if len(group) == 1:
        return group[0]
    first, layout = _widened(group[0]), site.outputs.only({part for piece in group for part in piece.layout.parts})

    def read(experts: range) -> Lora:
        a = first.load(experts).a

        def term(piece: Piece) -> Array:
            own = Update(piece.layout, piece.load(experts).to(a.device).cast("float64"))
            return regroup([own], layout, scale=first.scale).b

        return Lora(a, reduce(add, map(term, group)).to(a.dtype), first.scale)

    return replace(first, layout=layout, read=read, untrained=False)
