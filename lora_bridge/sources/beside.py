"""What was trained, and lies in files beside the adapter's own: a tower, a value head, or a changed config."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..adapter.extras import ExtraFile, ExtraKind
from ..architectures.config import changes_between
from ..architectures.parameters import is_tensor_of, matrix_named
from ..architectures.site import EMBEDDINGS
from ..common.errors import FindingKind, LoraBridgeError
from ..common.messages import listing, option
from ..conversion.reading import Reading
from ..conversion.side_files import side_folders
from ..pairs.extras import read_extra, tensor_named
from ..pairs.settings import PeftSettings
from ..storage.documents import read_config
from ..storage.file_kinds import MODEL_CONFIG, TENSOR_FILES, TRAINER_STATE, VALUE_HEADS, WHOLE_MODEL, is_named
from ..storage.safetensors import SafetensorsFile
from ..storage.tensors import read_pickled
from ..storage.torch_save import StoredTensor, TorchSaveFile

_ADAPTERS = ("adapter_*", "*adapters.safetensors", "mp_rank_*", "*.distcp")  # in any format, and their snapshots
_TRLS_VALUE_HEAD = "pytorch_model.bin"  # TRL saves it alone under the name of a whole model
_OUTPUTS = frozenset({"input_ids", "attention_mask", "labels", "logits", "logprobs", "log_probs", "hidden_states"})
_VALUE_HEAD_KEYS = ("v_head.", "value_head.")


def may_be_trained(name: str) -> bool:
    """Whether this is a file of tensors that its name does not explain."""
    is_ordinary = is_named(name, (".*", *_ADAPTERS, *TRAINER_STATE, *WHOLE_MODEL)) and name != _TRLS_VALUE_HEAD
    return is_named(name, TENSOR_FILES) and not is_ordinary


def read_files_beside(reading: Reading) -> None:
    """Add each to the reading, as extras or as a finding."""
    folder = reading.origin.folder
    if folder is None or reading.findings.all():
        return
    for path in sorted(folder.iterdir()):
        if may_be_trained(path.name) and path.is_file() and not _is_the_source(reading, path):
            _read_file(reading, path)
    configs = (place / MODEL_CONFIG for place in side_folders(folder, reading.stored.kind == "checkpoint"))
    config = next(filter(Path.is_file, configs), None)
    if config and (changes := changes_between(reading.spec.config, read_config(config))):
        if reading.excluded(MODEL_CONFIG):
            reading.left_out.unmeasured = True
            return
        reading.note(f"{MODEL_CONFIG} beside the adapter changes the model's {listing(changes)}")
        reading.extras.append(_as_extra(config, ExtraKind.MODEL_CONFIG, changes))


def _is_the_source(reading: Reading, path: Path) -> bool:
    return reading.origin.weights is not None and path.name == reading.origin.weights.name


def _read_file(reading: Reading, path: Path) -> None:
    keys = _keys_in(path)
    if keys is not None and (_OUTPUTS.issuperset(keys) or _is_a_copy(reading, keys)):
        return
    is_value_head = path.name in VALUE_HEADS or (keys and all(key.startswith(_VALUE_HEAD_KEYS) for key in keys))
    if path.name == _TRLS_VALUE_HEAD and not is_value_head:
        return
    if reading.excluded(path.name):
        reading.left_out.unmeasured = True
    elif is_value_head:
        reading.extras.append(_as_extra(path, ExtraKind.VALUE_HEAD, {}))
    elif keys and all(is_tensor_of(reading.spec, tensor_named(key)) for key in keys):
        _read_weights(reading, path)
    elif reading.allows("unexplained-files"):
        reading.note(f"{path.name} is not read, as allowed")
        reading.left_out.unmeasured = True
    else:
        reading.findings.add(
            FindingKind.UNEXPLAINED_FILE,
            f"{path} lies beside the adapter, and has tensors that are no part of it or of this model"
            + (f": {listing(keys, 2)}" if keys else ""),
            "If they were trained with the adapter, the result would lack them.",
            f"If not, move the file away, or pass {option('allow', 'unexplained-files')}.",
            group=path.name,
        )


def _as_extra(path: Path, kind: ExtraKind, changes: dict[str, Any]) -> ExtraFile:
    return ExtraFile(name=path.name, kind=kind, exclude=path.name, file=path.name, path=path, changes=changes)


def _read_weights(reading: Reading, path: Path) -> None:
    tensors = SafetensorsFile(path) if path.suffix == ".safetensors" else read_pickled(path)
    wanted, first = [key for key in tensors.infos if not reading.excluded(key)], len(reading.extras)
    reading.left_out.unmeasured |= len(wanted) < len(tensors.infos)
    settings = PeftSettings({"r": 1, "lora_alpha": 1})  # the adapter's config says nothing of this file
    for key in wanted:
        read_extra(reading, tensors, settings, key)
    reading.extras[first:] = [
        replace(extra, kind=ExtraKind.BASE_WEIGHT, exclude=path.name, file=path.name)
        for extra in reading.extras[first:]
    ]
    if wanted:
        reading.note(f"{path.name} has {len(wanted):,} of the model's own tensors, which count as trained")


def _is_a_copy(reading: Reading, keys: Collection[str]) -> bool:
    """Of an adapter, or of the model. A matrix under a pair was frozen, so a file of what was trained has none."""
    if any("lora_" in key.lower() for key in keys):
        return True
    adapted = {site for site, pieces in reading.pieces.items() if pieces}
    frozen = {site for site in adapted if site.role not in EMBEDDINGS} or adapted
    return any((module := matrix_named(reading.spec, tensor_named(key))) and module.site in frozen for key in keys)


def _keys_in(path: Path) -> list[str] | None:
    """Those of its tensors, but none for an optimizer's state. None if it cannot be read as data."""
    try:
        if path.suffix == ".safetensors":
            return list(SafetensorsFile(path).infos)
        contents = TorchSaveFile(path).contents
    except LoraBridgeError:
        return None
    keys = list(_tensor_keys(contents))
    return [] if any(key.endswith((".exp_avg", ".momentum_buffer")) for key in keys) else keys


def _tensor_keys(contents: Any) -> Iterator[str]:
    waiting, seen = [("", contents)], set[int]()
    while waiting:  # a pickle may nest deeply, or hold itself
        key, value = waiting.pop()
        if isinstance(value, StoredTensor):
            yield key[1:] or "a tensor"
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [(f"{key}.{name}"[-500:], entry) for name, entry in entries if isinstance(name, str | int)]
