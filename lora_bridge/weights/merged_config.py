"""The configs of a merged model: the base's, with what training changed."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..adapter import Adapter, ExtraKind
from ..adapter.edits import files_of
from ..errors import LoraBridgeError
from ..models.config_changes import apply_changes, changes_between
from ..storage.documents import read_config, read_table
from ..storage.file_kinds import GENERATION_CONFIG, TOKENIZER_CONFIG
from .trained_model import TrainedModel

CONFIG = "config.json"
_TASKS = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}


def changed_configs(
    model: TrainedModel,
    adapters: Sequence[Adapter],
    files: Mapping[str, Path],
    has_own_tokenizer: bool,
    dtype: str | None,
) -> dict[str, dict[str, Any]]:
    """Those that differ from the ones among `files`, by their names."""
    before = {
        name: read_config(files[name])
        for name in (CONFIG, GENERATION_CONFIG)
        if name in files and (name == CONFIG or has_own_tokenizer)
    }
    after = copy.deepcopy(before)
    config = after[CONFIG]
    for adapter in adapters:
        for extra in files_of(adapter, ExtraKind.MODEL_CONFIG):
            apply_changes(config, extra.changes)
        if adapter.origin.live_config:
            apply_changes(config, changes_between(before[CONFIG], adapter.origin.live_config))
    if model.spec.resized_from and model.spec.embedding:
        _set(config, "vocab_size", model.spec.embedding.inputs)
    if model.is_untied or (model.task_head and model.spec.tied):
        _set(config, "tie_word_embeddings", False)
        config["tie_word_embeddings"] = False
    if dtype:
        _make_plain(config, dtype)
        config["dtype"] = dtype
    if model.task_head:
        config |= _task_fields(model, adapters)
    if has_own_tokenizer:
        _align_with_tokenizer(model, config, after.get(GENERATION_CONFIG, {}), files)
    return {name: fields for name, fields in after.items() if fields != before[name]}


def _text(config: dict[str, Any]) -> dict[str, Any]:
    return text if isinstance(text := config.get("text_config"), dict) else config


def _set(config: dict[str, Any], name: str, value: Any) -> None:
    """For the language model, and at the top if that repeats it."""
    _text(config)[name] = value
    if name in config:
        config[name] = value


def _make_plain(fields: dict[str, Any], dtype: str) -> None:
    fields.pop("quantization_config", None)
    fields.update({name: dtype for name in ("dtype", "torch_dtype") if name in fields})
    for inner in (value for value in fields.values() if isinstance(value, dict)):
        _make_plain(inner, dtype)


def _task_fields(model: TrainedModel, adapters: Sequence[Adapter]) -> dict[str, Any]:
    """PEFT does not save the labels' names. A config beside the adapter, or the base's own, may have them."""
    from transformers.models.auto import modeling_auto

    adapter = next((one for one in adapters if one.config.get("task_type") in _TASKS), None)
    if adapter is None:
        problem = f"the adapter has {next(iter(model.task_head))}, but its task_type does not say what that is for"
        raise LoraBridgeError(problem, f"Set it in adapter_config.json to one of {', '.join(_TASKS)}.")
    task, family = adapter.config["task_type"], model.spec.family
    name = getattr(modeling_auto, f"MODEL_FOR_{_TASKS[task]}_MAPPING_NAMES").get(family)
    if name is None:
        raise LoraBridgeError(f"transformers has no class for {task} on a {family} model", "Merge it with PEFT.")
    count = min(info.shape[0] for info in model.task_head.values() if info.shape)  # the others are hidden layers
    beside = adapter.origin.folder / CONFIG if adapter.origin.folder else None
    recorded = [*([read_config(beside)] if beside and beside.is_file() else []), model.spec.config]
    named = (
        labels for fields in recorded if isinstance(labels := fields.get("id2label"), dict) and len(labels) == count
    )
    labels = next(named, {str(number): f"LABEL_{number}" for number in range(count)})
    numbers = {
        str(label): number for number, (_, label) in enumerate(sorted(labels.items(), key=lambda x: (len(x[0]), x[0])))
    }
    return {"architectures": [name], "id2label": labels, "label2id": numbers} | (
        {"num_labels": count} if "num_labels" in model.spec.config else {}
    )


def _align_with_tokenizer(
    model: TrainedModel, config: dict[str, Any], generation: dict[str, Any], files: Mapping[str, Path]
) -> None:
    """As transformers' Trainer does before it trains. PEFT saves neither config, so that would be lost."""
    tokens = model.spec.embedding.inputs if model.spec.embedding else 0
    for field, number in _special_tokens(files).items():
        for fields in (_text(config), generation) if number < tokens else ():
            listed = fields[field] if isinstance(fields.get(field), list) else [fields.get(field)]
            if number in listed:
                continue
            others = [other for other in listed if other is not None]
            stops_too = fields is generation and field == "eos_token_id" and others
            fields[field] = [number, *others] if stops_too else number


def _special_tokens(files: Mapping[str, Path]) -> dict[str, int]:
    """The numbers of the tokens that end and pad a text, by the configs' fields for them."""
    settings = read_table(files[TOKENIZER_CONFIG])
    listed = read_table(files["tokenizer.json"]).get("added_tokens") if "tokenizer.json" in files else None
    decoder = settings.get("added_tokens_decoder")
    tokens = [
        (token.get("id"), token) for token in (listed if isinstance(listed, list) else ()) if isinstance(token, dict)
    ]
    tokens += decoder.items() if isinstance(decoder, dict) else ()
    numbers = {
        str(token.get("content")): int(str(n)) for n, token in tokens if isinstance(token, dict) and str(n).isdecimal()
    }
    texts = {f"{name}_id": settings.get(name) for name in ("eos_token", "pad_token")}
    texts = {field: text.get("content") if isinstance(text, dict) else text for field, text in texts.items()}
    return {field: numbers[text] for field, text in texts.items() if isinstance(text, str) and text in numbers}
