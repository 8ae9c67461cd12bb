"""Writing the model that was trained: a checkpoint whose files, names and layout stay the base's."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..adapter import Adapter, ExtraKind
from ..adapter.adapter import ExpertPacking, LayerNumbering, Orientation, RowOrder
from ..adapter.left_out import measure_omission
from ..common import dtypes, limits
from ..common.lazy import torch
from ..common.spelling import option
from ..common.text import listing
from ..conversion.base_model import find_base, recorded_base
from ..conversion.options import DtypeName, ExpertFc2, ModelLike, ReadOptions, WriteOptions
from ..errors import LoraBridgeError, explain_os_errors, warn
from ..formats.opening import AdapterLike, as_list, open_several
from ..ranks import Ranks
from ..storage.checkpoint import Checkpoint, open_checkpoint
from ..storage.staging import staged
from ..storage.tasks import Progress
from ..weights.base import BaseWeights
from ..weights.merged_folder import MergedFolder
from ..weights.plan import WeightPlan
from ..weights.rounding import Rounding
from ..weights.simplifying import without_edits


@dataclass(frozen=True)
class Merge:
    """What `merge` did.

    Attributes:
        path: The destination.
        merged: How many tensors it changed.
        copied: How many it copied as they were.
        lost: The norm of the rounding error over the norm of the update.
        notes: What it found worth saying.
    """

    path: Path
    merged: int
    copied: int
    lost: float
    notes: tuple[str, ...]


@explain_os_errors
def merge(
    adapter: AdapterLike | Sequence[AdapterLike],
    destination: str | os.PathLike[str],
    *,
    force: bool = False,
    group: Any = None,
    progress: Progress | None = None,
    dtype: DtypeName | torch.dtype | None = None,
    jobs: int | None = None,
    model: ModelLike | None = None,
    exclude: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    orientation: Orientation | None = None,
    packing: ExpertPacking | None = None,
    row_order: RowOrder | None = None,
    source_alpha: float | None = None,
    source_tp: int | None = None,
    source_etp: int | None = None,
    expert_fc2: ExpertFc2 | None = None,
    layer_numbering: LayerNumbering | None = None,
) -> Merge:
    """Write the base model with all that one adapter changes, or with the sum of several.

    Args:
        adapter: A folder, a weights file in one, a hub id, a PeftModel or an open adapter; or a list of them.
        destination: The folder to write.
        force: Replace the destination, if it is an adapter or a model.
        group: A torch.distributed group. All its ranks must then call this, and they share out the files.
        progress: Called with the bytes done and the bytes in all.
        dtype: Write a model that is not quantised, in this dtype. By default, each tensor stays as the base has it.
        jobs: How many threads work. By default, one for each core that the process may use, within about 4 GB.
        model: The base model's folder or hub id. By default, the one that the adapter names.
        exclude, include, orientation, packing, row_order, source_alpha, source_tp, source_etp, expert_fc2,
        layer_numbering:
            As for `open_adapter`.

    >>> done = lora_bridge.merge("adapter", "merged", model="base")
    >>> done.merged, done.lost < 1e-6
    (12, True)
    """
    options, ranks, path = ReadOptions.pick(locals()), Ranks(group), Path(os.path.expanduser(destination))
    plain_dtype = dtypes.parse(WriteOptions(dtype=dtype).dtype)
    if jobs is not None and not (type(jobs) is int and 1 <= jobs <= limits.JOBS):
        raise LoraBridgeError(f"{option('jobs')} must be an int from 1 to {limits.JOBS}, not {jobs!r}")
    with ExitStack() as staging, ranks.explaining("Nothing was written."):
        adapters = ranks.each(lambda: open_several(as_list(adapter), options))
        base = ranks.each(lambda: _open_base(adapters, model))
        spec = ranks.each(lambda: find_base(base.folder).spec.with_towers_of(one.spec for one in adapters))
        weights = ranks.each(lambda: BaseWeights(base, spec))
        adapters = ranks.each(lambda: [without_edits(one, weights, [ExtraKind.BASE_COPY], 0) for one in adapters])
        plan = ranks.each(lambda: WeightPlan(weights, adapters, plain_dtype))
        output = ranks.each(lambda: MergedFolder(base, plan, adapters, plain_dtype))
        omitted = ranks.each(lambda: [note for one in adapters for note in measure_omission(one).notes])

        def start() -> Path:
            sources = [base.folder, *filter(None, (one.origin.folder for one in adapters))]
            stage = staging.enter_context(staged(path, force, sources))
            output.create(stage)
            return stage.folder

        folder = ranks.together(lambda: start() if ranks.index == 0 else path)[0]
        ranks.together(lambda: output.write(folder, ranks.index, len(ranks.members), jobs, progress))
        by_matrix = {matrix: own for share in ranks.together(lambda: plan.rounding) for matrix, own in share.items()}
        ranks.together(staging.close)
    rounding = Rounding.total(by_matrix.values())
    merged = sum(len(outputs) for key, outputs in plan.outputs.items() if plan.is_changed(key))
    notes = [
        *output.notes,
        *omitted,
        *rounding.notes(f"{option('dtype', 'float32')} keeps it, as does serving the adapter"),
    ]
    if ranks.index == 0:
        warn(notes)
    every_note = (*(note for one in adapters for note in one.notes), *notes)
    return Merge(path, merged, sum(map(len, plan.outputs.values())) - merged, rounding.lost, every_note)


def _open_base(adapters: Sequence[Adapter], model: ModelLike | None) -> Checkpoint:
    if not adapters:
        raise LoraBridgeError("there is no adapter to merge")
    named = sorted(filter(None, {recorded_base(one.config) for one in adapters}))
    if len(named) > 1 and not model:
        raise LoraBridgeError(f"the adapters name different bases: {listing(named)}", f"Pass {option('model')}.")
    model = model or next(iter(named), None)
    if not isinstance(model, str | os.PathLike):
        raise LoraBridgeError(
            "a merge needs the base model's weights", f"Pass {option('model')}: a folder or a hub id."
        )
    return open_checkpoint(model)
