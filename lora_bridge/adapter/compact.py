"""Undo what files forget: which rank columns are padding, which are block-diagonal, and which As are one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..algebra.layout import Layout
from ..algebra.lora import Lora, Update, regroup
from ..architectures.site import Site
from ..common import arrays
from ..common.messages import listing
from ..storage.tasks import Task, run_all
from .adapter import Adapter
from .piece import Change, Piece, in_part_order


class SampleMisled(Exception):
    """Factors that were equal for the first expert differ for a later one. Compact again without `trust_sample`."""


@dataclass(frozen=True)
class _Strand:
    """Some rank columns of a piece, on the rows where they matter."""

    piece: Piece
    layout: Layout
    columns: tuple[int, ...]

    @property
    def whole(self) -> bool:
        """Whether it is all of its piece."""
        return self.layout == self.piece.layout and len(self.columns) == self.piece.rank

    def of(self, lora: Lora) -> Lora:
        """Its share of the piece's factors."""
        if len(self.columns) < lora.rank:
            columns = list(self.columns)
            lora = Lora(lora.a[:, columns], lora.b[:, :, columns], lora.scale)
        return regroup([Update(self.piece.layout, lora)], self.layout)


def compact(adapter: Adapter, trust_sample: bool = False) -> Adapter:
    """The same update at the least rank that needs no arithmetic.

    One expert is usually enough to prove that nothing can be dropped or united. With `trust_sample`, it also stands
    for the rest where its As are equal, which saves a pass over the file; loading then verifies that.
    """

    compacted: dict[Site, list[list[_Strand]]] = {}

    def work(site: Site) -> Task:
        compacted[site] = _group(adapter.pieces[site], range(site.batch), trust_sample)
        yield 1

    # Tensors in memory stay on the caller's thread, and so on its CUDA stream.
    run_all(map(work, adapter.pieces), threads=2 if adapter.origin.folder else 1)
    by_site = {site: _joined(site, compacted[site]) for site in adapter.pieces}
    columns = sum(len(strand.columns) for groups in compacted.values() for group in groups for strand in group)
    trimmed = 0 < columns < sum(piece.rank for pieces in adapter.pieces.values() for piece in pieces)
    notes = []
    if untrained := [piece.name for pieces in by_site.values() for piece in pieces if piece.untrained]:
        notes.append(untrained_note(untrained))
    if empty := [adapter.pieces[site][0].name for site, pieces in by_site.items() if not pieces]:
        notes.append(f"A and B are all zeros in {listing(empty, 2)}: no effect on the model")
    # With nothing else left, the zeros stay, so that there is still an adapter.
    remaining = {site: pieces for site, pieces in by_site.items() if pieces} or adapter.pieces
    changes: frozenset[Change] = frozenset(["trimmed"] if trimmed else [])
    return replace(adapter, pieces=remaining, changes=adapter.changes | changes).noting(*notes)


def compact_site(site: Site, pieces: Sequence[Piece], experts: range | None = None) -> list[Piece]:
    """One site's pieces, compacted as far as these experts allow."""
    return _joined(site, _group(pieces, experts or range(site.batch), trust_sample=False))


def _group(pieces: Sequence[Piece], experts: range, trust_sample: bool) -> list[list[_Strand]]:
    groups = _survey(pieces, experts[:1])
    if groups is not None:
        strands = [strand for group in groups for strand in group]
        nothing_to_drop = len(strands) == len(pieces) and all(strand.whole for strand in strands)
        nothing_to_unite = len(groups) == len(strands)
        if nothing_to_drop and (nothing_to_unite or trust_sample):
            return groups
    return _survey(pieces, experts, final=True) or []


def _joined(site: Site, groups: Sequence[Sequence[_Strand]]) -> list[Piece]:
    return in_part_order(site, [_join(site, group) for group in groups])


def untrained_note(names: Sequence[str]) -> str:
    """The note for modules that are as they were before training."""
    return f"B is all zeros, as before training, in {listing(names, 2)}: no effect on the model"


def _survey(pieces: Sequence[Piece], experts: range, final: bool = False) -> list[list[_Strand]] | None:
    """The strands, grouped by their A. None if these experts are untrained, and others might not be."""
    groups: list[list[_Strand]] = []
    candidates: dict[bytes, list[tuple[Lora, list[_Strand]]]] = {}
    for piece in pieces:
        lora = piece.read(experts)
        strands = _strands_of(piece, lora)
        if not final and (not strands or strands[0].piece.untrained):
            return None
        for strand in strands:
            factors = strand.of(lora)
            alike = candidates.setdefault(likeness(factors), [])
            for first, group in alike:
                apart = not any(strand.layout.overlaps(other.layout) for other in group)
                if apart and piece.dtype == group[0].piece.dtype and _same_a(first, factors):
                    group.append(strand)
                    break
            else:
                groups.append([strand])
                alike.append((factors, groups[-1]))
    return groups


def _strands_of(piece: Piece, lora: Lora) -> list[_Strand]:
    """Partition the rank columns by the parts that they reach."""
    used = arrays.any_nonzero(lora.a, (0, 2))
    reach = {part: arrays.any_nonzero(piece.layout.view(lora.b, part), (0, 1, 2)) for part in piece.layout.parts}
    trained = any(any(columns) for columns in reach.values())
    by_parts: dict[tuple[str, ...], list[int]] = {}
    for column in range(piece.rank):
        if trained:
            parts = tuple(part for part, columns in reach.items() if columns[column])
        else:  # an all-zero B is where training starts, and its A is worth keeping
            parts = piece.layout.parts if used[column] else ()
        if parts:
            by_parts.setdefault(parts, []).append(column)
    piece = replace(piece, untrained=not trained)
    return [_Strand(piece, piece.layout.only(parts), tuple(columns)) for parts, columns in by_parts.items()]


def _same_a(one: Lora, other: Lora) -> bool:
    return one.scale == other.scale and arrays.same_bits(one.a, other.a)


def _join(site: Site, group: Sequence[_Strand]) -> Piece:
    first = group[0]
    if len(group) == 1 and first.whole:
        return first.piece
    layout = site.outputs.only([part for strand in group for part in strand.layout.parts])

    def load(experts: range) -> Lora:
        loras = [strand.of(strand.piece.read(experts)) for strand in group]
        if not all(_same_a(loras[0], lora) for lora in loras[1:]):
            raise SampleMisled(first.piece.name)
        parts = arrays.alike([lora.b for lora in loras])
        b = arrays.new_like(parts[0], (max(map(len, parts)), layout.rows, loras[0].rank))
        for strand, rows in zip(group, parts, strict=True):
            layout.place(b, strand.layout, rows)
        return Lora(loras[0].a, b, loras[0].scale)

    return replace(
        first.piece,
        layout=layout,
        rank=len(first.columns),
        read=load,
        untrained=all(strand.piece.untrained for strand in group),
    )


def likeness(lora: Lora) -> bytes:
    """A few values of A. Only factors in which these are equal need comparing whole."""
    return bytes(arrays.bytes_of(lora.a[0, 0, :16]))
