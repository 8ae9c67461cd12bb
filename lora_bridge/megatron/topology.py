"""Parallel layouts: one that divides the model, and the sizes that a run had."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..algebra.layout import Layout
from ..architectures.site import Site
from ..architectures.spec import ModelSpec
from ..common import limits
from ..common.errors import LimitError, TargetError
from ..common.messages import option
from ..conversion.options import ParallelOptions, WriteOptions, declarations
from .model_types import Split

PARALLEL_OPTIONS = tuple(declarations(ParallelOptions))


@dataclass(frozen=True)
class Topology:
    """Megatron's rank order: within a pipeline stage, TP is fastest; for experts, expert TP and then EP."""

    tp: int = 1
    ep: int = 1
    pp: int = 1
    etp: int = 1

    @staticmethod
    def of(options: WriteOptions, spec: ModelSpec) -> Topology:
        """The one that the options ask for."""
        topology = Topology(
            options.get("tp") or 1, options.get("ep") or 1, options.get("pp") or 1, options.get("etp") or 1
        )
        _require_divisor("tp", topology.tp, spec.heads, "attention heads")
        _require_divisor("pp", topology.pp, spec.layers, "layers")
        if not spec.experts and topology.ep * topology.etp > 1:
            problem = f"{option('ep')} and {option('etp')} need experts, and this {spec.family} model has none"
            raise TargetError(problem)
        _require_divisor("ep", topology.ep, spec.experts, "experts")
        if topology.world > limits.SHARDS:
            raise LimitError(f"{topology.world} ranks are more than the limit of {limits.SHARDS}")
        return topology

    @property
    def stage_size(self) -> int:
        """How many ranks a pipeline stage has."""
        return math.lcm(self.tp, self.ep * self.etp)

    @property
    def world(self) -> int:
        """How many ranks there are."""
        return self.stage_size * self.pp

    def ranks_of(self, site: Site) -> int:
        """How many ranks share the site's matrix, whether or not they cut it."""
        return self.etp if site.experts else self.tp

    def require_even_cut(self, site: Site, rows: Layout, split: Split) -> None:
        """Raise unless those ranks can share these rows of the site, or its inputs."""
        keyword, ranks, name = "etp" if site.experts else "tp", self.ranks_of(site), site.name(site.leaf)
        if ranks == 1 or split is Split.NONE:
            return
        if split is Split.COLUMNS:
            _require_divisor(keyword, ranks, site.inputs, f"inputs of {name}")
            return
        for size in rows.sizes if split is Split.PARTS else [rows.rows]:
            _require_divisor(keyword, ranks, size, f"rows of {name}")


def _require_divisor(keyword: str, count: int, size: int, what: str) -> None:
    if size % count:
        raise TargetError(f"{option(keyword, count)} does not divide the {size} {what}", "Choose a divisor.")


SIZE_FIELDS = {
    "tp": "tensor_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "ep": "expert_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
}


class ParallelSizes(NamedTuple):
    """How many ranks each kind of parallelism spans."""

    tp: int = 1
    etp: int = 1
    ep: int = 1
    pp: int = 1
    cp: int = 1

    def of(self, site: Site) -> int:
        """How many ranks share one of the site's matrices."""
        return self.etp if site.experts else self.tp
