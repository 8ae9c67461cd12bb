"""Opening an adapter: find its files, tell its format, and find its model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from ..adapter import Adapter
from ..base.errors import LoraBridgeError, explain_os_errors, listing
from ..base.lazy import torch
from ..families import spec_of
from ..spec import ModelSpec
from ..storage.documents import read_config
from ..storage.hub import locate
from ..storage.safetensors import SafetensorsFile
from ..storage.tensors import MemoryTensors, read_pickled
from . import marker
from .bridge.read import read_bridge
from .bridge.run import find_iteration, read_run
from .options import Hints, validate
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
    validate(hints, Hints.__annotations__)
    if isinstance(source, Adapter):
        if given := [keyword for keyword, value in hints.items() if value is not None]:
            raise LoraBridgeError(
                f"the adapter is already open, so {given[0]} has no effect", "Give it to open_adapter."
            )
        return source
    if isinstance(source, Mapping):
        return _open_state_dict(source, config, hints)
    path = locate(source, _HUB_FILES, "the adapter")
    folder = path if path.is_dir() else path.parent
    weights = _weights_file(path)
    if weights is None and (iteration := find_iteration(folder)):
        run = read_run(iteration)
        spec, model_path, named = find_model(hints.get("model"), run.base, folder)
        adapter = read_bridge(Reading(spec, hints), iteration, run)
    else:
        if weights is None and not any(map(is_shard, folder.iterdir())):
            raise _no_adapter(folder)
        if config is None and not (folder / CONFIG_FILE).exists():
            advice = "It holds the rank and alpha, which are never guessed. Copy it from the training run."
            raise LoraBridgeError(f"{folder} has no {CONFIG_FILE}", advice)
        document = read_config(folder / CONFIG_FILE) if config is None else _as_dict(config)
        spec, model_path, named = find_model(hints.get("model"), document.get("base_model_name_or_path"), folder)
        reading = Reading(spec, hints)
        adapter = _read_file(reading, weights, document) if weights else read_shards(reading, folder, document)
    return replace(
        adapter,
        path=folder,
        weights=None if path == folder else path,
        model_path=model_path,
        config=_naming(adapter.config, named),
    )


def _open_state_dict(tensors: Mapping[str, torch.Tensor], config: Any, hints: Hints) -> Adapter:
    if config is None:
        raise LoraBridgeError(
            "a state dict needs its adapter config", "Pass a LoraConfig, or a dict with r and lora_alpha."
        )
    document = _as_dict(config)
    spec, model_path, named = find_model(hints.get("model"), document.get("base_model_name_or_path"), Path())
    adapter = read_peft(Reading(spec, hints), MemoryTensors(tensors), document, marker.read(document, "the config"))
    device = next(iter(tensors.values())).device
    return replace(adapter, model_path=model_path, device=device, config=_naming(document, named))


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


def find_model(model: Any, recorded: object, beside: Path) -> tuple[ModelSpec, Path | None, str | None]:
    """The spec of `model`, or else of the base that the adapter records; its folder; and a name for it."""
    if model is not None and not isinstance(model, str | os.PathLike):
        return spec_of(_as_dict(model)), None, None
    if model is not None:
        path = locate(model, ["config.json"], "the model")
    elif not isinstance(recorded, str) or not recorded.strip():
        raise LoraBridgeError(
            "the adapter does not name its base model", "Pass --model: a folder, a config.json or a hub id."
        )
    else:
        try:
            nearby = beside / recorded.strip()
            path = (
                nearby
                if os.path.isdir(nearby)
                else locate(recorded.strip(), ["config.json"], "the adapter's base model")
            )
        except LoraBridgeError as error:
            raise LoraBridgeError(
                error.findings[0].problem, "Pass --model: a folder, a config.json or a hub id."
            ) from None
    file = path / "config.json" if path.is_dir() else path
    name = None if model is None else os.path.abspath(file.parent) if os.path.exists(model) else str(model)
    return spec_of(read_config(file)), file.parent, name


def _naming(config: Mapping[str, Any], base: str | None) -> Mapping[str, Any]:
    return config if config.get("base_model_name_or_path") else {**config, "base_model_name_or_path": base}


def _as_dict(config: Any) -> dict[str, Any]:
    """From a dict, or a config object of PEFT or transformers."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise LoraBridgeError(f"a {type(config).__name__} is no config", "Pass a dict, or an object with to_dict().")
    return dict(fields)
