"""A parallel layout that divides the model."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..algebra.layout import Layout
from ..base import limits
from ..base.errors import LoraBridgeError
from ..spec import ModelSpec, Site
from .options import Wishes


@dataclass(frozen=True)
class Topology:
    """Megatron's rank order: within a pipeline stage, TP is fastest; for experts, expert TP and then EP."""

    tp: int = 1
    ep: int = 1
    pp: int = 1
    etp: int = 1

    @staticmethod
    def of(wishes: Wishes, spec: ModelSpec) -> Topology:
        topology = Topology(wishes.get("tp") or 1, wishes.get("ep") or 1, wishes.get("pp") or 1, wishes.get("etp") or 1)
        _require_divisor("--tp", topology.tp, spec.heads, "attention heads")
        _require_divisor("--pp", topology.pp, spec.layers, "layers")
        if not spec.experts and topology.ep * topology.etp > 1:
            raise LoraBridgeError(f"--ep and --etp need experts, and this {spec.family} model has none")
        _require_divisor("--ep", topology.ep, spec.experts, "experts")
        if topology.world > limits.SHARDS:
            raise LoraBridgeError(f"{topology.world} ranks are more than the limit of {limits.SHARDS}")
        return topology

    @property
    def stage(self) -> int:
        return math.lcm(self.tp, self.ep * self.etp)

    @property
    def world(self) -> int:
        return self.stage * self.pp

    def ways(self, site: Site) -> int:
        return 1 if site.split == "none" else self.etp if site.experts else self.tp

    def check(self, site: Site, layout: Layout) -> None:
        flag, ways = "--etp" if site.experts else "--tp", self.ways(site)
        name = site.name(next(iter(site.modules)))
        if site.split == "columns":
            _require_divisor(flag, ways, site.inputs, f"inputs of {name}")
        else:
            for size in [size for _, size in layout.concatenated().runs] if site.split == "parts" else [layout.rows]:
                _require_divisor(flag, ways, size, f"rows of {name}")


def _require_divisor(flag: str, count: int, size: int, what: str) -> None:
    if size % count:
        raise LoraBridgeError(f"{flag} {count} does not divide the {size} {what}", "Choose a divisor.")
