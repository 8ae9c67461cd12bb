"""Writing the model that was trained: a checkpoint whose files, names and layout stay the base's."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from ..adapter.adapter import Adapter, measure_omission
from ..adapter.extras import BASE_WEIGHTS
from ..common import dtypes
from ..common.errors import BaseModelError, UsageError
from ..common.messages import option
from ..common.notes import skip_notes
from ..common.ranks import Ranks
from ..conversion.base_model import common_base, find_base
from ..conversion.options import (
    MergeOptions,
    ModelLike,
    PublishOptions,
    ReadOptions,
    device_of,
    must_keep_update,
    pick,
    rounding_of,
)
from ..conversion.public import public
from ..sources.opening import AdapterLike, as_list, open_several
from ..storage.checkpoint import Checkpoint, open_checkpoint
from ..storage.staging import Destination, Stage, staged
from ..storage.tasks import Progress
from ..weights.base import BaseWeights
from ..weights.identity import require_unmerged
from ..weights.merged_folder import MergedFolder
from ..weights.plan import WeightPlan, for_this_base
from ..weights.rounding import RoundingCost, rounding_lines, shares_by_kind
from ..weights.simplifying import without_edits
from .cards import merged_card
from .display import Shown


@dataclass(frozen=True)
class Merge(Shown):
    """What `merge` did.

    Attributes:
        path: The destination. A URL is a `str`.
        merged: How many tensors it changed.
        copied: How many it copied as they were.
        lost: The noise that rounding adds: the norm of the rounding error over the norm of the update.
        notes: What it found worth saying.
        share_kept: How far the weights have moved along the update. 1 is all the way.
        shares_kept: The same for each kind of module, the worst first.
    """

    path: Path | str
    merged: int
    copied: int
    lost: float
    notes: tuple[str, ...]
    share_kept: float
    shares_kept: Mapping[str, float]

    def summary(self) -> Iterator[str]:
        """What was written, and what rounding cost."""
        yield f"wrote {self.path}: {self.merged:,} tensors merged, {self.copied:,} copied"
        yield from rounding_lines(self.share_kept, self.shares_kept, self.lost)


class MergeFromOptions(ReadOptions, MergeOptions, PublishOptions):
    """For reading adapters, and merging them."""


@public
def merge(
    adapter: AdapterLike | Sequence[AdapterLike],
    destination: str | os.PathLike[str],
    *,
    force: bool = False,
    group: Any = None,
    progress: Progress | None = None,
    **options: Unpack[MergeFromOptions],
) -> Merge:
    """Write the base model with all that one adapter changes, or with the sum of several.

    Args:
        adapter: A folder, a weights file in one, a hub id, a PeftModel or an open adapter; or a list of them.
        destination: The folder or the URL to write.
        force: Replace the destination, if it is an adapter or a model.
        group: A torch.distributed group. All its ranks must then call this, and they share out the files.
        progress: Called with the bytes done and the bytes in all.
        **options: Those of `MergeFromOptions`.

    >>> done = lora_bridge.merge("adapter", "merged", model="base")
    >>> done.merged, done.lost < 1e-6
    (12, True)
    """
    reading, merging = pick(ReadOptions, options), pick(MergeOptions, options)
    ranks, where = Ranks(group), Destination.of(destination, pick(PublishOptions, options).get("public"))
    with ExitStack() as staging, ranks.explaining("Nothing was written."):
        adapters = ranks.each(lambda: open_several(as_list(adapter), reading))
        job = ranks.each(lambda: MergeJob(adapters, reading.get("model"), merging))

        def start() -> Path:
            stage = staging.enter_context(staged(where, force, job.sources))
            job.create(stage, where)
            return stage.folder

        folder = ranks.together(lambda: start() if ranks.index == 0 else Path())[0]
        ranks.together(lambda: job.output.write(folder, ranks.index, len(ranks.members), merging.get("jobs"), progress))
        costs = {matrix: cost for share in ranks.together(lambda: job.plan.costs) for matrix, cost in share.items()}
        if must_keep_update(merging):
            wider = "bfloat16" if job.is_quantised else "float32"
            way_out = f"Serve the adapter, or pass {option('dtype', wider)} for a model that holds it."
            RoundingCost.total(costs.values()).require_update_above_noise(way_out)
        ranks.together(staging.close)
    done = job.result(where.name, costs)
    if ranks.index:
        skip_notes(done.notes)
    return replace(done, notes=(*(note for one in adapters for note in one.notes), *done.notes))


class MergeJob:
    """A merge that has been checked and planned.

    Attributes:
        plan: Of the weights.
        output: Of the folder.
        sources: The folders that it reads.
        is_quantised: Some weight that it changes is.
    """

    def __init__(self, adapters: Sequence[Adapter], model: ModelLike | None, options: MergeOptions) -> None:
        base, dtype = _open_base(adapters, model), dtypes.parse(options.get("dtype"))
        weights = BaseWeights(base, find_base(base.folder).spec.with_towers_of(one.spec for one in adapters))
        dtype = dtype or (weights.dtype if weights.only_decoded else None)
        for adapter in adapters:
            require_unmerged(adapter, base.folder)
        adapters = [without_edits(for_this_base(one, weights), weights, BASE_WEIGHTS, 0) for one in adapters]
        self.plan = WeightPlan(weights, adapters, rounding_of(options), dtype, device_of(options))
        self.output = MergedFolder(base, self.plan, adapters, dtype)
        self.sources = [base.folder, *filter(None, (one.origin.folder for one in adapters))]
        self.is_quantised = any(len(self.plan.outputs[key]) > 1 for key in self.plan.model.changed)
        self._adapters = adapters
        self._omitted = [note for one in adapters for note in measure_omission(one).notes]

    def create(self, stage: Stage, destination: Destination) -> None:
        """Make the files. The base's card is among them, but on the Hub the result needs one of its own."""
        if destination.url and destination.is_on_hub:
            self.output.replace_card(merged_card(self._adapters[0], self.sources[0], destination.url).encoded())
        self.output.create(stage)

    def result(self, path: Path | str, costs: Mapping[tuple[str, str, int], RoundingCost]) -> Merge:
        """What it did, given the `costs` of the plan on all ranks."""
        total, outputs = RoundingCost.total(costs.values()), self.plan.outputs
        merged = sum(len(tensors) for key, tensors in outputs.items() if self.plan.is_changed(key))
        return Merge(
            path=path,
            merged=merged,
            copied=sum(map(len, outputs.values())) - merged,
            lost=total.noise,
            notes=(*self.output.notes, *self._omitted, *total.notes()),
            share_kept=total.share_kept,
            shares_kept=shares_by_kind((kind, cost) for (kind, _, _), cost in costs.items()),
        )


def _open_base(adapters: Sequence[Adapter], model: ModelLike | None) -> Checkpoint:
    if not adapters:
        raise UsageError("there is no adapter to merge")
    model = model or common_base(adapters)
    if not isinstance(model, str | os.PathLike):
        raise BaseModelError("a merge needs the base model's weights", f"Pass {option('model')}: a folder or a hub id.")
    return open_checkpoint(model, whole=True)
