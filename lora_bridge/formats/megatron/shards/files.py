"""The files of one shard set: all of them, and none from another save."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ....common import limits
from ....common.text import listing
from ....conversion import marker
from ....errors import LoraBridgeError
from ....storage.documents import read_bounded, split_entries
from ....storage.safetensors import SafetensorsFile

_NAME = re.compile(r"adapter_(?:(model)-(\d{1,9})-of-(\d{1,9})\.safetensors|manifest-(\d{1,9})-of-(\d{1,9})\.json)")
_STALE = "Remove the files of the older save, or save again into an empty folder."


@dataclass(frozen=True)
class Shard:
    """One rank's tensors, and its manifest with each entry left as text. Older saves have none."""

    file: SafetensorsFile
    manifest: dict[str, msgspec.Raw] | None


class FileNames(NamedTuple):
    """Those of one rank."""

    weights: str
    manifest: str


def file_names(index: int, count: int) -> FileNames:
    """The names of one rank's files. Ranks are numbered from 0 to below `count`."""
    tag = f"{index + 1:02d}-of-{count:02d}"
    return FileNames(f"adapter_model-{tag}.safetensors", f"adapter_manifest-{tag}.json")


def is_shard(path: Path) -> bool:
    """Whether this is a rank's weights or manifest, by its name."""
    return _NAME.fullmatch(path.name) is not None


def find_shard(path: Path) -> Path | None:
    """A file of a shard set: this one, or one in this folder."""
    return next(filter(is_shard, sorted(path.iterdir()) if path.is_dir() else [path]), None)


def open_shards(folder: Path) -> tuple[list[Shard], dict[str, Any]]:
    """The shards in rank order, and their marker."""
    weights, manifests = _list(folder)
    shards, tensors = [], 0
    for index, path in enumerate(weights):
        shards.append(Shard(SafetensorsFile(path), _read_manifest(manifests[index]) if manifests else None))
        infos, manifest = shards[-1].file.infos, shards[-1].manifest
        if manifest is not None and manifest.keys() != infos.keys():
            key = min(manifest.keys() ^ infos.keys())
            problem = f"{manifests[index].name} does not match {path.name}: only one of them has {key}"
            raise LoraBridgeError(problem, _STALE)
        tensors += len(infos)
        if tensors > limits.TENSORS_IN_ALL:
            raise LoraBridgeError(f"the shards hold more than the limit of {limits.TENSORS_IN_ALL:,} tensors")
    markers = [marker.read(shard.file.metadata, shard.file.path) for shard in shards]
    for path, other in zip(weights, markers, strict=True):
        if other != markers[0]:
            raise LoraBridgeError(f"{path.name} and {weights[0].name} are from different saves: one is stale", _STALE)
    return shards, markers[0]


def _read_manifest(path: Path) -> dict[str, msgspec.Raw]:
    return split_entries(read_bounded(path, limits.MANIFEST_BYTES), path, fields=8)


def _list(folder: Path) -> tuple[list[Path], list[Path]]:
    weights, manifests, counts = dict[int, Path](), dict[int, Path](), dict[int, str]()
    for path in sorted(folder.iterdir()):
        if match := _NAME.fullmatch(path.name):
            found, number, count = (
                weights if match[1] else manifests,
                int(match[2] or match[4]),
                int(match[3] or match[5]),
            )
            counts.setdefault(count, path.name)
            if len(counts) > 1:
                raise LoraBridgeError(f"{' and '.join(counts.values())} are from different saves: one is stale", _STALE)
            if not 1 <= number <= count <= limits.SHARDS or found.setdefault(number, path) != path:
                raise LoraBridgeError(f"{path.name} has a rank number that is repeated or out of range", _STALE)
    (count,) = counts
    missing = [file_names(index, count).weights for index in range(count) if index + 1 not in weights]
    missing += [file_names(index, count).manifest for index in range(count) if manifests and index + 1 not in manifests]
    if missing:
        raise LoraBridgeError(
            f"{folder} lacks {listing(missing)}",
            "Every rank's files are needed. Wait for the save to end, or copy them from the other nodes.",
        )
    return [weights[number] for number in sorted(weights)], [manifests[number] for number in sorted(manifests)]
