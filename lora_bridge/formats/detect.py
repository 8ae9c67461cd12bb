"""Opening an adapter: find its files, tell its format, and find its model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from ..adapter import Adapter
from ..base.errors import LoraBridgeError, explain_os_errors, listing
from ..base.lazy import torch
from ..storage.documents import read_config
from ..storage.hub import locate
from ..storage.raw import unchanged
from ..storage.safetensors import SafetensorsFile
from ..storage.tensors import MemoryTensors, read_pickled
from . import marker
from .base_model import as_dict, find_base
from .bridge.read import read_bridge
from .bridge.run import RUN_CONFIG, find_iteration, read_run
from .options import Hints, subset, validate
from .peft.read import read_peft
from .plan import CONFIG_FILE, WEIGHTS_FILE
from .reading import Reading
from .shards.files import is_shard
from .shards.read import read_shards

Source = str | os.PathLike[str] | Adapter

_HUB_FILES = ("adapter_*", "latest_checkpointed_iteration.txt", "iter_*")


@explain_os_errors
def open_adapter(
    source: Source | Mapping[str, torch.Tensor], config: Mapping[str, Any] | Any = None, **hints: Unpack[Hints]
) -> Adapter:
    """Open an adapter in any format that we read, and check its shapes against the model. No value is read yet.

    `source` is a folder, a weights file in one, a hub id, or a state dict with its adapter `config`.
    """
    return _open(source, config, hints, one_of_several=False)


def open_several(sources: Source | Sequence[Source], hints: Hints) -> list[Adapter]:
    """One set of flags serves them all, so with more than one, a flag fills in only what an adapter does not state."""
    validate(hints, Hints.__annotations__)
    listed = list(sources) if isinstance(sources, list | tuple) else [sources]
    # What an open adapter cannot honour is passed to it, and so refused.
    all_open = all(isinstance(one, Adapter) for one in listed)
    unmet = subset(hints, Hints.__annotations__.keys() - {"model"} if all_open else ["exclude"])
    return [_open(one, None, unmet if isinstance(one, Adapter) else hints, len(listed) > 1) for one in listed]


def _open(source: object, config: Any, hints: Hints, one_of_several: bool) -> Adapter:
    validate(hints, Hints.__annotations__)
    if isinstance(source, Adapter):
        if given := [keyword for keyword, value in hints.items() if value is not None]:
            raise LoraBridgeError(
                f"the adapter is already open, so {given[0]} has no effect", "Give it to open_adapter."
            )
        return source
    if isinstance(source, Mapping):
        return _open_state_dict(source, config, hints)
    if not isinstance(source, str | os.PathLike):
        raise LoraBridgeError(f"a {type(source).__name__} is no adapter", "Give a path, a hub id or a state dict.")
    path = locate(source, _HUB_FILES, "the adapter")
    folder = path if path.is_dir() else path.parent
    weights = _weights_file(path)
    if weights is None and (iteration := find_iteration(folder)):
        with unchanged(iteration / RUN_CONFIG, iteration / ".metadata"):
            run = read_run(iteration)
            base = find_base(hints.get("model"), run.naming, folder)
            adapter = read_bridge(Reading(base.spec, hints, one_of_several), iteration, run)
    else:
        if weights is None and not any(map(is_shard, folder.iterdir())):
            raise _no_adapter(folder)
        if config is None and not (folder / CONFIG_FILE).exists():
            advice = "It holds the rank and alpha, which are never guessed. Copy it from the training run."
            raise LoraBridgeError(f"{folder} has no {CONFIG_FILE}", advice)
        with unchanged(folder / CONFIG_FILE):
            document = read_config(folder / CONFIG_FILE) if config is None else as_dict(config)
            base = find_base(hints.get("model"), document, folder)
            reading = Reading(base.spec, hints, one_of_several)
            adapter = _read_file(reading, weights, document) if weights else read_shards(reading, folder, document)
    return replace(
        adapter,
        path=folder,
        weights=weights,
        named=path,
        model_path=base.folder,
        config={**adapter.config, **base.naming},
    )


def _open_state_dict(tensors: Mapping[str, torch.Tensor], config: Any, hints: Hints) -> Adapter:
    if config is None:
        advice = "Give open_adapter the state dict and a LoraConfig, or a dict with r and lora_alpha."
        raise LoraBridgeError("a state dict needs its adapter config", advice)
    document = as_dict(config)
    base = find_base(hints.get("model"), document)
    reading = Reading(base.spec, hints)
    adapter = read_peft(reading, MemoryTensors(tensors), document, marker.read(document, "the config"))
    device = next(iter(tensors.values())).device
    return replace(adapter, model_path=base.folder, device=device, config={**document, **base.naming})


def _read_file(reading: Reading, weights: Path, document: Mapping[str, Any]) -> Adapter:
    in_config = marker.read(document, CONFIG_FILE)  # a conversion in memory puts it there
    if weights.suffix != ".safetensors":
        return read_peft(reading, read_pickled(weights), document, in_config)
    file = SafetensorsFile(weights)
    return read_peft(reading, file, document, marker.read(file.metadata, weights) or in_config)


def _weights_file(path: Path) -> Path | None:
    """The single file to read, or None for shards or a checkpoint."""
    if not path.is_dir() and path.name != CONFIG_FILE:
        return None if is_shard(path) or path.suffix == ".distcp" or path.name == "run_config.yaml" else path
    folder = path if path.is_dir() else path.parent
    found = [file for name in (WEIGHTS_FILE, "adapter_model.bin") if (file := folder / name).exists()]
    shard = next(filter(is_shard, sorted(folder.iterdir())), None)
    if found and shard:
        raise LoraBridgeError(
            f"{folder} has both {found[0].name} and shards, which may be from different steps",
            f"Name the one to read: {found[0]} or {shard}.",
        )
    return found[0] if found else None


def _no_adapter(folder: Path) -> LoraBridgeError:
    inner = sorted((path.parent for path in folder.glob(f"*/{CONFIG_FILE}")), key=lambda p: (len(p.name), p.name))
    if inner:
        names = listing(path.name for path in reversed(inner))
        return LoraBridgeError(f"{folder} is no adapter, but holds some: {names}", f"Choose one, such as {inner[-1]}.")
    return LoraBridgeError(
        f"{folder} holds no adapter",
        "Expected adapter_model.safetensors or .bin, adapter_model-NN-of-NN shards, or Bridge's iter_N folder.",
    )
