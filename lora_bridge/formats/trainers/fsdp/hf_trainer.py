"""transformers' Trainer with FSDP's SHARDED_STATE_DICT: a distributed checkpoint, and no config of any kind."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....adapter import Adapter
from ....common.arrays import as_torch
from ....common.lazy import torch
from ....conversion.format import Reader
from ....conversion.source import CONFIG_FILE, Source
from ....errors import LoraBridgeError
from ....storage.torch_dist import METADATA, TorchDist
from ..steps import step_number
from .state_dict import adapter_keys, peft_config, read_with_config, read_without_config, require_lora

_FOLDER = "pytorch_model_fsdp_0"
_PREFIX = "model."  # accelerate nests the state dict under this


class _AdapterTensors:
    """The adapter's part of the checkpoint. It is a `Tensors`."""

    def __init__(self, checkpoint: TorchDist, config: Mapping[str, Any] | None) -> None:
        keys = adapter_keys([key.removeprefix(_PREFIX) for key in checkpoint.infos if key.startswith(_PREFIX)], config)
        self._checkpoint, self.infos = checkpoint, {key: checkpoint.infos[_PREFIX + key] for key in keys}
        for key in keys:
            checkpoint.grid(_PREFIX + key)

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        return torch.stack([self.read(key) for key in keys])

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        return as_torch(self._checkpoint.read(_PREFIX + key, [] if rows is None else [rows]))


def detect(path: Path) -> Path | None:
    """The folder of the model's shards."""
    own = path if os.path.isdir(path) else path.parent
    return next((f for f in (own, path / _FOLDER) if os.path.abspath(f).endswith(_FOLDER) and os.path.isdir(f)), None)


def read(source: Source) -> Adapter:
    """The config is the nearest that the user, or a later `save_pretrained`, has put in the run."""
    folder, step = source.folder, Path(os.path.abspath(source.folder)).parent
    if not (folder / METADATA).exists():
        advice = "The step is still being written, or was copied without hidden files. Wait, or name an earlier one."
        raise LoraBridgeError(f"{folder} has no {METADATA}", advice)
    run = [] if step_number(step) is None else [step.parent]
    with peft_config(source, [folder, step, *run]) as config:
        checkpoint = TorchDist(folder)
        tensors = _AdapterTensors(checkpoint, config)
    require_lora(tensors, folder)
    reading = source.start_reading(config or {}, of_one_file=False)
    reading.refuse_stale([file.path for file in checkpoint.files])
    if config is None:
        return read_without_config(reading, tensors, {}, step, "Trainer saves no config with a sharded state dict")
    if source.config is None and not any((place / CONFIG_FILE).exists() for place in (folder, step)):
        reading.note(f"the step has no {CONFIG_FILE}, so took the one in {step.parent}")
    return read_with_config(reading, tensors, config)


READER = Reader(detect, read, "Trainer's FSDP shards", hub_files=(f"{_FOLDER}/*",))
