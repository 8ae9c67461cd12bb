"""NeMo Automodel, on its own or as NeMo-RL's policy: a PEFT folder whose config does not tell all."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....adapter import Adapter
from ....common.lazy import torch
from ....conversion.format import Reader
from ....conversion.reading import Reading
from ....conversion.source import WEIGHTS_FILE, Source
from ....errors import LoraBridgeError
from ....models.config import Config
from ....storage.documents import read_config
from ....storage.tensors import Info, Tensors
from ...peft.read import open_weights, read_tensors
from ...peft.settings import PeftSettings
from .names import EXPERTS_PATTERN, from_automodel

_OWN_CONFIG = "automodel_peft_config.json"
_INCOMPLETE = ".incomplete"  # in a step's folder, until it is whole
_FOLDERS = (".", "model", "weights/model", "policy/weights/model")  # the longer ones are NeMo-RL's
_ORIENTATIONS = {"peft-0.19.1": "standard", "peft-0.18": "transposed"}


class _StackedExperts:
    """A file in which Automodel's own parameters for experts appear under PEFT's names. It is a `Tensors`.

    For some families it saves them as it holds them: A as `[E, in, r]`, and B as `[E, r, out]`.
    """

    def __init__(self, file: Tensors) -> None:
        self._file, self.infos, self.native = file, dict(file.infos), dict[str, str]()
        for key, (dtype, shape) in file.infos.items():
            if len(shape) == 3 and (name := from_automodel(key)) and name not in self.infos:
                del self.infos[key]
                self.infos[name], self.native[name] = Info(dtype, (shape[0], shape[2], shape[1])), key

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        return torch.stack([self.read(key) for key in keys]) if keys[0] in self.native else self._file.stack(keys)

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        return self._file.read(self.native[key], rows).mT if key in self.native else self._file.read(key, rows)


def detect(path: Path) -> Path | None:
    """The weights file, which is written last and so may not be there."""
    if not os.path.isdir(path):
        is_ours = path.name in (WEIGHTS_FILE, _OWN_CONFIG) and os.path.exists(path.with_name(_OWN_CONFIG))
        return path.with_name(WEIGHTS_FILE) if is_ours else None
    return next((path / inner / WEIGHTS_FILE for inner in _FOLDERS if os.path.exists(path / inner / _OWN_CONFIG)), None)


def read(source: Source) -> Adapter:
    """The weights, with the orientation and the experts' rank that Automodel's own config gives."""
    if (source.folder / os.pardir / _INCOMPLETE).exists() or not source.found.exists():
        problem = f"Automodel has not finished writing {source.folder}"
        raise LoraBridgeError(problem, "Wait for the save to end, or name an earlier step.")
    with source.adapter_config() as config:
        own, (file, marker) = read_config(source.folder / _OWN_CONFIG), open_weights(source.found, config)
    reading, tensors = source.start_reading(config), _StackedExperts(file)
    if (layout := own.get("paramwrapper_layout")) is not None:
        reading.by_trainer["orientation"] = _ORIENTATIONS.get(str(layout), str(layout)), _OWN_CONFIG
    if tensors.native:
        reading.stored.expert_keys = "native"
    implied = _expert_rank(reading, config) if own.get("moe_rank_scaling") and not marker else {}
    return read_tensors(reading, tensors, config, marker, implied)


def _expert_rank(reading: Reading, config: dict[str, Any]) -> dict[str, Any]:
    """The rank is shared out among the experts that a token goes to, and alpha stays."""
    if not reading.spec.experts:
        return {}
    active = Config(reading.spec.config).integer("num_experts_per_tok", "experts_per_token", "top_k_experts")
    rank = max(PeftSettings(config, reading.options.get("source_alpha")).rank // active, 1)
    return {"rank_pattern": {EXPERTS_PATTERN: rank}}


_HUB_FILES = (
    _OWN_CONFIG,
    *(f"{inner}model/{name}" for inner in ("", "weights/") for name in ("adapter_*", _OWN_CONFIG)),
    *(f"{inner}{_INCOMPLETE}" for inner in ("", "weights/")),
)
READER = Reader(detect, read, "Automodel's adapter", _HUB_FILES)
