"""transformers' Trainer with FSDP's SHARDED_STATE_DICT: a distributed checkpoint, and no config of any kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..adapter.adapter import Adapter
from ..common.arrays import as_torch
from ..common.errors import FileError
from ..common.lazy import torch
from ..conversion.reading import Source
from ..conversion.steps import step_number
from ..pairs.fsdp import adapter_keys, peft_config, read_with_config, read_without_config, require_lora
from ..storage.file_kinds import CONFIG_FILE
from ..storage.places import Place
from ..storage.torch_dist import METADATA, TORCH_DIST_FILES, TorchDist
from .tool import Reader, Tool, beside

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


def detect(place: Place) -> Place | None:
    """The folder of the model's shards."""
    return next(
        (folder for folder in (place.folder, place / _FOLDER) if folder.name.endswith(_FOLDER) and folder.is_dir()),
        None,
    )


def read(source: Source) -> Adapter:
    """The config is the nearest that the user, or a later `save_pretrained`, has put in the run."""
    folder, step = source.folder, source.place.parent.path
    if not (folder / METADATA).exists():
        advice = "The step is still being written, or was copied without hidden files. Wait, or name an earlier one."
        raise FileError(f"{folder} has no {METADATA}", advice)
    run = [] if step_number(source.place.parent) is None else [source.place.parent.parent.path]
    with peft_config(source, [folder, step, *run]) as config:
        checkpoint = TorchDist(folder)
        tensors = _AdapterTensors(checkpoint, config)
    require_lora(tensors, folder)
    reading = source.start_reading(config or {}, of_one_file=False)
    reading.refuse_stale([file.path for file in checkpoint.files])
    if config is None:
        return read_without_config(reading, tensors, {}, step, "Trainer saves no config with a sharded state dict")
    if source.config is None and not any((place / CONFIG_FILE).exists() for place in (folder, step)):
        reading.note(f"the step has no {CONFIG_FILE}, so took the one in {run[0]}")
    return read_with_config(reading, tensors, config)


_FILES = (*TORCH_DIST_FILES, f"../{CONFIG_FILE}", f"../../{CONFIG_FILE}")
TOOL = Tool(runs=[Reader(detect, read, "Trainer's FSDP shards", beside(*_FILES))])
