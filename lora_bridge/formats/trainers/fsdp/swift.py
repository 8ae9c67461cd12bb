"""The file of PEFT-like keys that ms-swift's Megatron trainer exports with each step."""

from __future__ import annotations

import os
from pathlib import Path

from ....adapter import Adapter
from ....conversion.format import Reader
from ....conversion.source import WEIGHTS_FILE, Source
from ....storage.documents import read_config
from ...peft.names import is_megatron_trainers_key
from ...peft.read import open_weights, read_tensors

_ARGUMENTS = "args.json"


def detect(path: Path) -> Path | None:
    """The weights file, if the run's arguments lie beside it."""
    file = path / WEIGHTS_FILE if os.path.isdir(path) else path
    is_ours = file.name == WEIGHTS_FILE and os.path.exists(file) and os.path.exists(file.with_name(_ARGUMENTS))
    return file if is_ours else None


def read(source: Source) -> Adapter:
    """Where an expert has one module for gate and up, it leaves their rows in Megatron's order."""
    with source.adapter_config() as config:
        reading, (tensors, marker) = source.start_reading(config), open_weights(source.found, config)
    fuses = any(map(is_megatron_trainers_key, tensors.infos))
    if fuses and "tensor_model_parallel_size" in read_config(source.folder / _ARGUMENTS):
        reading.by_trainer["row_order"] = "megatron", f"ms-swift's {_ARGUMENTS}"
    return read_tensors(reading, tensors, config, marker)


READER = Reader(detect, read, "ms-swift's export", hub_files=(_ARGUMENTS,))
