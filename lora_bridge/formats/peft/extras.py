"""Tensors in a PEFT file that are not the language model's LoRA pairs."""

from __future__ import annotations

from functools import partial

from ...adapter import Extra
from ...storage.tensors import Tensors
from ..reading import Reading
from .keys import Pair, in_model, in_other_tower
from .settings import Settings


def read_extra(reading: Reading, tensors: Tensors, settings: Settings, key: str) -> None:
    segments = key.split(".")
    saved = next((name for name in sorted(settings.saved_modules) if f"{name}." in key), None)
    fields: dict[str, object]
    if "lora_magnitude_vector" in segments:
        kind, pattern, fields = "a DoRA magnitude", None, {"use_dora": True}
    elif "lora_B" in segments and segments[-1] == "bias":
        kind, pattern, fields = "a LoRA bias (lora_bias)", "lora_B.bias", {"lora_bias": True}
    elif "trainable_tokens_delta" in segments:
        kind, pattern, fields = "a set of trained tokens", "token_adapter", _kept(settings, "trainable_token_indices")
    elif saved or "modules_to_save" in segments:
        kind, pattern = "a fully trained module (modules_to_save)", saved or "modules_to_save"
        fields = {"modules_to_save": sorted(settings.saved_modules)}
    elif segments[-1] == "bias" and settings.fields.get("bias", "none") != "none":
        kind, pattern, fields = "a trained bias", "bias", _kept(settings, "bias")
    elif segments[-1] == "weight" and not {"embed_tokens", "lm_head"}.isdisjoint(segments[-3:]):
        kind, fields = "a copy of a base weight (PEFT saves the embeddings with their adapters)", {}
        pattern = ".".join(segments[-2:])
    else:
        reading.findings.add(
            "unknown key",
            f"{key} is no LoRA factor",
            "Is this a LoRA adapter's file? To drop the tensor on purpose, name it in --exclude.",
        )
        return
    reading.extras.append(Extra(key, kind, pattern, fields, tensors.infos[key], partial(tensors.read, key)))


def read_other_tower(reading: Reading, tensors: Tensors, settings: Settings, pair: Pair) -> None:
    module = in_model(pair.module)
    for key in (*pair.a.values(), *pair.b.values()):
        reading.extras.append(
            Extra(
                key,
                "a vision or audio tower's adapter",
                in_other_tower(pair.module),
                info=tensors.infos[key],
                load=partial(tensors.read, key),
                pair=(module, *settings.rank_and_scale(module)),
            )
        )


def _kept(settings: Settings, field: str) -> dict[str, object]:
    return {field: settings.fields.get(field)}
