"""Shards with the modules, rank and alpha that OpenPipe ART 0.5.18's trainer has, and what it does with others."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...adapter import Adapter, Piece
from ...algebra.layout import Layout
from ...common.spelling import option
from ...conversion.consumer_files import add_if_another_file, add_if_not_utf8
from ...conversion.format import Format
from ...conversion.options import WriteOptions
from ...conversion.plan import Plan
from ...conversion.source import WEIGHTS_FILE
from ...conversion.unsupported import add_unsupported, refuse_unsupported
from ...conversion.verdict import Problem, Verdict
from ...errors import FindingKind, LoraBridgeError
from ...models.names import TransformersNames
from ...models.site import DELTA_NET, Role, Site
from ...models.spec import ModelSpec
from ..peft.names import INNER, PREFIX, has_adapter_name
from . import topology
from .shards.names import shard_names, without_tower
from .shards.write import megatron_modules, plan_shards

# Constants in art.megatron.lora. The trainer ignores the adapter's config.
_RANK, _ALPHA = 1, 32

_ADAPTED = {Role.QKV, Role.ATTENTION_OUT, *DELTA_NET, Role.MLP_IN, Role.MLP_OUT, Role.EXPERTS_IN, Role.EXPERTS_OUT}
_PARTS_NOT_ADAPTED = {"a", "b"}  # DeltaNet's two gates


@dataclass(frozen=True)
class _Handler:
    """ART's handler for a model type.

    Attributes:
        fuses_experts: An expert's gate and up share an A, and it also reads PEFT's fused experts and multimodal keys.
    """

    fuses_experts: bool


_HANDLERS = {
    **dict.fromkeys(("qwen3", "qwen3_moe"), _Handler(fuses_experts=False)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _Handler(fuses_experts=True)),
}


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """Every module of its trainer, with zeros where the adapter has none."""
    spec, handler = adapter.spec, _handler(adapter.spec)
    refuse_unsupported(adapter, "ART", _unsupported)
    # ART refuses a wrong rank but not a wrong alpha, so its own alpha is the safe default.
    options = replace(options, alpha=options.alpha or _ALPHA)
    shards = plan_shards(adapter, options, "art", lambda site: _modules(spec, site), required=lambda _: True)
    notes = []
    if spec.experts and handler.fuses_experts:
        notes.append(f"ART must load these at expert TP {options.etp or 1}: it cuts an expert's gate and up blindly")
    return replace(
        shards, notes=notes, next_step=lambda _: f"# {_constants(shards.config['r'], shards.config['lora_alpha'])}"
    )


def predict(adapter: Adapter, options: WriteOptions) -> Verdict:
    """What its trainer does with the adapter's folder."""
    spec, verdict, names = adapter.spec, Verdict("ART"), shard_names(adapter.spec)
    _handler(spec)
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
        if add_unsupported(verdict, adapter, site, piece, _unsupported):
            continue
        if leaf := _module_that_loads(adapter, names, site, piece):
            found.add(site.name(leaf))
            ranks.add(piece.rank)
            verdict.add_problem(piece.key, _misreading(adapter, site, piece))
    for site in spec.sites:
        for name in map(site.name, _modules(spec, site)):
            if name not in found:
                reason = "it needs every one of its modules, by its own keys"
                verdict.add("refused", f"an adapter with no {name}", reason)
    if len(ranks) > 1:
        verdict.add("refused", f"the ranks {sorted(ranks)}", "its trainer has one rank")
    elif ranks and ranks != {_RANK}:
        verdict.notes.append(_constants(ranks.pop(), _ALPHA))
    return verdict


def _handler(spec: ModelSpec) -> _Handler:
    if spec.family not in _HANDLERS:
        advice = f"Use {option('to', 'megatron')} for the plain shards."
        raise LoraBridgeError(f"ART 0.5.18 has no handler for {spec.family}", advice, kind=FindingKind.REFUSED)
    return _HANDLERS[spec.family]


def _modules(spec: ModelSpec, site: Site) -> Mapping[str, Layout]:
    if site.role not in _ADAPTED:
        return {}
    if site.experts and _handler(spec).fuses_experts:
        return {site.leaf: site.outputs}
    return {leaf: rows for leaf, rows in megatron_modules(site).items() if _PARTS_NOT_ADAPTED.isdisjoint(rows.parts)}


def _unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
    return None if site.experts or leaf in _modules(spec, site) else ("dropped", "its trainer has no LoRA module there")


def _constants(rank: int, alpha: float) -> str:
    return (
        f"art.megatron.lora must have LORA_RANK = {rank} and LORA_ALPHA = {alpha}; it ships with {_RANK} and {_ALPHA}"
    )


def _module_that_loads(adapter: Adapter, names: TransformersNames, site: Site, piece: Piece) -> str | None:
    """The leaf of ART's module that finds this piece under the key that it asks for."""
    modules = _modules(adapter.spec, site)
    leaf = next((leaf for leaf, rows in modules.items() if set(rows.parts) == set(piece.layout.parts)), None)
    if leaf is None or piece.absent_experts:
        return None
    translated = _handler(adapter.spec).fuses_experts and adapter.stored.kind == "whole"
    stored = without_tower(piece.name) if translated else piece.name
    wanted = PREFIX + names.name(site, leaf)
    if piece.form == "fused":
        wanted = wanted.rpartition(".")[0] + (INNER if site.role is Role.EXPERTS_IN else "")
        is_readable = translated and adapter.stored.orientation == "standard"
    else:
        is_readable = piece.form != "stacked" and not has_adapter_name(piece.key)
    return leaf if is_readable and stored == wanted else None


def _misreading(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    if not math.isclose(piece.scale * piece.rank, _ALPHA):
        return "misread", f"it scales by {_ALPHA} / rank, whatever the config says"
    if piece.form == "fused" and adapter.stored.packing == "by-expert":
        return "misread", "its B is packed by expert"
    if adapter.stored.kind == "whole" and adapter.is_stored_in_other_order(site, piece):
        return "misread", "it expects transformers' row order in a single file"
    return None


FORMAT = Format(plan=plan, write_options=(*topology.OPTIONS, "art_version"), predict=predict)
