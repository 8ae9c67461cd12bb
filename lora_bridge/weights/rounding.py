"""What rounding to the base's dtype costs of an update."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..common.lazy import torch

_WORTH_A_NOTE = 0.1


class Rounding(NamedTuple):
    """Squared norms, for some rows of a matrix.

    Attributes:
        update: Of the update.
        gap: Of what the weights changed by, minus the update.
    """

    update: float
    gap: float

    @staticmethod
    def of(update: torch.Tensor, gap: torch.Tensor) -> Rounding:
        """From the values themselves."""
        return Rounding(*(float(values @ values) for values in (update.flatten(), gap.flatten())))

    @staticmethod
    def total(shares: Iterable[Rounding]) -> Rounding:
        """The rounding of all these rows together, whatever their order."""
        listed: Collection[Rounding] = list(shares)
        return Rounding(math.fsum(share.update for share in listed), math.fsum(share.gap for share in listed))

    @property
    def lost(self) -> float:
        """The norm of the rounding error over the norm of the update."""
        return math.sqrt(self.gap / self.update) if self.update else 0.0

    def notes(self, remedy: str = "serving the adapter is more exact") -> list[str]:
        """A note, if that is much."""
        if self.lost <= _WORTH_A_NOTE:
            return []
        return [f"rounding the weights is off by {self.lost:.0%} of the update: {remedy}"]
