"""`--to art` and `check --for art`: the modules, rank and alpha that OpenPipe ART 0.5.18's trainer has."""

from __future__ import annotations

from collections.abc import Mapping

from ...adapter import Adapter, Piece
from ...algebra.layout import Layout
from ...base.errors import LoraBridgeError
from ...spec import ModelSpec, Site
from ..options import Wishes
from ..peft.keys import PREFIX
from ..plan import WEIGHTS_FILE, Plan
from ..verdict import Outcome, Verdict, has_adapter_name, in_megatron_order, pieces_of, refuse_unusable, settled
from .write import megatron_modules, plan_shards

# Constants in art.megatron.lora. The trainer ignores the adapter's config.
RANK, ALPHA = 1, 32


def _modules(spec: ModelSpec, site: Site) -> Mapping[str, Layout]:
    if site.experts and spec.consumers.art == "fused":
        return dict.fromkeys(site.modules, site.fused)
    if site.role in ("qkv", "attention_out", "delta", "mlp", "experts"):
        return {leaf: rows for leaf, rows in megatron_modules(site).items() if leaf not in ("in_proj_a", "in_proj_b")}
    return {}


def _lacks(adapter: Adapter, site: Site, leaf: str) -> tuple[Outcome, str] | None:
    if site.experts or leaf in _modules(adapter.spec, site):
        return None
    return "dropped", "its trainer has no LoRA module there"


def _require_handler(spec: ModelSpec) -> None:
    if spec.consumers.art is None:
        raise LoraBridgeError(f"ART 0.5.18 has no handler for {spec.family}", "Use --to megatron for the plain shards.")


def _constants(rank: int, alpha: float) -> str:
    return f"art.megatron.lora must have LORA_RANK = {rank} and LORA_ALPHA = {alpha}; it ships with {RANK} and {ALPHA}"


def plan_art(adapter: Adapter, wishes: Wishes) -> Plan:
    spec = adapter.spec
    _require_handler(spec)
    refuse_unusable(adapter, "ART", _lacks)
    # ART refuses a wrong rank but not a wrong alpha, so its own alpha is the safe default.
    wishes = {**wishes, "alpha": wishes.get("alpha") or ALPHA}
    plan = plan_shards(adapter, wishes, "art", lambda site: _modules(spec, site), required=lambda _: True)
    plan.next_step = lambda _: "# " + _constants(plan.config["r"], plan.config["lora_alpha"])
    if spec.experts and spec.consumers.art == "fused":
        plan.notes.append(f"ART must load these at expert TP {wishes.get('etp') or 1}: it cuts gate_up_proj blindly")
    return plan


def judge_art(adapter: Adapter) -> Verdict:
    spec, verdict = adapter.spec, Verdict("ART")
    _require_handler(spec)
    if adapter.format == "megatron-bridge":
        verdict.add("refused", "this checkpoint", "it reads safetensors only")
        return verdict
    if "shards" not in adapter.evidence:  # with shards it opens no config
        verdict.add_if_not_utf8(adapter)
        verdict.add_if_another_file(adapter, [WEIGHTS_FILE])
    for extra in adapter.extras:
        verdict.add("dropped", extra.name, f"it does not read {extra.kind}")
    found, ranks = set(), set()
    for site, piece in pieces_of(adapter):
        if verdict.add_lacking(adapter, site, piece, _lacks):
            continue
        leaf = next(
            (leaf for leaf, rows in _modules(spec, site).items() if set(rows.parts) == set(piece.layout.parts)), ""
        )
        if not leaf or piece.absent_experts or not _finds(adapter, site, leaf, piece):
            continue
        found.add(site.name(leaf))
        ranks.add(piece.rank)
        if abs(piece.scale * piece.rank - ALPHA) > 1e-9:
            verdict.add("misread", piece.key, f"it scales by {ALPHA} / rank, whatever the config says")
        if piece.form == "fused" and settled(adapter, "packing") == "by-expert":
            verdict.add("misread", piece.key, "its B is packed by expert")
        if "shards" not in adapter.evidence and in_megatron_order(adapter, site, piece):
            verdict.add("misread", piece.key, "it expects transformers' row order in a single file")
    for site in spec.sites:
        for name in map(site.name, _modules(spec, site)):
            if name not in found:
                verdict.add(
                    "refused", f"an adapter with no {name}", "it needs every one of its modules, by its own keys"
                )
    if len(ranks) > 1:
        verdict.add("refused", f"the ranks {sorted(ranks)}", "its trainer has one rank")
    elif ranks and ranks != {RANK}:
        verdict.notes.append(_constants(ranks.pop(), ALPHA))
    return verdict


def _finds(adapter: Adapter, site: Site, leaf: str, piece: Piece) -> bool:
    """Whether ART's loader comes to this piece under the key that it asks for."""
    translated = adapter.spec.consumers.art == "fused" and "shards" not in adapter.evidence
    name = piece.name.replace(".language_model.", ".") if translated else piece.name
    if piece.form == "fused":
        own = site.path + ".base_layer" * (leaf == "gate_up_proj")
        return translated and name == f"{PREFIX}model.{own}" and settled(adapter, "orientation") == "standard"
    return name == f"{PREFIX}model.{site.name(leaf)}" and piece.form != "stacked" and not has_adapter_name(piece)
