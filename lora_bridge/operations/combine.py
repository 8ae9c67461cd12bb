"""Combining adapters into one: an average of checkpoints, a difference, or a scaling."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from numbers import Real
from typing import Unpack

from ..adapter.adapter import Adapter, LeftOut
from ..adapter.compact import compact_site, likeness
from ..adapter.extras import refuse_extras
from ..adapter.piece import Piece, in_model_order
from ..algebra.lora import EXPERTS_AT_ONCE, Lora
from ..architectures.site import Site
from ..common import arrays, dtypes
from ..common.errors import BaseModelError, UsageError
from ..common.lazy import torch
from ..common.messages import option
from ..common.notes import log_notes
from ..conversion.base_model import common_base, find_base
from ..conversion.options import (
    ConvertOptions,
    ModelLike,
    ReadOptions,
    WriteOptions,
    declarations,
    is_alpha,
    pick,
    without,
)
from ..conversion.public import public
from ..sources.opening import AdapterLike, as_list, once_for_all_ranks, open_several
from ..storage.tasks import Progress
from ..tools.table import FormatName
from ..weights.simplifying import simplified
from .convert import Conversion, convert, require_format_takes


@public
def combine(
    adapters: AdapterLike | Sequence[AdapterLike],
    into: str | os.PathLike[str] | None = None,
    *,
    to: FormatName,
    weights: Sequence[float] | None = None,
    force: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ConvertOptions],
) -> Conversion:
    """Write the weighted sum of adapters' updates as one adapter. Its rank is the sum of theirs, or less.

    The options for reading only fill in what an adapter does not state.

    Args:
        adapters: One or a list, in any formats.
        into: The folder to write. With none, the result has the `tensors`.
        weights: One for each adapter, which may be negative. By default, the result is their mean.
        to, force, progress:
            As for `convert`.
        **options: Those of `ConvertOptions`.

    >>> half = lora_bridge.combine("adapter", "half", to="peft", weights=[0.5])
    >>> round(lora_bridge.diff("adapter", "half").error, 6)
    0.5
    """
    reading, writing, sources = pick(ReadOptions, options), pick(WriteOptions, options), as_list(adapters)
    require_format_takes(to, writing)
    terms = [
        (source, weight) for source, weight in zip(sources, _checked(weights, len(sources)), strict=True) if weight
    ]
    opened = open_several([source for source, _ in terms], reading)
    plain = list(map(simplified, opened))
    _require_alike(plain)
    total = _on_one_base(weighted_sum(plain, [weight for _, weight in terms]), plain, reading.get("model"))
    log_notes(total.notes)
    rest = without(options, *declarations(ReadOptions))
    write = partial(convert, total, into, to=to, force=force, progress=progress, **rest)
    return write() if into is None else once_for_all_ranks(sources, write)


def _on_one_base(total: Adapter, terms: Sequence[Adapter], model: ModelLike | None) -> Adapter:
    """The sum, naming the base of them all, or else the one that the user has chosen."""
    named = [term for term in terms if term.base]
    if model is None or len({(term.base, term.config.get("base_model_name_or_path")) for term in named}) < 2:
        first = next(iter(named), total)
        naming = {field: first.config.get(field) for field in ("base_model_name_or_path", "revision")}
        return replace(total, config={**total.config, **naming}, base=common_base(terms))
    chosen = find_base(model)
    return replace(total, config={**total.config, **chosen.naming}, base=chosen.location)


def _checked(weights: Sequence[float] | None, count: int) -> list[float]:
    if not count:
        raise UsageError("there is no adapter to combine")
    listed = [1 / count] * count if weights is None else list(weights)
    if len(listed) != count:
        problem = f"there are {count} adapters and {len(listed)} weights"
        raise UsageError(problem, f"Give {option('weights')} one for each, or none for the mean.")
    if not all(isinstance(weight, Real) and (not weight or is_alpha(float(weight))) for weight in listed) or not any(
        listed
    ):
        raise UsageError(f"the weights must be finite numbers, and not all 0, but are {listed}")
    return list(map(float, listed))


def _require_alike(adapters: Sequence[Adapter]) -> None:
    for number, adapter in enumerate(adapters, 1):
        if not adapter.spec.is_same_model(adapters[0].spec):
            names = (f"{one.origin.given or 'an adapter'} ({one.spec.family})" for one in (adapters[0], adapter))
            problem = f"{' and '.join(names)} are for different models"
            raise BaseModelError(problem, f"Leave out adapter {number}, or check {option('model')}.")
        refuse_extras(adapter.extras, "a sum of updates")


def weighted_sum(adapters: Sequence[Adapter], weights: Sequence[float]) -> Adapter:
    """Its rank is the sum of theirs, but pairs with the same A become one. This reads a site at a time."""
    first, spec = adapters[0], adapters[0].spec.with_towers_of(adapter.spec for adapter in adapters)
    pieces = {}
    for site in spec.sites:
        compacted = (compact_site(site, adapter.pieces.get(site, ())) for adapter in adapters)
        terms = [
            piece.with_scale(piece.scale * weight)
            for found, weight in zip(compacted, weights, strict=True)
            for piece in found
        ]
        pieces[site] = [_summed(site, group) for group in _by_their_a(site, terms)]
    if len({piece.scale for of_site in pieces.values() for piece in of_site}) > 1:
        # The ratios go into B. Where updates cancel, the rounding of a narrow dtype would be much of what is left.
        pieces = {site: list(map(_widened, of_site)) for site, of_site in pieces.items()}
    left_out = [
        partial(_times, load, weight)
        for adapter, weight in zip(adapters, weights, strict=True)
        for load in adapter.left_out.updates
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
        a = group[0].load(experts).a
        total = arrays.new_like(a, (len(experts), layout.rows, first.rank), zeroed=True, dtype="float64")
        for piece in group:  # one at a time, however many there are
            b = arrays.repeated(arrays.contiguous(piece.load(experts).b.to(a.device)), len(experts))
            for some_of_total, some in zip(total.split(EXPERTS_AT_ONCE), b.split(EXPERTS_AT_ONCE), strict=True):
                term = some.to(torch.float64, copy=True).mul_(piece.scale / first.scale)
                for part in piece.layout.parts:
                    rows = layout.view(some_of_total, part)
                    rows += piece.layout.view(term, part).reshape(rows.shape)
        return Lora(a, total, first.scale).cast(first.dtype)

    return replace(first, layout=layout, read=read, untrained=False)
