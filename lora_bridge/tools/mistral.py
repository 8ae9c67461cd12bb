"""mistral-finetune, whose `lora.safetensors` has the names and the row order of Mistral's own checkpoints."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..adapter.adapter import Adapter
from ..adapter.permutations import ROTARY_PAIRS
from ..common.errors import AdapterError, LoraBridgeError
from ..common.lazy import torch
from ..common.messages import option
from ..conversion.options import is_alpha
from ..conversion.reading import Source
from ..pairs.fsdp import peft_config
from ..pairs.read import read_tensors
from ..storage.documents import read_config
from ..storage.file_kinds import MISTRAL_WEIGHTS
from ..storage.places import Place
from ..storage.safetensors import SafetensorsFile
from .tool import Reader, Tool, beside

_PARAMS = "params.json"
_FOLDER = "consolidated"  # in a step. The trainer gives it this name once it is whole
_MODULES = {
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.experts": "mlp.experts",
}
_KEY = re.compile(rf"(layers\.\d+)\.({'|'.join(map(re.escape, _MODULES))})(\..+)")


class _Renamed:
    """The file, with its modules under transformers' names. It is a `Tensors`."""

    def __init__(self, file: SafetensorsFile) -> None:
        self._file = file
        self._keys = {_in_transformers(key): key for key in file.infos}
        self.infos = {name: file.infos[key] for name, key in self._keys.items()}

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        return self._file.stack([self._keys[key] for key in keys])

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        return self._file.read(self._keys[key], rows)


def _in_transformers(key: str) -> str:
    match = _KEY.fullmatch(key)
    return f"model.{match[1]}.{_MODULES[match[2]]}{match[3]}" if match else key


def detect(place: Place) -> Place | None:
    """The weights file. Other writers use its name too, so without a params.json only its keys can tell."""
    if place.name in (MISTRAL_WEIGHTS, _PARAMS):
        place = place.parent
    file = next((file for file in (place / MISTRAL_WEIGHTS, place / _FOLDER / MISTRAL_WEIGHTS) if file.is_file()), None)
    return file if file and ((file.parent / _PARAMS).is_file() or _has_its_keys(file)) else None


def _has_its_keys(file: Place) -> bool:
    try:
        return any(map(_KEY.fullmatch, SafetensorsFile(file.fetched()).infos))
    except LoraBridgeError:
        return False


def read(source: Source) -> Adapter:
    """The scale is in the model's own params.json, which does not name the base."""
    with peft_config(source, [source.folder]) as given:
        tensors = _Renamed(SafetensorsFile(source.path))
    config = given or _config_from_params(source, tensors)
    reading = source.start_reading(config)
    reading.stored.like_peft = False
    reading.last_steps.insert(0, lambda done: done.undo(ROTARY_PAIRS))
    return read_tensors(reading, tensors, config, {})


def _config_from_params(source: Source, tensors: _Renamed) -> dict[str, Any]:
    path = source.folder / _PARAMS
    settings = read_config(path).get("lora") if path.exists() else None
    scale = settings.get("scaling") if isinstance(settings, dict) else None
    if not (is_alpha(scale) or source.options.get("source_alpha")):
        raise AdapterError(
            f"nothing in {source.folder} gives the scale: it has no {_PARAMS} with lora.scaling",
            f"Copy that from the run, or pass {option('source_alpha')}: the scaling times the rank.",
        )
    ranks = (info.shape[0] for key, info in tensors.infos.items() if ".lora_A." in key and info.shape)
    rank = next(ranks, 1)
    targets = sorted({key.split(".")[-3] for key in tensors.infos if ".lora_A." in key})
    return {"r": rank, "lora_alpha": scale * rank if scale and is_alpha(scale) else None, "target_modules": targets}


TOOL = Tool(runs=[Reader(detect, read, f"mistral-finetune's {MISTRAL_WEIGHTS}", beside(_PARAMS))])
