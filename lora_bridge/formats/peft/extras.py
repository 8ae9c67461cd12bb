"""Tensors in a PEFT file that are not the language model's LoRA pairs."""

from __future__ import annotations

import re
from functools import partial

from ...adapter import Extra
from ...algebra.lora import Lora
from ...base import dtypes
from ...base.lazy import torch
from ...storage.tensors import Tensors
from ..reading import Reading, finite
from .extra_shapes import check_shape
from .keys import PREFIX, Pair, in_model, in_other_tower
from .settings import Settings


def read_extra(reading: Reading, tensors: Tensors, settings: Settings, key: str) -> None:
    segments = key.split(".")
    saved = [name for name in sorted(settings.saved_modules) if f"{name}." in key]
    fields: dict[str, object]
    if "lora_magnitude_vector" in segments:
        kind, pattern, fields = "a DoRA magnitude", None, {"use_dora": True}
    elif "lora_B" in segments and segments[-1] == "bias":
        kind, pattern, fields = "a LoRA bias (lora_bias)", "lora_B.bias", {"lora_bias": True}
    elif "trainable_tokens_delta" in segments:
        kind, pattern, fields = "a set of trained tokens", "token_adapter", _kept(settings, "trainable_token_indices")
    elif saved or "modules_to_save" in segments:
        kind, pattern = "a fully trained module (modules_to_save)", saved[0] if saved else "modules_to_save"
        fields = {"modules_to_save": saved}
    elif segments[-1] == "bias" and settings.fields.get("bias", "none") != "none":
        kind, pattern, fields = "a trained bias", "bias", _kept(settings, "bias")
    elif segments[-1] == "weight" and not {"embed_tokens", "lm_head"}.isdisjoint(segments[-3:]):
        kind, fields = "a copy of a base weight (PEFT saves the embeddings with their adapters)", {}
        pattern = ".".join(segments[-2:])
    else:
        reading.findings.add(
            "unknown key",
            f"{key} is no LoRA factor",
            "Is this a whole model's state dict? PEFT's get_peft_model_state_dict gives the adapter's alone.",
            "To drop the tensor on purpose, name it in --exclude.",
        )
        return
    resized = check_shape(reading, key, tensors.infos[key])
    load = partial(_load, tensors, key)
    reading.extras.append(Extra(key, kind, pattern, fields, tensors.infos[key], load, resized=resized))


def read_other_tower(reading: Reading, tensors: Tensors, settings: Settings, pair: Pair) -> None:
    """The spec has no other tower, so of its factors only the rank can be checked."""
    module = in_model(pair.module)
    rank, scale = settings.rank_and_scale(module)
    for expert, a in pair.a.items():
        b = pair.b[expert]
        a_shape, b_shape = tensors.infos[a].shape, tensors.infos[b].shape
        if a_shape[:1] != (rank,) or b_shape[1:2] != (rank,):
            problem = f"{a} has shape {list(a_shape)} and its B {list(b_shape)}, but the config's rank is {rank}"
            reading.findings.add("rank", problem, "Check r and rank_pattern in adapter_config.json.")
        elif reading.is_aside:
            reading.left_out.updates.append(partial(_load_pair, tensors, a, b, scale))
        reading.unchecked.append(a)
    if reading.is_aside:
        return
    for key in (*pair.a.values(), *pair.b.values()):
        reading.extras.append(
            Extra(
                key,
                "a vision or audio tower's adapter",
                in_other_tower(pair.module),
                info=tensors.infos[key],
                load=partial(_load, tensors, key),
                pair=(module, rank, scale),
            )
        )


def is_as_peft_saves_it(extra: Extra) -> bool:
    """A raw state dict has other keys for it, which PEFT does not load."""
    raw = re.search(r"\.(modules_to_save|original_module)\.|\.lora_\w+\.(?!weight$|bias$)", extra.name)
    return extra.info is None or (extra.name == PREFIX + in_model(extra.name) and not raw)


def _load(tensors: Tensors, key: str) -> torch.Tensor:
    return finite(tensors.read(key), [key]) if tensors.infos[key].dtype in dtypes.EPSILON else tensors.read(key)


def _load_pair(tensors: Tensors, a: str, b: str, scale: float) -> Lora:
    """A convolution's factors have further axes, which are inputs."""
    return Lora(_load(tensors, a).flatten(1)[None], _load(tensors, b).flatten(1)[None], scale)


def _kept(settings: Settings, field: str) -> dict[str, object]:
    return {field: settings.fields.get(field)}
