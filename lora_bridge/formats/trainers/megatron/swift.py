"""ms-swift's Megatron trainer: the checkpoint in `checkpoint-N/iter_N`, and the run's `checkpoint-N/args.json`."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ....adapter import Adapter
from ....conversion.format import Reader
from ....conversion.source import Source
from ....storage.documents import read_config
from ...megatron.bridge.read import read_torch_dist
from ...megatron.bridge.run import RUN_CONFIG, RunSettings, scalars
from .folders import matching
from .sizes import SIZE_FIELDS

_ARGUMENTS = "args.json"
_ITERATION = re.compile(r"iter_\d+")


def detect(path: Path) -> Path | None:
    """A step's one iteration, if it has tensors. A step that has PEFT's file too is read as that."""
    iterations = list(matching(path, _ITERATION)) if os.path.isfile(path / _ARGUMENTS) else []
    if len(iterations) != 1 or os.path.exists(iterations[0] / RUN_CONFIG) or not any(iterations[0].glob("*.distcp")):
        return None
    return iterations[0]


def read(source: Source) -> Adapter:
    """What `detect` has found."""
    path = Path(os.path.abspath(source.found)).parent / _ARGUMENTS
    arguments = scalars(read_config(path))
    names = {"alpha": "lora_alpha", "dim": "lora_rank", "use_rslora": "use_rslora"}
    peft = {ours: arguments[theirs] for ours, theirs in names.items() if theirs in arguments}
    # `model` may be an id on ModelScope, and `model_dir` is where it was downloaded to.
    folder = arguments.get("model_dir")
    base = folder if isinstance(folder, str) and os.path.isdir(folder) else arguments.get("model")
    model = {**arguments, SIZE_FIELDS["etp"]: 1, "hf_model_id": base}  # its LoRA allows no other expert TP
    return read_torch_dist(source, RunSettings(peft, scalars(model), peft_file=path, model_file=_ARGUMENTS))


READER = Reader(detect, read, "ms-swift's Megatron checkpoint", hub_files=(_ARGUMENTS,))
