"""What ART's backend and trainer do with a folder. They skip in silence any key that they do not ask for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...adapter.adapter import Adapter
from ...adapter.piece import Piece
from ...architectures.names import TransformersNames
from ...architectures.site import Role, Site
from ...common.lazy import torch
from ...conversion.base_model import recorded_base
from ...conversion.verdict import (
    Problem,
    Verdict,
    add_if_another_file,
    add_if_not_utf8,
    add_if_not_whole,
    add_unsupported,
)
from ...megatron.shard_files import shard_names, without_tower
from ...pairs.names import FUSED_GATE_AND_UP, INNER, PREFIX, has_adapter_name
from ...storage.documents import read_config
from ...storage.file_kinds import CONFIG_FILE, WEIGHTS_FILE
from .releases import (
    ALPHA,
    CHECKPOINT,
    FORMAT_FIELD,
    LAYOUT_FIELD,
    LAYOUTS,
    ArtRelease,
    Handler,
    constants,
    expansion,
    plain_name,
    rank_setting,
)


def predict_file(adapter: Adapter, release: ArtRelease) -> Verdict:
    """The verdict of the trainer behind ART's Megatron backend."""
    handler, verdict = release.handler(adapter.spec), Verdict("ART")
    if add_if_not_whole(verdict, adapter):
        return verdict
    config = _config_on_disk(adapter)
    add_if_not_utf8(verdict, adapter)
    add_if_another_file(verdict, adapter, [WEIGHTS_FILE])
    if handler.reads_base_config and not recorded_base(config):
        verdict.add("refused", CONFIG_FILE, "it needs base_model_name_or_path")
    for extra in adapter.extras:
        verdict.add("dropped", extra.name, f"it does not read {extra.kind.value}")
    times = expansion(config) if release.version >= LAYOUTS else 1
    ranks = set()
    for site, piece in adapter.each_piece():
        if add_unsupported(verdict, adapter, site, piece, release.unsupported):
            continue
        if not _is_found(adapter, release, site, piece):
            verdict.add("dropped", piece.key, "its trainer asks for another key")
            continue
        ranks.add(piece.rank)
        problem = _refusal_of_experts(adapter, handler, site, piece, config.get("r")) if site.experts else None
        verdict.add_problem(piece.key, problem or _misreading(adapter, site, piece, ALPHA * times))
    if len(ranks) > 1:
        verdict.add("refused", f"the ranks {sorted(ranks)}", "its trainer has one rank")
    elif ranks:
        verdict.notes.append(f"ART's model must have {rank_setting(ranks.pop() // times)}")
    if config.get(LAYOUT_FIELD) and release.version >= LAYOUTS:
        verdict.notes.append(f"ART's trainer must have the LoraLayout that {LAYOUT_FIELD} gives")
    if config.get(FORMAT_FIELD) == CHECKPOINT:
        verdict.notes.append("this verdict is for ART's backend: TrainerRank resumes from its own checkpoint as it is")
    return verdict


def _config_on_disk(adapter: Adapter) -> Mapping[str, Any]:
    """Unlike the adapter's own, it does not name the model that the user gave us."""
    folder = adapter.origin.folder
    return read_config(folder / CONFIG_FILE) if folder and (folder / CONFIG_FILE).is_file() else adapter.config


def _is_found(adapter: Adapter, release: ArtRelease, site: Site, piece: Piece) -> bool:
    """Whether the piece's keys are among those that ART looks at."""
    handler, modules = release.handler(adapter.spec), release.modules(adapter.spec, site)
    if piece.form == "stacked" or has_adapter_name(piece.key):
        return False
    leaf, stored = piece.leaf, piece.name
    if piece.form == "fused":
        leaf, stored = site.leaf, f"{stored.removesuffix(INNER)}.{site.leaf}"
    if leaf not in modules and not (handler.joins_experts and site.experts and leaf in site.separate):
        return False
    if piece.form == "fused" and not handler.fuses_experts:
        return False
    is_plain = handler.takes_plain_names and stored == PREFIX + plain_name(site, leaf)
    return is_plain or stored == PREFIX + handler.name(site, leaf)


def _refusal_of_experts(adapter: Adapter, handler: Handler, site: Site, piece: Piece, rank: Any) -> Problem | None:
    beside = adapter.pieces_beside(site)
    if piece.absent_experts:
        return "refused", "it needs every expert"
    if piece.form != "fused" and not handler.joins_experts:
        return None
    if not adapter.has_all_parts_beside(site) or any(other.form != piece.form for other in beside):
        return "refused", "it needs the experts' gate, up and down together, and in one form"
    if piece.form != "fused":
        return _refusal_to_join(adapter, site, piece)
    if adapter.stored.nesting_reversed or piece.rank != rank:
        return "refused", "it expects gate and up in base_layer, at the config's rank"
    if adapter.stored.orientation != "standard" and not handler.transposes_experts:
        return "refused", "it expects the standard orientation"
    return None


def _refusal_to_join(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    if piece.leaf == FUSED_GATE_AND_UP:
        return "refused", f"it takes no {FUSED_GATE_AND_UP} for each expert from a file"
    first = adapter.pieces[site][0]
    if piece is not first and not torch.equal(first.load_all(site).a, piece.load_all(site).a):
        return "refused", "an expert's gate and up must have the same A"
    return None


def _misreading(adapter: Adapter, site: Site, piece: Piece, alpha: int) -> Problem | None:
    if not math.isclose(piece.scale * piece.rank, alpha):
        return "misread", f"it scales by {ALPHA} / rank, whatever the config says"
    if piece.form == "fused" and piece.rank > 1:
        # A and B are packed differently, so turning one into the other mixes the experts.
        is_turned = adapter.stored.orientation != "standard"
        if is_turned or adapter.stored.packing == "by-expert":
            return "misread", "it unpacks the experts in another order"
    in_other_order = adapter.is_stored_in_other_order(site, piece)
    if piece.form == "per-expert" and site.alternates:  # these pass to its modules as they are
        return None if in_other_order else ("misread", "it expects an expert's gate rows before its up rows")
    return ("misread", "it expects transformers' row order") if in_other_order else None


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
            verdict.add_problem(piece.key, _misreading_by_oldest(adapter, site, piece))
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


def _misreading_by_oldest(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    if not math.isclose(piece.scale * piece.rank, ALPHA):
        return "misread", f"it scales by {ALPHA} / rank, whatever the config says"
    if piece.form == "fused" and adapter.stored.packing == "by-expert":
        return "misread", "its B is packed by expert"
    if adapter.is_stored_in_other_order(site, piece):
        return "misread", "it expects transformers' row order in a single file"
    return None
