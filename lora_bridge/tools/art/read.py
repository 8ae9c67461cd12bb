"""Reading what ART 0.5.20 and later save: a file for serving, or a checkpoint of their TrainerRank.

The two have the same file names. Only a field of the config tells that a checkpoint has Megatron's row order.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...adapter.adapter import Adapter, Evidence
from ...adapter.piece import Piece
from ...algebra.layout import Layout
from ...algebra.lora import Lora
from ...architectures.site import Role, Site
from ...architectures.spec import ModelSpec
from ...common.arrays import bytes_of
from ...common.errors import AdapterError, LoraBridgeError
from ...common.lazy import torch
from ...common.messages import option
from ...conversion.options import CheckpointOptions, ConfigLike, LayoutOptions, ReadOptions
from ...conversion.reading import Reading, Source
from ...megatron.read_shards import read_shards
from ...megatron.shard_files import find_shard
from ...pairs.names import Pair, factor_keys, parse_keys
from ...pairs.read import open_weights, read_state_dict, read_tensors
from ...pairs.read_pairs import read_pairs
from ...pairs.settings import PeftSettings
from ...storage.documents import read_config
from ...storage.file_kinds import CONFIG_FILE, WEIGHTS_FILE
from ...storage.places import Place
from ...storage.tensors import Info, Tensors
from .releases import (
    ALPHA,
    CHECKPOINT,
    DOWN_A,
    DOWN_B,
    FORMAT_FIELD,
    GATE_UP_A,
    GATE_UP_B,
    HANDLERS,
    KEYS,
    SERVED,
    VALUES,
    Handler,
    expansion,
    is_arts,
    is_experts_key,
    is_gemma4_moe,
    keys_are_values,
)

_IGNORED = ("use_rslora", "alpha_pattern")
_EXPORT = "Export it with art.trainer_rank.materialize_lora(checkpoint, folder), and give that folder."


def find_save(folder: Place) -> Place | None:
    """The weights in this folder if ART saved them, or the shards of a step that 0.5.18 has not joined yet."""
    if (folder / WEIGHTS_FILE).is_file():
        return folder / WEIGHTS_FILE if _format_in(folder) is not None else None
    shard = find_shard(folder)
    return shard if shard and step_of_backend(folder, {FORMAT_FIELD: _format_in(folder)}) else None


def has_its_config(source: Source) -> bool:
    """Whether the config that is given, or that lies beside a weights file of any name, is from ART."""
    return is_arts(source.config) or _format_in(source.place.folder) is not None


def read(source: Source) -> Adapter:
    """The weights, with the config beside them."""
    with source.adapter_config() as config:
        if source.path.name != WEIGHTS_FILE and find_shard(source.place):
            trained = with_trained_alpha(config, source.place.folder, source.options)
            return read_shards(replace(source, config={k: v for k, v in trained.items() if k not in _IGNORED}))
        reading = source.start_reading(config)
        file, marker = open_weights(source.path, {})  # a marker in the config may just have been copied forward
        saved_as = _format_in(source.place.folder) or config.get(FORMAT_FIELD)
        return _read_saved(reading, file, config, marker, saved_as, source.place.folder)


def read_in_memory(
    tensors: Mapping[str, torch.Tensor], config: ConfigLike | None, options: ReadOptions, one_of_several: bool
) -> Adapter:
    """A state dict. We write no checkpoint, so a marker in the config of one has been copied forward."""

    def read(reading: Reading, held: Tensors, fields: Mapping[str, Any], marker: Mapping[str, Any]) -> Adapter:
        saved_as = fields[FORMAT_FIELD]
        return _read_saved(reading, held, fields, marker if saved_as == SERVED else {}, saved_as, None)

    return read_state_dict(tensors, config, options, one_of_several, read)


def _read_saved(
    reading: Reading,
    file: Tensors,
    config: Mapping[str, Any],
    marker: Mapping[str, Any],
    saved_as: object,
    folder: Place | None,
) -> Adapter:
    handler = HANDLERS.get(reading.spec.family, Handler())
    tensors = ArtTensors(file, reading.spec, handler)
    if marker:  # ours, which describes the tensors even if the config is not theirs
        adapter = read_tensors(reading, tensors, config, marker)
    elif saved_as == SERVED:
        trained = with_trained_alpha({**config, FORMAT_FIELD: SERVED}, folder, reading.options)
        adapter = read_tensors(reading, tensors, _as_trained(reading, trained), {})
        adapter = guarded(replace(adapter, format="art"), handler)
    elif saved_as == CHECKPOINT:
        adapter = _read_checkpoint(reading, tensors, _as_trained(reading, config))
    else:
        raise AdapterError(f"{FORMAT_FIELD} in {CONFIG_FILE} is {saved_as!r}, which is not known", _EXPORT)
    # A consumer's verdict depends on the keys and the config as they are stored.
    pieces = {site: [_as_stored(tensors, piece) for piece in pieces] for site, pieces in adapter.pieces.items()}
    stored = {field: config[field] for field in _IGNORED if field in config}
    return replace(adapter, pieces=pieces, config={**adapter.config, **stored})


def _format_in(folder: Place) -> object:
    try:
        config = read_config((folder / CONFIG_FILE).fetched())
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
        raise AdapterError(problem, _EXPORT)
    reading.note_unused("a TrainerRank checkpoint", LayoutOptions, CheckpointOptions)

    def stored_rows(site: Site, rows: Layout, _: Pair) -> Layout:
        return site.grouped_rows.only(rows.parts)

    settings = PeftSettings(config, reading.alpha(config.get("lora_alpha"), "the config"))
    read_pairs(reading, tensors, settings, stored_rows, {})
    reading.stored.row_order = "megatron"
    reading.evidence["row order"] = Evidence("megatron", f"{FORMAT_FIELD} says that it is a TrainerRank checkpoint")
    return reading.finish("art", config)


def _as_stored(tensors: ArtTensors, piece: Piece) -> Piece:
    key = tensors.stored_key(piece.key)
    return piece if key == piece.key else replace(piece, key=key, name=parse_keys([key]).pairs[0].module)


_STEP = re.compile(r"\d{4,12}")
_OPTIMIZER = "optimizer_states*"  # beside the checkpoints. ART's other backends have no such folder


def step_of_backend(folder: Place | None, config: Mapping[str, Any]) -> int | None:
    """The step's number, if ART's Megatron backend keeps this folder."""
    if folder is None or folder.parent.name != "checkpoints" or not _STEP.fullmatch(folder.name):
        return None
    is_megatrons = config.get(FORMAT_FIELD) == SERVED or folder.parent.parent.glob(_OPTIMIZER)
    return int(folder.name) if is_megatrons and config.get(FORMAT_FIELD) != CHECKPOINT else None


def with_trained_alpha(config: Mapping[str, Any], folder: Place | None, options: ReadOptions) -> dict[str, Any]:
    """The config of a file for serving, or of shards. Step 0 is not trained yet, and so means what it says."""
    alpha, of_backend, step = config.get("lora_alpha"), ALPHA * expansion(config), step_of_backend(folder, config)
    if step is None and alpha != of_backend and options.get("source_alpha") is None:
        raise AdapterError(
            f"the config's alpha is {alpha!r}, but ART's backend trains with {of_backend} whatever the config says",
            f"Pass {option('source_alpha', of_backend)} if the backend trained this, and the config's alpha if "
            "TrainerRank did.",
        )
    return {**config, "lora_alpha": of_backend} if step else dict(config)


class ArtTensors:
    """A `Tensors` without what ART adds: its own name for experts, copies of the keys' factors, and padding."""

    def __init__(self, file: Tensors, spec: ModelSpec, handler: Handler) -> None:
        self._file = file
        # Our names take any prefix, and `attn` too. Only a rename that adds a parent module needs undoing.
        self._renames = {} if handler.takes_plain_names else handler.renames
        self._copies = _copies_of_keys(file, spec, handler)
        self._shapes = _unpadded_shapes(spec, handler)
        copies = set(self._copies.values())
        self._stored = {self._plain(key): key for key in file.infos if key not in copies}
        if len(self._stored) + len(copies) < len(file.infos):
            raise AdapterError("the file has the experts under both ART's and transformers' names", "Save it again.")
        self.infos = {key: self._info(stored) for key, stored in self._stored.items()}

    def stored_key(self, key: str) -> str:
        """The file's own key."""
        return self._stored.get(key, key)

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        stored = [self._stored[key] for key in keys]
        values = self._file.stack(stored)
        for key, value in zip(stored, values, strict=True) if self._copies else ():
            if key in self._copies and bytes_of(self._file.read(self._copies[key])) != bytes_of(value):
                problem = f"{self._copies[key]} is no copy of {KEYS}, though this layer's keys are its values"
                raise AdapterError(problem, "ART saves them equal, so the file was changed. Save it again.")
        rows, columns = self.infos[keys[0]].shape[-2:] if values.ndim == 3 else values.shape[-2:]
        if values.shape[-2:] == (rows, columns):
            return values
        blocks = 2 if keys[0].endswith(GATE_UP_B) else 1  # gate and up are each padded
        return torch.cat([block[:, : rows // blocks, :columns] for block in values.chunk(blocks, 1)], 1)

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        stored = self._stored[key]
        if stored not in self._copies and self.infos[key] == self._file.infos[stored]:
            return self._file.read(stored, rows)
        whole = self.stack([key])[0]
        return whole if rows is None else whole[rows.start : rows.stop]

    def _plain(self, key: str) -> str:
        for plain, renamed in self._renames.items():
            key = key.replace(renamed, plain, 1)
        return key

    def _info(self, key: str) -> Info:
        info = self._file.infos[key]
        for ending, (axis, padded, size) in self._shapes.items():
            if key.endswith(ending) and is_experts_key(key) and len(info.shape) == 2 and info.shape[axis] == padded:
                return Info(info.dtype, (size, info.shape[1]) if axis == 0 else (info.shape[0], size))
        return info


def _copies_of_keys(file: Tensors, spec: ModelSpec, handler: Handler) -> dict[str, str]:
    """For each factor of attention's keys, the key of its copy."""
    copies: dict[str, str] = {}
    for site in filter(keys_are_values, spec.sites):
        of_keys, of_values = (factor_keys(handler.name(site, leaf)) for leaf in (KEYS, VALUES))
        copies |= dict(zip(of_keys, of_values, strict=True))
    return {key: copy for key, copy in copies.items() if key in file.infos and copy in file.infos}


def _unpadded_shapes(spec: ModelSpec, handler: Handler) -> dict[str, tuple[int, int, int]]:
    """By the ending of one expert's key: the axis that ART's modules pad, its size there, and its true size."""
    site = next((site for site in spec.sites if site.role is Role.EXPERTS_OUT), None)
    if site is None:
        return {}
    hidden, width = site.outputs.rows, site.inputs
    padded_hidden, padded_width = handler.padded(hidden, width)
    shapes = {
        GATE_UP_A: (1, padded_hidden, hidden),
        GATE_UP_B: (0, 2 * padded_width, 2 * width),
        DOWN_A: (1, padded_width, width),
        DOWN_B: (0, padded_hidden, hidden),
    }
    return {ending: (axis, padded, size) for ending, (axis, padded, size) in shapes.items() if padded != size}


FAULTY_RELEASE = (0, 5, 20)


def zeros_at_the_end(handler: Handler, site: Site) -> int:
    """How many rows of the site's B that release saves as zeros."""
    width = site.outputs.rows // 2
    return min(handler.padded(site.inputs, width)[1] - width, width) if site.alternates else 0


def guarded(adapter: Adapter, handler: Handler) -> Adapter:
    """The same adapter, but loading a B that shows the fault raises."""
    pieces = {site: [_guarded(handler, site, piece) for piece in pieces] for site, pieces in adapter.pieces.items()}
    return replace(adapter, pieces=pieces)


def _guarded(handler: Handler, site: Site, piece: Piece) -> Piece:
    zeros = zeros_at_the_end(handler, site) * piece.layout.rows // site.outputs.rows

    def load(experts: range) -> Lora:
        lora = piece.load(experts)
        if not lora.b[:, -zeros:].any() and lora.b.any():
            raise AdapterError(
                f"the B of {piece.name} ends in {zeros} rows of zeros, as ART 0.5.20 saves it: that release loses "
                "some trained rows of gpt-oss's experts, and moves others",
                "Use a TrainerRank checkpoint, or train with ART 0.5.21 or later.",
                f"To take the file as it is, and as ART served it, remove {FORMAT_FIELD} from its config.",
            )
        return lora

    return replace(piece, read=load) if zeros else piece
