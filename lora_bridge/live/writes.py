"""What one rank is about to write into its model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..conversion.fidelity import Fidelity
from ..models.site import Site
from ..weights.rounding_cost import RoundingCost


class FoldedSlice(NamedTuple):
    """What a fold does to a slice of one module: its rounding, and the squared norm of what the weights change by."""

    cost: RoundingCost
    change: float


@dataclass
class RankReport:
    """What the other ranks need to know of it.

    Attributes:
        places: For each site and part, the experts that this rank has a place for.
        unfilled: The modules and experts that the adapter has nothing for.
        fidelity: Of filling LoRA modules.
        folded: Of a fold, by site, module, expert and slice.
    """

    places: dict[tuple[Site, str], set[int]] = field(default_factory=dict)
    unfilled: list[str] = field(default_factory=list)
    fidelity: Fidelity = field(default_factory=Fidelity)
    folded: dict[tuple[Site, str, int, int], FoldedSlice] = field(default_factory=dict)

    def add_place(self, site: Site, parts: Iterable[str], experts: Collection[int]) -> None:
        """Record that this rank has a place for these."""
        for part in parts:
            self.places.setdefault((site, part), set()).update(experts)


@dataclass
class Writes:
    """The planned writes to this rank's parameters. Nothing is written until a caller runs the `steps`."""

    steps: list[Callable[[], object]] = field(default_factory=list)
    report: RankReport = field(default_factory=RankReport)

    def run(self) -> None:
        """Change the model."""
        for step in self.steps:
            step()
