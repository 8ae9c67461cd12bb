"""How much of an update rounding has kept, and how much noise it has added."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..common.lazy import torch
from ..common.spelling import option
from ..errors import FindingKind, LoraBridgeError

NOISE_LIMIT = 14  # times the update's norm. docs/merging.md has the measurements
_LEAST_SHARE, _LEAST_SHARE_WITHOUT_A_NOTE = 0.5, 0.9


class RoundingCost(NamedTuple):
    """Sums over some elements. The gap is what the weights changed by, minus the update.

    Attributes:
        update: Of the update's squares.
        gap: Of the gap's squares.
        along: Of the products of the two.
    """

    update: float
    gap: float
    along: float

    @staticmethod
    def of(update: torch.Tensor, gap: torch.Tensor) -> RoundingCost:
        """From the values themselves."""
        update, gap = update.flatten().to(gap.dtype), gap.flatten()
        return RoundingCost(float(update @ update), float(gap @ gap), float(update @ gap))

    @staticmethod
    def total(costs: Iterable[RoundingCost]) -> RoundingCost:
        """That of all these elements together, whatever their order."""
        return RoundingCost(*map(math.fsum, zip((0.0, 0.0, 0.0), *costs, strict=True)))

    @property
    def noise(self) -> float:
        """The norm of the rounding error over the norm of the update."""
        return math.sqrt(self.gap / self.update) if self.update else 0.0

    @property
    def share_kept(self) -> float:
        """How far the weights have moved along the update: 1 is all the way."""
        return 1 + self.along / self.update if self.update else 1.0

    def notes(self) -> list[str]:
        """For a result that was asked for, or that cannot be refused."""
        if self.noise > NOISE_LIMIT:
            return [f"rounding adds noise of {self.noise:.3g} times the update's norm, which drowns the update"]
        if self.share_kept < _LEAST_SHARE_WITHOUT_A_NOTE:
            return [f"rounding keeps {self.share_kept:.0%} of the update"]
        return []

    def require_update_above_noise(self, way_out: str) -> None:
        """Raise if dithering's noise would cost over a quarter of the adapter's effect, or it moved too few weights."""
        if self.noise > NOISE_LIMIT:
            found = (
                f"adds noise of {self.noise:.3g} times its norm, and above {NOISE_LIMIT} that spoils what was trained"
            )
        elif self.share_kept < _LEAST_SHARE:
            found = f"keeps {self.share_kept:.0%} of it"
        else:
            return
        raise LoraBridgeError(
            f"the update is too small for the base's number format: rounding {found}",
            way_out,
            f"To go on all the same, pass {option('lossy', True)}.",
            kind=FindingKind.ROUNDING,
        )


def shares_by_kind(costs: Iterable[tuple[str, RoundingCost]]) -> Mapping[str, float]:
    """The share that is kept of the update of each kind of module, the furthest from all of it first."""
    by_kind: dict[str, list[RoundingCost]] = {}
    for kind, cost in costs:
        by_kind.setdefault(kind, []).append(cost)
    totals = {kind: RoundingCost.total(listed) for kind, listed in sorted(by_kind.items())}
    shares = [(kind, total.share_kept) for kind, total in totals.items() if total.update]
    return dict(sorted(shares, key=lambda pair: -abs(1 - pair[1])))
