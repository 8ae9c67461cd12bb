"""An update that is not loaded yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..algebra.layout import Layout
from ..algebra.lora import Lora, TorchLora, Update, regroup
from ..architectures.site import Site
from ..architectures.spec import ModelSpec
from ..common.lazy import torch
from .permutations import Permutation

# How a source holds a piece: one pair; all experts packed in one; a pair for each expert; or with an axis of experts.
Form = Literal["plain", "fused", "per-expert", "stacked"]
# What can be done to values, besides moving them.
Change = Literal[
    "biases added up",
    "cast",
    "combined",
    "filled with zeros",
    "fused",
    "merged in part",
    "modules left out",
    "padded",
    "rescaled",
    "rows made low-rank",
    "spare rank seeded",
    "start subtracted",
    "trimmed",
    "truncated",
]


@dataclass(frozen=True, eq=False)
class Piece:
    """Rows of a site that share one A, grouped as the source grouped them.

    Attributes:
        name: The module, as the source calls it.
        layout: The rows of its B.
        rank: The rank of its factors.
        scale: What their product is multiplied by.
        dtype: The dtype in which they load.
        read: Gives the factors of a run of the site's experts, in numpy or in torch.
        form: How the source holds it.
        key: One of its As, as the source calls it.
        absent_experts: How many experts the source does not adapt. They load as zeros.
        untrained: B is all zeros. That is known only after compacting.
        permutation: The order in which the source holds its rows, if loading undoes one.
    """

    name: str
    layout: Layout
    rank: int
    scale: float
    dtype: str
    read: Callable[[range], Lora]
    form: Form = "plain"
    key: str = ""
    absent_experts: int = 0
    untrained: bool = False
    permutation: Permutation | None = None

    @property
    def leaf(self) -> str:
        """The last segment of its name."""
        return self.name.rpartition(".")[2]

    def load(self, experts: range) -> TorchLora:
        """The factors of a run of experts, in torch."""
        return self.read(experts).in_torch()

    def load_all(self, site: Site) -> TorchLora:
        """Its factors, with an entry for every expert."""
        return self.load(range(site.batch)).expand(site.batch)

    def undoing(self, permutation: Permutation, site: Site) -> Piece:
        """The update that this stands for, given that its source holds rows in that order."""

        def read(experts: range) -> Lora:
            lora = self.read(experts)
            return replace(lora, b=permutation.undo(site, lora.b))

        return replace(self, read=read, permutation=permutation) if permutation.touches(site, self.layout) else self

    def with_scale(self, scale: float) -> Piece:
        """The same factors at another scale."""
        return replace(self, scale=scale, read=lambda experts: replace(self.read(experts), scale=scale))

    def only(self, parts: Iterable[str]) -> Piece:
        """The same update on some of its rows."""
        layout = self.layout.only(set(parts))
        return replace(
            self, layout=layout, read=lambda experts: regroup([Update(self.layout, self.read(experts))], layout)
        )


def load_updates(site: Site, pieces: Iterable[Piece], experts: range | None = None) -> list[Update[torch.Tensor]]:
    """The pieces' values, for some of the site's experts or for all."""
    return [Update(piece.layout, piece.load(experts or range(site.batch))) for piece in pieces]


def in_model_order(spec: ModelSpec, pieces: Mapping[Site, Sequence[Piece]]) -> dict[Site, Sequence[Piece]]:
    """Sites and pieces in an order that does not depend on the source's, so that output doesn't either."""
    return {site: in_part_order(site, pieces[site]) for site in spec.sites if pieces.get(site)}


def in_part_order(site: Site, pieces: Iterable[Piece]) -> list[Piece]:
    """The pieces, sorted in the order of the site's parts."""
    return sorted(pieces, key=lambda piece: min(map(site.outputs.parts.index, piece.layout.parts)))
