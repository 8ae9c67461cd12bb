"""How much of an adapter exclusions have left out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ..algebra.lora import Lora
from ..common.text import percent
from ..errors import LoraBridgeError
from .adapter import Adapter


@dataclass(frozen=True)
class Omission:
    """What the exclusions cost."""

    fraction: float = 0.0  # the norm of what was left out over that of the whole update, as far as it can be measured
    unmeasured: bool = False  # something else was left out too

    def __bool__(self) -> bool:
        return self.fraction > 0 or self.unmeasured

    @property
    def notes(self) -> list[str]:
        """What to tell the user about it."""
        notes = []
        if self.fraction:
            notes.append(f"this is lossy, as asked: {percent(self.fraction)} of the update's norm was left out")
        if self.unmeasured:
            notes.append("this counts as lossy: tensors were left out whose effect on the model cannot be measured")
        return notes


def measure_omission(adapter: Adapter) -> Omission:
    """Measure what exclusions took. This reads what was left out and, unless that is all zeros, what was kept."""
    lost, unmeasured = 0.0, adapter.left_out.unmeasured
    for load in adapter.left_out.updates:
        try:
            lost += _squared_norm([load])
        except LoraBridgeError:  # such as NaN, which may be why it was left out
            unmeasured = True
    if not lost:
        return Omission(0.0, unmeasured)
    return Omission(math.sqrt(lost / (lost + squared_norm(adapter))), unmeasured)


def squared_norm(adapter: Adapter) -> float:
    """That of the update of all its pairs."""
    return _squared_norm(partial(piece.load_all, site) for site, piece in adapter.each_piece())


def _squared_norm(loaders: Iterable[Callable[[], Lora]]) -> float:
    return math.fsum(float(load().norms().square().sum()) for load in loaders)
