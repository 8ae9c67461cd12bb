"""The parallel sizes of a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ....common import limits
from ....errors import FindingKind, LoraBridgeError
from ....models.site import Site
from ...megatron.bridge.run import RunSettings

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


def recorded_sizes(run: RunSettings) -> Mapping[str, int]:
    """Those that the run records, by their names in `Sizes`."""
    sizes = {axis: run.model[field] for axis, field in SIZE_FIELDS.items() if field in run.model}
    for axis, size in sizes.items():
        if type(size) is not int or not 1 <= size <= limits.SHARDS:
            problem = f"{run.model_file} gives {SIZE_FIELDS[axis]} as {size!r}"
            raise LoraBridgeError(problem, "Copy that file from the run again.", kind=FindingKind.PARALLELISM)
    return {"etp": sizes["tp"], **sizes} if "tp" in sizes else sizes  # as in Megatron
