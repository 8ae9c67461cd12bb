"""Telling which weights a base has: whether it holds an adapter already, and whether it is the same as another."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..adapter.adapter import Adapter
from ..common import dtypes
from ..common.arrays import bytes_of
from ..common.errors import FindingKind, LoraBridgeError
from ..common.lazy import torch
from ..common.messages import option
from ..storage.checkpoint import Checkpoint
from ..storage.documents import read_config, to_json
from ..storage.file_kinds import MERGE_RECORD
from .update import SiteUpdates

_INPUTS = 16


def merge_record(base: Path, adapters: Sequence[Adapter], files: Iterable[str]) -> bytes:
    """The base's record with these adapters added. It lists the merge's files too, which `force` may then delete."""
    fingerprints = [*_fingerprints_in(base), *(list(_digests(adapter)) for adapter in adapters)]
    return to_json({"fingerprints": fingerprints, "files": sorted(files)})


def require_unmerged(adapter: Adapter, base: Path | None = None) -> None:
    """Raise if the base holds the adapter already. By default, that is the one which it was opened for."""
    base = base or adapter.origin.model_folder
    if base is None or "already-merged" in adapter.allowed:
        return
    known = {str(digest) for fingerprint in _fingerprints_in(base) for digest in fingerprint}
    if known and not known.isdisjoint(_digests(adapter)):
        raise LoraBridgeError(
            f"{base} already has {adapter.origin.given or 'this adapter'} merged into it, so it would count twice",
            f"Use that model as it is, or give {option('model')} the base that the adapter was trained on.",
            f"To add it again, pass {option('allow', 'already-merged')}.",
            kind=FindingKind.BASE,
        )


def _fingerprints_in(base: Path) -> list[list[object]]:
    listed = read_config(base / MERGE_RECORD).get("fingerprints") if (base / MERGE_RECORD).is_file() else None
    return [digests for digests in listed if isinstance(digests, list)] if isinstance(listed, list) else []


def _digests(adapter: Adapter) -> Iterator[str]:
    """Of a few columns of the update at a site of each kind. Like a merge's, their bits depend on no format."""
    by_kind = {site.name_in_layer(site.leaf): site for site in adapter.pieces}  # the last layer's
    for site in by_kind.values():
        update = SiteUpdates(site, [adapter.pieces[site]], range(1)).on_matrix(0, site.outputs)
        tile = update.tile(slice(None), slice(_INPUTS), False, torch.device("cpu")) + 0.0 if update else None
        if tile is not None and tile.any():
            yield hashlib.sha256(bytes_of(tile)).hexdigest()[:16]


_ROWS = 4


def have_same_samples(one: Checkpoint, other: Checkpoint) -> bool | None:
    """A cast makes no difference. None if all that can be compared is the same, but some cannot, as if quantised."""
    by_kind: dict[str, list[str]] = {}
    for key in sorted(one.infos):
        by_kind.setdefault(re.sub(r"\.\d+\.", ".", key), []).append(key)
    samples = {keys[index] for keys in by_kind.values() for index in (0, len(keys) // 2, -1)}
    compared = [key for key in sorted(samples) if _are_comparable(one, other, key)]
    if not all(_have_same_rows(one, other, key) for key in compared):
        return False
    return True if len(compared) == len(samples) else None


def _are_comparable(one: Checkpoint, other: Checkpoint, key: str) -> bool:
    ours, theirs = one.infos[key], other.infos.get(key)
    is_alike = theirs is not None and ours.shape == theirs.shape and bool(ours.shape)
    return is_alike and all(side.infos[key].dtype in dtypes.EPSILON for side in (one, other))


def _have_same_rows(one: Checkpoint, other: Checkpoint, key: str) -> bool:
    shape = one.infos[key].shape
    rows = None if len(shape) == 1 else range(min(_ROWS if len(shape) == 2 else 1, shape[0]))
    ours, theirs = one.read(key, rows), other.read(key, rows)
    return ours.to(theirs.dtype).equal(theirs) or theirs.to(ours.dtype).equal(ours)
