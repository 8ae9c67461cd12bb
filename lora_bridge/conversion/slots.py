"""The matrices that a target has, each with the rank, scale and dtype that it will be given."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..adapter import Adapter
from ..algebra.layout import Layout
from ..common import dtypes, limits
from ..common.spelling import option
from ..errors import LoraBridgeError
from ..models.site import Site
from .options import WriteOptions


@dataclass(frozen=True, eq=False)
class Slot:
    """A pair of factors that a target holds, for one module or for one module of every expert.

    Attributes:
        site: The site whose rows it has.
        leaf: The module's name under the site's parent.
        layout: The rows of its B, in the target's order.
        rank: Its rank. Before `at_one_rank`, that is 0 for a gap to fill with zeros.
        scale: What the target multiplies its product by.
        dtype: The dtype that it is written in.
    """

    site: Site
    leaf: str
    layout: Layout
    rank: int
    scale: float
    dtype: str

    @property
    def name(self) -> str:
        """The module's name, without the model's prefix."""
        return self.site.name(self.leaf)


class Uniform(NamedTuple):
    """Slots that all have this rank, and the scale `alpha / rank`."""

    slots: list[Slot]
    rank: int
    alpha: float


def slots_of(
    adapter: Adapter,
    modules: Callable[[Site], Mapping[str, Layout]],
    options: WriteOptions,
    required: Callable[[Site], bool] = lambda _: False,
) -> list[Slot]:
    """A slot for each of the target's `modules` that the adapter touches, and for all those of a `required` site."""
    _, first_piece = next(adapter.each_piece())
    slots = []
    for site in adapter.spec.sites:
        pieces, is_required = adapter.pieces.get(site, ()), required(site)
        if not (pieces or is_required):
            continue
        for leaf, layout in modules(site).items():
            touching = [piece for piece in pieces if piece.layout.overlaps(layout)]
            if not (touching or is_required):
                continue
            rank, alike = sum(piece.rank for piece in touching), touching or [first_piece]
            if rank > limits.RANK and not options.get("rank"):
                raise LoraBridgeError(
                    f"{site.name(leaf)} needs rank {rank}, which is above the limit of {limits.RANK}",
                    f"Merge it, or pass {option('rank')} with {option('lossy', True)}.",
                )
            dtype = dtypes.parse(options.get("dtype")) or dtypes.widest(piece.dtype for piece in alike)
            slots.append(Slot(site, leaf, layout, rank, alike[0].scale, dtype))
    return slots


def at_one_rank(slots: Sequence[Slot], options: WriteOptions, multiple_of: int = 1) -> Uniform:
    """Bring all slots to one rank and one plain alpha. Unless another is asked for, the commonest scale stays."""
    largest = max(slots, key=lambda slot: slot.rank)
    rank = options.get("rank") or math.ceil(largest.rank / multiple_of) * multiple_of
    if rank % multiple_of:
        problem = f"{option('rank', rank)} cannot be cut {multiple_of} ways"
        raise LoraBridgeError(problem, f"Choose a multiple of {multiple_of}.")
    if rank < largest.rank and not options.get("lossy"):
        raise LoraBridgeError(
            f"{largest.name} needs rank {largest.rank} in this format, which is more than {option('rank', rank)}",
            f"Raise the rank, or pass {option('lossy', True)} to keep the best approximation and see its error.",
        )
    elements_at: Counter[float] = Counter()
    for slot in slots:
        elements_at[slot.scale] += slot.site.batch * slot.layout.rows * slot.rank
    scale = elements_at.most_common(1)[0][0]
    alpha = options.get("alpha")
    if alpha and not math.isclose(alpha / rank, scale, rel_tol=1e-12):
        scale = alpha / rank
    return Uniform([replace(slot, rank=rank, scale=scale) for slot in slots], rank, alpha_of(scale, rank))


def alpha_of(scale: float, rank: int) -> float:
    """`scale · rank`, as the whole number that it was before a division, if it was one."""
    alpha = scale * rank
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha
