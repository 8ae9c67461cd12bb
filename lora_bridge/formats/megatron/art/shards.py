"""Shards with the modules, rank and alpha that ART 0.5.18's trainer has, and what it does with others."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ....adapter import Adapter, Piece
from ....algebra.layout import Layout
from ....conversion.consumer_files import add_if_another_file, add_if_not_utf8
from ....conversion.options import WriteOptions
from ....conversion.plan import Plan
from ....conversion.source import WEIGHTS_FILE
from ....conversion.unsupported import add_unsupported, refuse_unsupported
from ....conversion.verdict import Problem, Verdict
from ....models.names import TransformersNames
from ....models.site import Role, Site
from ....models.spec import ModelSpec
from ...peft.names import INNER, PREFIX, has_adapter_name
from ..names import row_order
from ..shards.names import shard_names, without_tower
from ..shards.write import plan_shards
from .releases import ALPHA, NEWEST, OLDEST, ONE_FILE, Release, command_for, spelled

_RANK = 1  # a constant in art.megatron.lora


def plan(adapter: Adapter, options: WriteOptions, release: Release) -> Plan:
    """Every module of its trainer, with zeros where the adapter has none."""
    spec, handler = adapter.spec, release.handler(adapter.spec)
    refuse_unsupported(adapter, "ART", release.unsupported)
    # ART refuses a wrong rank but not a wrong alpha, so its own alpha is the safe default.
    options = replace(options, alpha=options.alpha or ALPHA)
    shards = plan_shards(adapter, options, "art", partial(_modules, release, spec), required=lambda _: True)
    notes = []
    if spec.experts and handler.fuses_experts:
        notes.append(f"ART must load these at expert TP {options.etp or 1}: it cuts an expert's gate and up blindly")
    constants = _constants(shards.config["r"], shards.config["lora_alpha"])

    def next_step(path: str) -> str:
        return (
            f"# for ART {spelled(OLDEST)}: {constants}\n"
            f"# ART {spelled(ONE_FILE)} and later open no shards. For them: {command_for(NEWEST, path)}"
        )

    return replace(shards, notes=notes, next_step=next_step)


def predict(adapter: Adapter, release: Release) -> Verdict:
    """What its trainer does with the adapter's folder."""
    spec, verdict, names = adapter.spec, Verdict("ART"), shard_names(adapter.spec)
    release.handler(spec)
    if adapter.stored.kind == "checkpoint":
        verdict.add("refused", "this checkpoint", "it reads safetensors only")
        return verdict
    if adapter.stored.kind == "whole":  # with shards it opens no config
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
    elif ranks and ranks != {_RANK}:
        verdict.notes.append(_constants(ranks.pop(), ALPHA))
    return verdict


def _modules(release: Release, spec: ModelSpec, site: Site) -> Mapping[str, Layout]:
    return {leaf: row_order(site).only(rows.parts) for leaf, rows in release.modules(spec, site).items()}


def _constants(rank: int, alpha: float) -> str:
    return f"art.megatron.lora must have LORA_RANK = {rank} and LORA_ALPHA = {alpha}; it ships with {_RANK} and {ALPHA}"


def _module_that_loads(
    adapter: Adapter, release: Release, names: TransformersNames, site: Site, piece: Piece
) -> str | None:
    """The leaf of ART's module that finds this piece under the key that it asks for."""
    modules = release.modules(adapter.spec, site)
    leaf = next((leaf for leaf, rows in modules.items() if set(rows.parts) == set(piece.layout.parts)), None)
    if leaf is None or piece.absent_experts:
        return None
    translated = release.handler(adapter.spec).fuses_experts and adapter.stored.kind == "whole"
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
    if adapter.stored.kind == "whole" and adapter.is_stored_in_other_order(site, piece):
        return "misread", "it expects transformers' row order in a single file"
    return None
