"""What SGLang makes of the files in an adapter's folder. It reads more of them than PEFT does."""

from __future__ import annotations

import filecmp
import json
from collections.abc import Collection, Mapping
from pathlib import Path

from ...adapter import Adapter
from ...common import limits
from ...conversion.verdict import Problem, Verdict
from ...errors import LoraBridgeError
from ...models.names import layer_of
from ...models.site import EMBEDDINGS
from ...storage.documents import read_bounded, read_table
from ...storage.safetensors import SafetensorsFile
from ...storage.tensors import Info, read_pickled
from ..megatron.shards.files import is_shard
from ..peft.names import key_of_b
from .names import ADDED_TOKEN_TENSORS, target_of, targets_for

_ADDED_TOKENS = "added_tokens.json"
_MODEL_INDEX = "model.safetensors.index.json"
_TRAINER_STATE = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")


def add_folder(verdict: Verdict, adapter: Adapter, folder: Path, targets: Collection[str]) -> None:
    """Add what follows from the files beside the adapter's own, and from how its own are cut."""
    embedding = adapter.spec.embedding
    if embedding and _adds_tokens(folder / _ADDED_TOKENS, vocabulary=embedding.inputs):
        verdict.add("refused", _ADDED_TOKENS, "that file must be a table of tokens that the base has")
    own = _own_files(adapter, folder)
    try:
        read = _files_read(folder)
        others = {path: _infos(path) for path in read if path not in own}
    except LoraBridgeError as error:
        verdict.add("refused", "this folder", f"it fails on a file beside the adapter: {error.findings[0].problem}")
        return
    if not set(own).issubset(read):
        instead = f"it reads {read[0].name} instead" if read else "it finds no weights file that it would read"
        verdict.add("dropped" if read else "refused", own[0].name, instead)
    sharded = adapter.stored.kind == "shards"
    if not (others or sharded):
        return
    held = {key: (path, info) for path in own if path in read for key, info in _infos(path).items()}
    if sharded and not _all_whole(adapter, {key: info for key, (_, info) in held.items()}):
        verdict.add("refused", "these shards", "it does not join matrices that tensor parallelism has cut")
    for path, infos in others.items():
        if any(filecmp.cmp(path, own_file, shallow=False) for own_file in own if own_file in read):
            continue
        for key, info in infos.items():
            problem = _twice(path, info, *held[key]) if key in held else _stray(key, adapter.spec.layers, targets)
            if problem:
                verdict.add(problem[0], f"{key} in {path.name}", f"it reads every weights file, and {problem[1]}")


def _adds_tokens(path: Path, vocabulary: int) -> bool:
    """Whether SGLang refuses this file. It passes over one that is text, but no JSON."""
    if not path.exists():
        return False
    try:
        tokens = json.loads(read_bounded(path, limits.CONFIG_BYTES).decode())
    except json.JSONDecodeError:
        return False
    except (ValueError, RecursionError, LoraBridgeError):
        return True
    if not isinstance(tokens, dict):
        return tokens not in (None, [], "")
    return any(not isinstance(token, int | float) or token >= vocabulary for token in tokens.values())


def _own_files(adapter: Adapter, folder: Path) -> list[Path]:
    if adapter.origin.weights:
        return [adapter.origin.weights]
    return sorted(path for path in folder.glob("*.safetensors") if is_shard(path))


def _files_read(folder: Path) -> list[Path]:
    """SGLang takes an adapter's folder for a model's: it reads all files of the first kind that it finds."""
    safetensors, bins, pts = (sorted(folder.glob(f"[!.]*.{suffix}")) for suffix in ("safetensors", "bin", "pt"))
    if not safetensors:
        return [path for path in bins or pts if not path.name.endswith(_TRAINER_STATE)]
    if not (folder / _MODEL_INDEX).is_file():
        return safetensors
    listed = read_table(folder / _MODEL_INDEX).get("weight_map")
    names = {str(name) for name in listed.values()} if isinstance(listed, dict) else set()
    if not names <= {path.name for path in safetensors}:
        raise LoraBridgeError(f"{_MODEL_INDEX} lists files that are not there")
    return [path for path in safetensors if path.name in names]


def _infos(path: Path) -> Mapping[str, Info]:
    return (SafetensorsFile(path) if path.suffix == ".safetensors" else read_pickled(path)).infos


def _all_whole(adapter: Adapter, stored: Mapping[str, Info]) -> bool:
    for site, piece in adapter.each_piece():
        a, b = stored.get(piece.key), stored.get(key_of_b(piece.key))
        if not (a and b and a.shape[-1] == site.inputs and b.shape[-2] == piece.layout.rows):
            return False
    return True


def _twice(path: Path, info: Info, own_file: Path, own_info: Info) -> Problem | None:
    if path.suffix == ".safetensors" and path < own_file:  # the later name wins; pickles are read in no fixed order
        return None
    return "misread" if info.shape == own_info.shape else "refused", "this tensor replaces the adapter's"


def _stray(key: str, layers: int, targets: Collection[str]) -> Problem | None:
    layer, is_factor = layer_of(key), ".lora_" in key
    if layer is not None and layer >= layers:
        return "refused", "this tensor is past the last layer"
    enabled = {target_of(segment) for segment in key.split(".")}.intersection(targets)
    if is_factor and (enabled & targets_for(*EMBEDDINGS) if layer is None else enabled):
        return "misread", "it adds this tensor to the adapter"
    if layer is not None and enabled:
        return "refused", "it takes this tensor for a lora_B"
    if layer is None and any(name in key for name in ADDED_TOKEN_TENSORS):
        return "refused", "it takes this tensor for added tokens"
    return None
