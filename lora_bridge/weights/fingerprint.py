"""The record, in a merged model, of the adapters that it has. It tells when one is merged there a second time."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..adapter import Adapter
from ..adapter.dense import SiteUpdates
from ..common.arrays import bytes_of
from ..common.lazy import torch
from ..storage.documents import read_config, to_json

FILE = "lora_bridge_merges.json"
_SITES, _INPUTS = 8, 16


def record(base: Path, adapters: Sequence[Adapter]) -> tuple[bytes, list[str]]:
    """The base's record with these adapters added, and a note for each that it has already."""
    listed = read_config(base / FILE).get("fingerprints") if (base / FILE).is_file() else None
    earlier = [own for own in listed if isinstance(own, list)] if isinstance(listed, list) else []
    known, found = {str(digest) for own in earlier for digest in own}, [list(_digests(one)) for one in adapters]
    notes = [
        f"{base} already has {adapter.origin.given or 'this adapter'} merged into it, so it now counts twice"
        for adapter, digests in zip(adapters, found, strict=True)
        if not known.isdisjoint(digests)
    ]
    return to_json({"fingerprints": [*earlier, *found]}), notes


def _digests(adapter: Adapter) -> Iterator[str]:
    """Of a few columns of the update at a few sites. Their bits are the same in every format, as a merge's are."""
    by_kind = {site.name_in_layer(site.leaf): site for site in adapter.pieces}  # the last layer's
    for site in list(by_kind.values())[:_SITES]:
        update = SiteUpdates(site, [adapter.pieces[site]], range(1)).on_matrix(0, site.outputs)
        tile = update.tile(slice(None), slice(_INPUTS), False, torch.device("cpu")) + 0.0 if update else None
        if tile is not None and tile.any():
            yield hashlib.sha256(bytes_of(tile)).hexdigest()[:16]
