"""verl with FSDP: each rank saves its part of the whole PeftModel. SkyRL saves such files too."""

from __future__ import annotations

import glob
import os
import re
from functools import partial
from pathlib import Path

from ....adapter import Adapter
from ....adapter.adapter import Evidence
from ....common import limits
from ....common.text import listing
from ....conversion.format import Reader
from ....conversion.options import is_alpha
from ....conversion.source import CONFIG_FILE, Source
from ....errors import LoraBridgeError
from ....storage.documents import read_config
from ....storage.fsdp_shards import FsdpShards
from ..steps import ROLES
from .saved_base import BASE_CONFIG, start_reading
from .state_dict import adapter_keys, peft_config, read_with_config, read_without_config, require_lora

EXPORT = "lora_adapter"  # PEFT's folder, which SkyRL and early releases of verl add
FSDP_CONFIG = "fsdp_config.json"
_LORA_CONFIG = "lora_train_meta.json"
RANK_FILES = "model_world_size_*_rank_*.pt"
_RANK_FILE = re.compile(r"model_world_size_([1-9]\d{0,8})_rank_\d+\.pt")
_STEP = re.compile(r"global_step_\d+")
_ROLES = (".", *ROLES)  # supervised training has no folder for the role


def detect(path: Path) -> Path | None:
    """The folder of the rank files."""
    if not os.path.isdir(path):
        is_ours = _RANK_FILE.fullmatch(path.name) or path.name in (FSDP_CONFIG, _LORA_CONFIG)
        return detect(path.parent) if is_ours and os.path.isdir(path.parent) else None
    return next((path / role for role in _ROLES if _world_sizes(path / role)), None)


def read(source: Source) -> Adapter:
    """Join the adapter's shards. The base's weights, which lie between them, are not read."""
    folder = source.folder
    with peft_config(source, [folder, folder / EXPORT]) as config:
        files = _rank_files(folder)
        tensors = FsdpShards(files, partial(adapter_keys, config=config))
    require_lora(tensors, folder)
    reading = start_reading(source, config or {}, folder, of_one_file=False)
    if not tensors.is_replicated:
        reading.refuse_stale(files)
    if config is not None:
        return read_with_config(reading, tensors, config)
    no_alpha = f"it has no {_LORA_CONFIG}, as when the step is still being written"
    recorded = {}
    if (folder / _LORA_CONFIG).exists():
        fields = read_config(folder / _LORA_CONFIG)
        recorded = {name: fields[name] for name in ("r", "task_type") if fields.get(name)}
        is_supervised = _STEP.fullmatch(Path(os.path.abspath(folder)).name) or any(folder.glob("data_[0-9]*.pt"))
        if is_alpha(fields.get("lora_alpha")) and not is_supervised:
            reading.by_trainer["source_alpha"] = fields["lora_alpha"], _LORA_CONFIG
        no_alpha = f"{_LORA_CONFIG} says {fields.get('lora_alpha')!r}, and verl cuts alpha to an integer there"
        if is_supervised:
            no_alpha = (
                f"verl's SFT trainer writes its setting model.lora_alpha into {_LORA_CONFIG}, here "
                f"{fields.get('lora_alpha')!r}, even if the run began from an adapter with another"
            )
        # verl sets neither itself, so they matter only to a run that began from another tool's adapter.
        why = "verl's own. It records no rsLoRA, and no fraction of alpha, for an adapter from lora_adapter_path"
        reading.evidence["scale"] = Evidence("alpha / r", why)
    return read_without_config(reading, tensors, recorded, folder, no_alpha)


def _world_sizes(folder: Path) -> set[int]:
    return {int(match[1]) for name in glob.glob(RANK_FILES, root_dir=folder) if (match := _RANK_FILE.fullmatch(name))}


def _rank_files(folder: Path) -> list[Path]:
    """Those of the world size that the step records. A run that was restarted may have left others."""
    sizes = _world_sizes(folder)
    world_size = read_config(folder / FSDP_CONFIG).get("world_size") if (folder / FSDP_CONFIG).exists() else None
    if world_size is None and len(sizes) == 1:
        (world_size,) = sizes
    if type(world_size) is not int or world_size not in sizes or world_size > limits.SHARDS:
        stated = f"{FSDP_CONFIG} says {world_size!r}" if world_size else f"no {FSDP_CONFIG} says which is meant"
        problem = f"the rank files in {folder} are of world size {listing(sorted(sizes))}, but {stated}"
        raise LoraBridgeError(problem, "They are from different saves. Copy the step again, or name another.")
    files = [folder / f"model_world_size_{world_size}_rank_{rank}.pt" for rank in range(world_size)]
    if missing := [file.name for file in files if not file.exists()]:
        raise LoraBridgeError(
            f"{folder} lacks {listing(missing, 4)}",
            "If the step is still being written, wait, or name an earlier one. Otherwise copy every node's files here.",
        )
    return files


READER = Reader(
    detect, read, "FSDP's rank files", hub_files=(RANK_FILES, FSDP_CONFIG, _LORA_CONFIG, CONFIG_FILE, BASE_CONFIG)
)
