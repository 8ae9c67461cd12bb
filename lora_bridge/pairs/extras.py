"""Tensors in a PEFT file that are no LoRA factors: what each is, and which of the model's tensors it changes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from ..adapter.extras import BiasUpdate, ExtraKind, ExtraTensor, Magnitude, Replacement, RouterBias, SetRows
from ..architectures.names import ParsedName, is_task_head
from ..architectures.parameters import Shape, is_tensor_of, matrix_named, router_of_bias, shape_of
from ..architectures.site import EMBEDDINGS
from ..architectures.spec import ModelSpec
from ..common import dtypes, limits
from ..common.errors import FindingKind, wrong_model
from ..common.lazy import torch
from ..common.messages import option
from ..conversion.reading import Reading, finite
from ..storage.tensors import Tensors
from .names import CLASSIFIER_HEADS, INNER, PREFIX, in_model, probable_writer, unknown_name
from .settings import PeftSettings

# A raw state dict has the adapter's name in each of these.
_WRAPPERS = re.compile(r"\.(?:base_layer|original_module|token_adapter|modules_to_save(?:\.[^.]+(?=\.))?)(?=\.)")
_OF_A_MODULE = re.compile(r"(.+)\.(lora_magnitude_vector|trainable_tokens_delta|lora_B(?=.*\.bias$))(?:\.[^.]+)*")
_FOR_TRAINING = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler)\b")
_AS_PEFT_SAVES = {"lora_B": "lora_B.bias"}
_NAMED_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")


def resize_vocabulary(reading: Reading, tensors: Tensors, settings: PeftSettings, keys: Iterable[str]) -> None:
    """Give the reading the model that was trained, if these keys show that it had other tokens."""
    spec, copied, trained = reading.spec, dict[int, str](), dict[int, str]()
    for key in keys:
        name, leaf = _tensor_and_leaf(key)
        module, shape = matrix_named(spec, name), tensors.infos[key].shape
        if not (spec.embedding and module and module.site.role in EMBEDDINGS):
            continue
        if leaf == "trainable_tokens_delta":
            trained[1 + max(_token_indices(settings, name), default=0)] = key
        elif not leaf and shape[1:] == (spec.embedding.outputs.rows,) and shape != shape_of(spec, name):
            copied[shape[0]] = key
    grown = {count: key for count, key in trained.items() if spec.embedding and count > spec.embedding.inputs}
    tokens = max(copied or grown, default=0)
    if spec.embedding and 0 < tokens <= limits.SIZE:
        reading.spec = spec.resized(tokens)
        reading.note(
            f"{(copied or grown)[tokens]} is for {tokens:,} tokens, and the model has {spec.embedding.inputs:,}: "
            "resize it before loading this"
        )


def read_extra(reading: Reading, tensors: Tensors, settings: PeftSettings, key: str) -> None:
    """Add a tensor that is no LoRA factor to the reading, as an edit or as a finding."""
    if variant := _FOR_TRAINING.search(key):
        reading.note(f"dropped the tensors named {variant[1]}: only further training would use them")
        return
    name, leaf = _tensor_and_leaf(key)
    module, info = matrix_named(reading.spec, name), tensors.infos[key]
    common: dict[str, Any] = {"name": key, "tensor": reading.spec.names.in_whole(name), "module": module, "info": info}
    common |= {"load": partial(_load, tensors, key), "under_lora": key.endswith(f"{INNER}.weight")}
    edit = _edit(reading.spec, settings, leaf, module, common)
    if edit is None and probable_writer(key):
        reading.findings.add(FindingKind.UNKNOWN_KEY, *unknown_name(key, ".".join(key.split(".")[-2:])))
        return
    if edit is None:
        reading.findings.add(
            FindingKind.UNKNOWN_KEY,
            f"{key} is no LoRA factor, and no tensor of this {reading.spec.family} model",
            "It may be a head that the trainer added, or the scales of a quantised base.",
            f"If the result can do without it, name it in {option('exclude')}.",
        )
        return
    reading.extras.append(edit)
    if reading.is_empty(key, info):
        return
    expected = _expected_shape(reading.spec, edit)
    if expected is None:
        reading.unchecked.append(key)
    elif info.shape != expected:
        problem = f"{key} has shape {list(info.shape)}, but this model needs {list(expected)}"
        advice = "Check trainable_token_indices in adapter_config.json." if isinstance(edit, SetRows) else wrong_model()
        reading.findings.add(FindingKind.SHAPE, problem, advice)


def peft_key(extra: ExtraTensor) -> str:
    """The key under which PEFT loads it. A raw state dict has another."""
    name = in_model(extra.name)
    if match := _OF_A_MODULE.fullmatch(name):
        return f"{PREFIX}{match[1]}.{_AS_PEFT_SAVES.get(match[2], match[2])}"
    return PREFIX + _NAMED_COPY.sub("", name)


def tensor_named(key: str) -> str:
    """The model's tensor that a key is about."""
    return _tensor_and_leaf(key)[0]


def _tensor_and_leaf(key: str) -> tuple[str, str | None]:
    """The model's tensor that a key is about, and PEFT's name for what it holds unless that is the tensor itself."""
    name = _WRAPPERS.sub("", in_model(key))
    if match := _OF_A_MODULE.fullmatch(name):
        return f"{match[1]}.{'bias' if match[2] == 'lora_B' else 'weight'}", match[2]
    return name, None


def _edit(
    spec: ModelSpec, settings: PeftSettings, leaf: str | None, module: ParsedName | None, common: dict[str, Any]
) -> ExtraTensor | None:
    key, name = common["name"], common["tensor"]
    segments, saved = key.split("."), [saved for saved in sorted(settings.saved_modules) if f"{saved}." in key]
    if leaf == "lora_magnitude_vector":
        return Magnitude(kind=ExtraKind.DORA_MAGNITUDE, settings={"use_dora": True}, **common)
    if leaf == "lora_B":
        scale = settings.rank_and_scale(name.removesuffix(".bias")).scale
        return BiasUpdate(
            kind=ExtraKind.LORA_BIAS, exclude="lora_B.bias", settings={"lora_bias": True}, scale=scale, **common
        )
    if leaf:
        fields = {"trainable_token_indices": settings.fields.get("trainable_token_indices")}
        indices = _token_indices(settings, name)
        return SetRows(
            kind=ExtraKind.TRAINED_TOKENS, exclude="token_adapter", settings=fields, indices=indices, **common
        )
    if (saved or "modules_to_save" in segments) and "original_module" not in segments:
        pattern = saved[0] if saved else "modules_to_save"
        return Replacement(kind=ExtraKind.SAVED_MODULE, exclude=pattern, settings={"modules_to_save": saved}, **common)
    head, is_classifier = name.partition(".")[0], settings.fields.get("task_type") in ("SEQ_CLS", "TOKEN_CLS")
    if is_classifier and head in CLASSIFIER_HEADS and "original_module" not in segments:
        return Replacement(kind=ExtraKind.SAVED_MODULE, exclude=head, **common)
    if "bias" in segments[-1] and settings.fields.get("bias", "none") != "none" and "original_module" not in segments:
        fields = {"bias": settings.fields["bias"]}
        return Replacement(kind=ExtraKind.TRAINED_BIAS, exclude=segments[-1], settings=fields, **common)
    owner = module or spec.names.parse(name.removesuffix(".bias"))
    if "original_module" in segments or (owner and owner.site.role in EMBEDDINGS):
        return Replacement(kind=ExtraKind.BASE_COPY, exclude=".".join(segments[-2:]), **common)
    if router := router_of_bias(spec, name):
        return RouterBias(kind=ExtraKind.BASE_WEIGHT, exclude=segments[-1], router=router, **common)
    if is_tensor_of(spec, name):
        return Replacement(kind=ExtraKind.BASE_WEIGHT, exclude=".".join(segments[-2:]), **common)
    return None


def _token_indices(settings: PeftSettings, name: str) -> tuple[int, ...]:
    """Those that the config gives the module of this weight. A tied head has the embedding's."""
    listed, module = settings.fields.get("trainable_token_indices"), name.removesuffix(".weight")
    if isinstance(listed, dict):
        matching = [indices for ending, indices in listed.items() if module.endswith(ending)]
        listed = next(iter(matching or listed.values()), None)
    is_valid = isinstance(listed, list | tuple) and all(type(index) is int and index >= 0 for index in listed)
    return tuple(listed or ()) if is_valid else ()


def _expected_shape(spec: ModelSpec, edit: ExtraTensor) -> Shape | None:
    """Where the model leaves the first axis open, as for a number of labels, that is taken from the edit's."""
    whole = shape_of(spec, edit.tensor)
    if isinstance(edit, Magnitude):
        kernel = edit.module.site.kernel if edit.module else ()
        rows = shape_of(spec, f"{edit.tensor.removesuffix('.weight')}.bias")
        return (1, *rows, *(1 for _ in kernel)) if kernel and rows else rows
    if isinstance(edit, SetRows):
        return (len(edit.indices), *whole[1:]) if whole and max(edit.indices, default=0) < whole[0] else (0,)
    head, *inner, leaf = spec.names.canonical(edit.tensor).split(".") if "." in edit.tensor else ("", "")
    if is_task_head(head):
        labels = edit.info.shape[:1] or (1,)
        return (
            None
            if inner or not spec.embedding
            else labels
            if leaf == "bias"
            else (*labels, spec.embedding.outputs.rows)
        )
    return whole


def _load(tensors: Tensors, key: str, rows: range | None = None) -> torch.Tensor:
    values = tensors.read(key, rows)
    return finite(values, [key]) if tensors.infos[key].dtype in dtypes.EPSILON else values
