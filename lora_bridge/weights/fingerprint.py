"""The record, in a merged model, of the adapters that it has. It tells when one is merged there a second time."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..adapter import Adapter
from ..adapter.dense import SiteUpdates
from ..common.arrays import bytes_of
from ..common.lazy import torch
from ..common.spelling import option
from ..errors import FindingKind, LoraBridgeError
from ..storage.documents import read_config, to_json
from ..storage.file_kinds import MERGE_RECORD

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
