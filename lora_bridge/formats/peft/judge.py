"""`check --for peft`: what current PEFT, on transformers 5, does with an adapter."""

from __future__ import annotations

from dataclasses import replace

from ...adapter import Adapter, Piece
from ...spec import Site
from ..rotary import is_reordered
from ..verdict import Outcome, Verdict, has_adapter_name, in_megatron_order, leaf_of, parts_in, pieces_of, settled
from .extras import is_as_peft_saves_it
from .keys import PREFIX
from .model_class import class_name, wrapped_spec
from .packing import orientation_of
from .settings import Settings, parse_version
from .write import CURRENT


def judge_peft(adapter: Adapter) -> Verdict:
    verdict = Verdict("PEFT")
    if verdict.add_if_not_one_file(adapter):
        return verdict
    adapter = replace(adapter, spec=wrapped_spec(adapter))
    settings = Settings(adapter.config, alpha=1)  # the config may have none, and nothing below needs it
    if "peft_type" not in settings.fields:
        verdict.add("refused", "the config", "it needs peft_type")
    for extra in (extra for extra in adapter.extras if not is_as_peft_saves_it(extra)):
        outcome: Outcome = "refused" if "modules_to_save" in extra.settings else "dropped"
        verdict.add(outcome, extra.name, "that key is a raw state dict's")
    if "experts" in settings.modules:
        verdict.add("refused", "experts in target_modules", "it reaches fused experts through target_parameters")
    for site, piece in pieces_of(adapter):
        problem = _expert_problem(adapter, site, piece, settings) if site.experts else None
        if problem := problem or _module_problem(adapter, site, piece, settings):
            verdict.add(problem[0], piece.key, problem[1])
    return verdict


def _expert_problem(adapter: Adapter, site: Site, piece: Piece, settings: Settings) -> tuple[Outcome, str] | None:
    storage = adapter.spec.storage
    if piece.form == "fused":
        current = orientation_of(parse_version(CURRENT) or (0, 0, 0), storage)
        if settled(adapter, "nesting") == "base_layer is down_proj":
            return "refused", "its wrappers are nested the other way"
        if settled(adapter, "orientation") != current:
            return "misread" if site.inputs == piece.layout.rows else "refused", f"it expects the {current} orientation"
        if settled(adapter, "packing") == "by-expert" and piece.rank > 1:
            return "misread", "its B is packed by expert"
        return None
    if piece.form == "stacked" or not storage.separate_in_v4 or leaf_of(piece) == "gate_up_proj":
        return "dropped", "it has no way to load these keys onto this model's fused experts"
    if piece.absent_experts or settings.patterned:
        return "refused", "it fuses per-expert pairs only if all experts have them, at one rank"
    if len(parts_in(adapter, site.path)) < 3:
        return "dropped", "it fuses per-expert pairs only if gate, up and down are all there"
    if settings.rslora and "gate" in piece.layout.parts:
        return "misread", "it doubles r and alpha to fuse gate and up, which changes rsLoRA's scale"
    return None


def _module_problem(adapter: Adapter, site: Site, piece: Piece, settings: Settings) -> tuple[Outcome, str] | None:
    spec = adapter.spec
    leaf = next(iter(site.modules)) if piece.form == "fused" else leaf_of(piece)
    names = {spec.full_name(site, leaf, legacy) for legacy in (False, piece.form != "fused")}
    stored = piece.name.removesuffix(".base_layer") + f".{leaf}" * (piece.form == "fused")
    if stored not in {PREFIX + name for name in names} or has_adapter_name(piece):
        return "dropped", f"{class_name(spec)} has no parameter with that key"
    if not site.experts and leaf not in site.modules:
        return "dropped", "the model has no such module"
    name = stored.removeprefix(PREFIX)
    module = name.replace(".experts.", ".experts.0.") if piece.form == "per-expert" else name
    if not (settings.targets_module(module) or any(map(settings.targets_parameter, (name, f"{name}.weight")))):
        return "dropped", "the config does not target it"
    if in_megatron_order(adapter, site, piece) or (adapter.format == "vllm" and is_reordered(spec, site, piece.layout)):
        return "misread", "its rows are not in transformers' order"
    return None
