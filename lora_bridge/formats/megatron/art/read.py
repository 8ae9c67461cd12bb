"""Reading what ART 0.5.20 and later save: a file for serving, or a checkpoint of their TrainerRank.

The two have the same file names. Only a field of the config tells that a checkpoint has Megatron's row order.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....adapter import Adapter, Piece
from ....adapter.adapter import Evidence
from ....algebra.layout import Layout
from ....conversion.options import CheckpointOptions, LayoutOptions
from ....conversion.reading import Reading
from ....conversion.source import CONFIG_FILE, WEIGHTS_FILE, Source
from ....errors import LoraBridgeError
from ....models.site import Site
from ....storage.documents import read_config
from ....storage.tensors import Tensors
from ...peft.names import Pair, parse_keys
from ...peft.read import open_weights, read_tensors
from ...peft.read_pairs import read_pairs
from ...peft.settings import PeftSettings
from ..names import row_order
from ..shards.files import find_shard
from ..shards.read import read as read_shards
from .alpha import step_of_backend, with_trained_alpha
from .config import CHECKPOINT, FORMAT_FIELD, SERVED, is_arts
from .handlers import HANDLERS, Handler, is_gemma4_moe
from .lost_rows import guarded
from .view import ArtTensors

_IGNORED = ("use_rslora", "alpha_pattern")
_EXPORT = "Export it with art.trainer_rank.materialize_lora(checkpoint, folder), and give that folder."


def find_save(path: Path) -> Path | None:
    """The weights in this folder if ART saved them, or the shards of a step that 0.5.18 has not joined yet."""
    weights = path / WEIGHTS_FILE
    if not weights.is_file() and step_of_backend(path, {FORMAT_FIELD: _format_in(path)}):
        return find_shard(path)
    return weights if weights.is_file() and _format_in(path) is not None else None


def has_its_config(source: Source) -> bool:
    """Whether the config that is given, or that lies beside a weights file of any name, is from ART."""
    return is_arts(source.config) or _format_in(source.folder) is not None


def read(source: Source) -> Adapter:
    """The weights, with the config beside them."""
    with source.adapter_config() as config:
        if source.found.name != WEIGHTS_FILE and find_shard(source.found):
            trained = with_trained_alpha(config, source.folder, source.options)
            return read_shards(replace(source, config={k: v for k, v in trained.items() if k not in _IGNORED}))
        reading = source.start_reading(config)
        file, marker = open_weights(source.found, {})  # a marker in the config may just have been copied forward
        saved_as = _format_in(source.folder) or config.get(FORMAT_FIELD)
        return _read_saved(reading, file, config, marker, saved_as)


def read_in_memory(reading: Reading, tensors: Tensors, config: Mapping[str, Any], marker: Mapping[str, Any]) -> Adapter:
    """A state dict. We write no checkpoint, so a marker in the config of one has been copied forward."""
    saved_as = config[FORMAT_FIELD]
    return _read_saved(reading, tensors, config, marker if saved_as == SERVED else {}, saved_as)


def _read_saved(
    reading: Reading, file: Tensors, config: Mapping[str, Any], marker: Mapping[str, Any], saved_as: object
) -> Adapter:
    handler = HANDLERS.get(reading.spec.family, Handler())
    tensors = ArtTensors(file, reading.spec, handler)
    if marker:  # ours, which describes the tensors even if the config is not theirs
        adapter = read_tensors(reading, tensors, config, marker)
    elif saved_as == SERVED:
        trained = with_trained_alpha({**config, FORMAT_FIELD: SERVED}, reading.origin.folder, reading.options)
        adapter = read_tensors(reading, tensors, _as_trained(reading, trained), {})
        adapter = guarded(replace(adapter, format="art"), handler)
    elif saved_as == CHECKPOINT:
        adapter = _read_checkpoint(reading, tensors, _as_trained(reading, config))
    else:
        raise LoraBridgeError(f"{FORMAT_FIELD} in {CONFIG_FILE} is {saved_as!r}, which is not known", _EXPORT)
    # A consumer's verdict depends on the keys and the config as they are stored.
    pieces = {site: [_as_stored(tensors, piece) for piece in own] for site, own in adapter.pieces.items()}
    stored = {field: config[field] for field in _IGNORED if field in config}
    return replace(adapter, pieces=pieces, config={**adapter.config, **stored})


def _format_in(folder: Path) -> object:
    try:
        config = read_config(folder / CONFIG_FILE)
        return config.get(FORMAT_FIELD) or (SERVED if step_of_backend(folder, config) else None)  # 0.5.18 has no field
    except (LoraBridgeError, OSError):  # PEFT's reader reports these
        return None


def _as_trained(reading: Reading, config: Mapping[str, Any]) -> dict[str, Any]:
    """ART copies the config of the adapter that it started from, even the fields that it does not train by."""
    for field in filter(config.get, _IGNORED):
        reading.note(f"{field} in the config is not applied: ART trains with alpha / rank in every module")
    return {field: value for field, value in config.items() if field not in _IGNORED}


def _read_checkpoint(reading: Reading, tensors: ArtTensors, config: Mapping[str, Any]) -> Adapter:
    """It has the tensors of ART's modules, joined over the ranks."""
    if is_gemma4_moe(reading.spec):
        problem = "in a TrainerRank checkpoint of Gemma 4 with experts, factors are scaled by the base's norm weights"
        raise LoraBridgeError(problem, _EXPORT)
    reading.note_unused("a TrainerRank checkpoint", LayoutOptions, CheckpointOptions)

    def stored_rows(site: Site, rows: Layout, _: Pair) -> Layout:
        return row_order(site).only(rows.parts)

    settings = PeftSettings(config, reading.alpha(config.get("lora_alpha"), "the config"))
    read_pairs(reading, tensors, settings, stored_rows, {})
    reading.stored.row_order = "megatron"
    reading.evidence["row order"] = Evidence("megatron", f"{FORMAT_FIELD} says that it is a TrainerRank checkpoint")
    return reading.finish("art", config)


def _as_stored(tensors: ArtTensors, piece: Piece) -> Piece:
    key = tensors.stored_key(piece.key)
    return piece if key == piece.key else replace(piece, key=key, name=parse_keys([key]).pairs[0].module)
