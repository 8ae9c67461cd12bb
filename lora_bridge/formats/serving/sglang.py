"""`--to sglang` and `check --for sglang`."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping

from ...adapter import Adapter, Piece
from ...algebra.layout import Layout
from ...base.errors import LoraBridgeError
from ...spec import ModelSpec, Site
from .. import marker
from ..fit import one_rank, slots_of
from ..options import Wishes
from ..peft.outputs import as_pairs, plain_config
from ..peft.settings import Settings
from ..plan import Plan
from ..verdict import Outcome, Verdict, leaf_of, parts_in, pieces_of, refuse_unusable, settled
from . import base_argument

_DELTA_NET = ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z")
# SGLang's modules, by the names that feed them.
_PACKED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj_with_mqa"),
}
_TARGETS = {*_PACKED.values(), "o_proj", "down_proj", "q_b_proj", "kv_b_proj", "embed_tokens", "lm_head"}
_DELTA_NET_TARGETS = {"in_proj_qkvz", "out_proj"}
ON_INVALID: Mapping[str, Outcome] = {"rank": "refused"}


def _require_class(spec: ModelSpec) -> tuple[str, ...]:
    if spec.consumers.sglang_lacks is None:
        raise LoraBridgeError(
            f"SGLang 1.0's LoRA does not fit {spec.family}", "Serve merged weights (lora-bridge merge)."
        )
    return spec.consumers.sglang_lacks


def _lacks(adapter: Adapter, site: Site, leaf: str) -> tuple[Outcome, str] | None:
    if site.role in _require_class(adapter.spec):
        return "refused", "it sizes that module wrongly for this model class"
    if site.role in ("router", "shared_gate") or leaf in ("in_proj_a", "in_proj_b"):
        return "dropped", "it has no LoRA for that module"
    return None


def _alternates(site: Site) -> bool:
    return bool(site.experts) and next(iter(site.modules.values())).repeats > 1


def _modules(site: Site) -> Mapping[str, Layout]:
    if site.role == "delta" and site.split == "parts":
        return {leaf: site.fused.only([leaf[-1]]) for leaf in _DELTA_NET}
    # It interleaves gpt-oss's rows itself, in a way that is right only if gate and up share an A.
    return {"gate_up_proj": site.fused} if _alternates(site) else site.separate


def _companions(site: Site) -> bool:
    """Whether this site is packed with, or only enabled by, others under the same parent."""
    return bool(site.experts) or (site.role == "latent" and site.split == "none")


def plan_sglang(adapter: Adapter, wishes: Wishes) -> Plan:
    refuse_unusable(adapter, "SGLang", _lacks)
    spec = adapter.spec

    def required(site: Site) -> bool:  # packed modules must come whole
        group = [other for other in spec.by_path[site.path] if _companions(other)] if _companions(site) else [site]
        return any(other in adapter.blocks for other in group)

    slots, rank, alpha = one_rank(slots_of(adapter, _modules, wishes, required), wishes)
    outputs = {slot: as_pairs(slot, spec.full_name(slot.site, slot.leaf)) for slot in slots}
    targets = ["in_proj_qkvz" if slot.leaf in _DELTA_NET else slot.leaf for slot in slots]
    layout = marker.make("sglang", row_order="megatron" if any(map(_alternates, spec.sites)) else "hf")
    plan = Plan(adapter, outputs, plain_config(adapter, rank, alpha, targets), layout)
    flags = "--enable-lora" + " --disable-shared-experts-fusion" * any(slot.site.role == "shared" for slot in slots)
    serve = f"python -m sglang.launch_server --model-path {base_argument(adapter)} {flags} --lora-paths"
    plan.next_step = lambda path: f"{serve} {shlex.quote(f'adapter={path}')}"
    return plan


def judge_sglang(adapter: Adapter) -> Verdict:
    verdict, lacking = Verdict("SGLang"), _require_class(adapter.spec)
    if verdict.add_if_not_one_file(adapter):
        return verdict
    settings, listed = Settings(adapter.config), adapter.config.get("target_modules")
    known = _TARGETS | (set() if "delta" in lacking else _DELTA_NET_TARGETS if _has_delta_net(adapter.spec) else set())
    targets = {_PACKED.get(leaf, leaf) for name in settings.modules for leaf in [name.rpartition(".")[2]]}
    if listed in ("all", "all-linear") and "delta" not in lacking:
        targets = known - {"embed_tokens"}
    for name in sorted(targets - known):
        verdict.add("refused", f"{name} in target_modules", "it wants a list of the modules that it has LoRA for")
    if listed is None:
        verdict.add("refused", "the config", "it needs target_modules")
    for extra in adapter.extras:
        if not extra.name.endswith(".base_layer.weight"):
            verdict.add("refused" if "DoRA" in extra.kind else "dropped", extra.name, f"it does not take {extra.kind}")
        else:
            verdict.notes.append(f"SGLang ignores {extra.name}, which is right unless it was trained")
    for site, piece in pieces_of(adapter):
        if not verdict.add_lacking(adapter, site, piece, _lacks):
            problem = _module_problem(adapter, site, piece, targets) or _scale_problem(piece, settings)
            if problem:
                verdict.add(problem[0], piece.key, problem[1])
    return verdict


def _has_delta_net(spec: ModelSpec) -> bool:
    return any(site.role == "delta" for site in spec.sites)


def _module_problem(adapter: Adapter, site: Site, piece: Piece, targets: set[str]) -> tuple[Outcome, str] | None:
    leaf = leaf_of(piece)
    leaves = {leaf_of(p) for other in adapter.spec.by_path[site.path] for p in adapter.blocks.get(other, ())}
    needs = {"in_proj_qkvz" if leaf in _DELTA_NET else _PACKED.get(leaf, leaf)}
    if piece.form == "fused":
        return "dropped", "it skips PEFT's fused experts, with only a warning"
    if not targets.issuperset({"gate_up_proj", "down_proj"} if site.experts else needs):
        return "dropped", "target_modules does not enable it" + " (experts need gate, up and down)" * bool(site.experts)
    if leaf in _DELTA_NET and not leaves.issuperset(_DELTA_NET):
        return "dropped", "it wants in_proj_q, _k, _v and _z together, or in_proj_qkvz"
    if site.role == "qkv" and ("q_proj" not in leaves or "v_proj" not in leaves):
        return "refused" if "q_proj" in leaves else "dropped", "q_proj and v_proj must come together"
    if _companions(site) and not site.experts and not leaves.issuperset(("q_a_proj", "kv_a_proj_with_mqa")):
        return "refused" if leaf == "q_a_proj" else "dropped", "q_a_proj and kv_a_proj_with_mqa must come together"
    if piece.layout.parts == ("up",) and "gate" not in parts_in(adapter, site.path):
        return "dropped", "up_proj needs gate_proj"
    if _alternates(site) and piece.layout != site.fused:
        return "misread", "on this model class it needs one gate_up_proj, with rows [gate; up]"
    if "q_gate" in piece.layout.parts and settled(adapter, "row order") == "megatron":
        return "misread", "its rows are in Megatron's order"
    return None


def _scale_problem(piece: Piece, settings: Settings) -> tuple[Outcome, str] | None:
    if piece.rank != settings.rank:
        return "refused", "every tensor must have the rank r"
    if not math.isclose(piece.scale, settings.alpha / settings.rank):
        return "misread", "it scales by lora_alpha / r, and ignores rsLoRA and alpha_pattern"
    return None
