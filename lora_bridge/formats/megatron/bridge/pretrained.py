"""The weights that a run was trained on. Its `hf_model_id` names only the model whose sizes the recipe took."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ....common import limits
from ....common.spelling import option
from ....conversion.options import ModelLike
from ....errors import FindingKind, LoraBridgeError
from ....storage.documents import read_bounded
from ....storage.file_kinds import MODEL_CONFIG
from ....storage.hub import hub_id_of
from .run import TRACKER, RunSettings, read_run

_ITERATION = re.compile(r"iter_(\d{1,12})")
_IMPORTED = "iter_0000000"  # Bridge saves a model that it imports as step 0


class TrainedOn(NamedTuple):
    """A run that names the right base, or none. `doubt` says why the one that it names may not be that."""

    run: RunSettings
    doubt: str | None = None


def trained_on(run: RunSettings, model: ModelLike | None) -> TrainedOn:
    """It raises if the base is a fine-tuning that only Megatron holds, unless the user names a `model`."""
    if run.pretrained is None or run.pretrained == run.model.get("hf_model_id"):
        return TrainedOn(run)
    folder = Path(run.pretrained)
    if os.path.isfile(folder / MODEL_CONFIG):
        return TrainedOn(_naming(run, hub_id_of(folder) or str(folder)))
    if (step := _step_of(folder)) and model is None:
        raise LoraBridgeError(
            f"the run began from step {step} of {folder}, and not from {run.model.get('hf_model_id')} as published",
            f"Export that checkpoint with Bridge's AutoBridge.export_ckpt, and pass the folder as {option('model')}.",
            kind=FindingKind.BASE,
        )
    if step:
        return TrainedOn(_naming(run, None))
    if step == 0:
        imported = read_run(folder if folder.name == _IMPORTED else folder / _IMPORTED).model
        source = {name: imported.get(name) for name in ("hf_model_id", "hf_model_revision")}
        return TrainedOn(replace(run, model={**run.model, **source}) if source["hf_model_id"] else run)
    doubt = f"the run began from {folder}, which is not here: a merge or a server needs to be told which model that is"
    return TrainedOn(run, doubt if model is None else None)


def _naming(run: RunSettings, name: str | None) -> RunSettings:
    revision = None
    if name and not os.path.isabs(name) and "@" in name:
        name, _, revision = name.partition("@")
    return replace(run, model={**run.model, "hf_model_id": name, "hf_model_revision": revision})


def _step_of(folder: Path) -> int | None:
    if named := _ITERATION.fullmatch(folder.name):
        return int(named[1])
    if not os.path.isfile(folder / TRACKER):
        return None
    text = read_bounded(folder / TRACKER, limits.CONFIG_BYTES).strip()
    return int(text[:12]) if text.isdigit() else 0  # "release" is a model that has not been trained here
