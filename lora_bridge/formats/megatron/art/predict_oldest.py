"""What the backend and the trainer of ART 0.5.18 do with a folder."""

from __future__ import annotations

import math

from ....adapter import Adapter, Piece
from ....conversion.consumer_files import add_if_another_file, add_if_not_utf8
from ....conversion.source import WEIGHTS_FILE
from ....conversion.unsupported import add_unsupported
from ....conversion.verdict import Problem, Verdict
from ....models.names import TransformersNames
from ....models.site import Role, Site
from ...peft.names import INNER, PREFIX, has_adapter_name
from ..shards.names import shard_names, without_tower
from .releases import ALPHA, ArtRelease
from .write import constants


def predict_oldest(adapter: Adapter, release: ArtRelease) -> Verdict:
    """What its trainer does with the adapter's folder."""
    spec, verdict, names = adapter.spec, Verdict("ART"), shard_names(adapter.spec)
    release.handler(spec)
    if adapter.stored.kind == "checkpoint":
        verdict.add("refused", "this checkpoint", "it reads safetensors only")
        return verdict
    if adapter.stored.kind == "shards":
        verdict.add("dropped", "these shards", f"finding no {WEIGHTS_FILE}, its backend starts from an untrained one")
        return verdict
    add_if_not_utf8(verdict, adapter)
    add_if_another_file(verdict, adapter, [WEIGHTS_FILE])
    for extra in adapter.extras:
        verdict.add("dropped", extra.name, f"it does not read {extra.kind.value}")
    found, ranks = set(), set()
    for site, piece in adapter.each_piece():
        if add_unsupported(verdict, adapter, site, piece, release.unsupported):
            continue
        if leaf := _module_that_loads(adapter, release, names, site, piece):
            found.add(site.name(leaf))
            ranks.add(piece.rank)
            verdict.add_problem(piece.key, _misreading(adapter, site, piece))
    for site in spec.sites:
        for name in map(site.name, release.modules(spec, site)):
            if name not in found:
                reason = "it needs every one of its modules, by its own keys"
                verdict.add("refused", f"an adapter with no {name}", reason)
    if len(ranks) > 1:
        verdict.add("refused", f"the ranks {sorted(ranks)}", "its trainer has one rank")
    elif ranks:
        verdict.notes.append(constants(ranks.pop(), ALPHA))
    return verdict


def _module_that_loads(
    adapter: Adapter, release: ArtRelease, names: TransformersNames, site: Site, piece: Piece
) -> str | None:
    """The leaf of ART's module that finds this piece under the key that it asks for."""
    modules = release.modules(adapter.spec, site)
    leaf = next((leaf for leaf, rows in modules.items() if set(rows.parts) == set(piece.layout.parts)), None)
    if leaf is None or piece.absent_experts:
        return None
    translated = release.handler(adapter.spec).fuses_experts
    stored = without_tower(piece.name) if translated else piece.name
    wanted = PREFIX + names.name(site, leaf)
    if piece.form == "fused":
        wanted = wanted.rpartition(".")[0] + (INNER if site.role is Role.EXPERTS_IN else "")
        is_readable = translated and adapter.stored.orientation == "standard"
    else:
        is_readable = piece.form != "stacked" and not has_adapter_name(piece.key)
    return leaf if is_readable and stored == wanted else None


def _misreading(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    if not math.isclose(piece.scale * piece.rank, ALPHA):
        return "misread", f"it scales by {ALPHA} / rank, whatever the config says"
    if piece.form == "fused" and adapter.stored.packing == "by-expert":
        return "misread", "its B is packed by expert"
    if adapter.is_stored_in_other_order(site, piece):
        return "misread", "it expects transformers' row order in a single file"
    return None
