"""Tensors in a PEFT file that are not LoRA pairs."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from ...adapter import ExtraKind, ExtraTensor
from ...common import dtypes
from ...common.lazy import torch
from ...common.spelling import option
from ...conversion.reading import Reading, finite
from ...errors import FindingKind
from ...storage.tensors import Tensors
from .extra_shapes import check_shape
from .names import INNER, PREFIX, in_model, is_embedding_weight
from .settings import Settings

_RAW_KEY = re.compile(r"\.(modules_to_save|original_module)\.|\.lora_\w+\.(?!weight$|bias$)")


def read_extra(reading: Reading, tensors: Tensors, settings: Settings, key: str) -> None:
    """Add a tensor that is no LoRA factor to the reading, as an extra or as a finding."""
    identified = _identify(key, settings)
    if identified is None:
        reading.findings.add(
            FindingKind.UNKNOWN_KEY,
            f"{key} is no LoRA factor",
            "Is this a whole model's state dict? PEFT's get_peft_model_state_dict gives the adapter's alone.",
            f"To drop the tensor on purpose, name it in {option('exclude')}.",
        )
        return
    kind, pattern, fields = identified
    reading.extras.append(
        ExtraTensor(
            name=key,
            kind=kind,
            settings=fields,
            exclude=pattern,
            info=tensors.infos[key],
            load=partial(_load, tensors, key),
            under_lora=key.endswith(f"{INNER}.weight"),
            resized=check_shape(reading, key, tensors.infos[key]),
        )
    )


def _identify(key: str, settings: Settings) -> tuple[ExtraKind, str | None, dict[str, Any]] | None:
    """What the tensor is, the pattern that leaves it out, and the fields of the config that go with it."""
    segments = key.split(".")
    saved = [name for name in sorted(settings.saved_modules) if f"{name}." in key]
    if "lora_magnitude_vector" in segments:
        return ExtraKind.DORA_MAGNITUDE, None, {"use_dora": True}
    if "lora_B" in segments and segments[-1] == "bias":
        return ExtraKind.LORA_BIAS, "lora_B.bias", {"lora_bias": True}
    if "trainable_tokens_delta" in segments:
        indices = settings.fields.get("trainable_token_indices")
        return ExtraKind.TRAINED_TOKENS, "token_adapter", {"trainable_token_indices": indices}
    if saved or "modules_to_save" in segments:
        return ExtraKind.SAVED_MODULE, saved[0] if saved else "modules_to_save", {"modules_to_save": saved}
    if segments[-1] == "bias" and settings.fields.get("bias", "none") != "none":
        return ExtraKind.TRAINED_BIAS, "bias", {"bias": settings.fields["bias"]}
    if is_embedding_weight(key):
        return ExtraKind.BASE_COPY, ".".join(segments[-2:]), {}
    return None


def is_as_peft_saves_it(extra: ExtraTensor) -> bool:
    """A raw state dict has other keys for it, which PEFT does not load."""
    return extra.name == PREFIX + in_model(extra.name) and not _RAW_KEY.search(extra.name)


def _load(tensors: Tensors, key: str) -> torch.Tensor:
    return finite(tensors.read(key), [key]) if tensors.infos[key].dtype in dtypes.EPSILON else tensors.read(key)
