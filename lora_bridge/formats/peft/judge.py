"""`check --for peft`: what current PEFT, on transformers 5, does with an adapter."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ...adapter import Adapter, Extra, Piece
from ...spec import Site
from ..plan import CONFIG_FILE, WEIGHTS_FILE
from ..quantisation import quantisation_method
from ..rotary import is_reordered
from ..verdict import Outcome, Verdict, has_adapter_name, in_megatron_order, leaf_of, parts_in, pieces_of, settled
from .config_faults import config_faults
from .extras import is_as_peft_saves_it
from .injection import Injection, inject
from .keys import PREFIX, in_model
from .model_class import class_name, wrapped_spec
from .packing import orientation_of
from .settings import Settings, parse_version
from .write import CURRENT, quantisation_notes

Problem = tuple[Outcome, str]


def judge_peft(adapter: Adapter) -> Verdict:
    """What `PeftModel.from_pretrained` does with the adapter's folder."""
    verdict = Verdict("PEFT")
    if verdict.add_if_not_one_file(adapter):
        return verdict
    adapter = replace(adapter, spec=wrapped_spec(adapter))
    verdict.add_if_not_utf8(adapter)
    verdict.add_if_another_file(adapter, (WEIGHTS_FILE, "adapter_model.bin"))
    injection = inject(adapter.spec, adapter.config, {extra.pair[0] for extra in adapter.extras if extra.pair})
    for field, reason in config_faults(adapter.config, injection.adapts_parameters):
        verdict.add("refused", f"{field} in {CONFIG_FILE}", reason)
    for reason in injection.refusals:
        verdict.add("refused", CONFIG_FILE, reason)
    for extra in adapter.extras:
        if problem := _extra_problem(adapter, extra, injection):
            verdict.add(problem[0], extra.name, problem[1])
    filled = {extra.pair[0] for extra in adapter.extras if extra.pair}
    for site, piece in pieces_of(adapter):
        problem = _key_problem(adapter, site, piece) or _target_problem(adapter, site, piece, injection)
        if problem := problem or _layout_problem(adapter, site, piece):
            verdict.add(problem[0], piece.key, problem[1])
        if not problem or problem[0] != "dropped":
            filled.add(_target_of(adapter, site, piece))
    for outcome, subject, reason in _absent_tensors(adapter, injection, filled):
        verdict.add(outcome, subject, reason)
    if quantisation_method(adapter.spec.config) == "mxfp4" and any(site.experts for site in adapter.blocks):
        reason = "they are no parameters in an MXFP4 model. Load the base with Mxfp4Config(dequantize=True)"
        verdict.add("dropped", "the experts' adapters", reason)
        verdict.mendable = False
    else:
        verdict.notes += quantisation_notes(adapter)
    return verdict


def _target_of(adapter: Adapter, site: Site, piece: Piece) -> str:
    """The module or parameter that PEFT must have adapted for this piece."""
    return adapter.spec.full_name(site, next(iter(site.modules)) if site.experts else leaf_of(piece))


def _key_problem(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    spec, fused = adapter.spec, piece.form == "fused"
    fusable = piece.form == "per-expert" and spec.storage.separate_in_v4 and leaf_of(piece) != "gate_up_proj"
    if site.experts and not (fused or fusable):
        return "dropped", "it has no way to load these keys onto this model's fused experts"
    leaf = next(iter(site.modules)) if fused else leaf_of(piece)
    names = {PREFIX + spec.full_name(site, leaf, legacy) for legacy in (False, not fused)}
    stored = f"{piece.name.removesuffix('.base_layer')}.{leaf}" if fused else piece.name
    if stored not in names or has_adapter_name(piece):
        return "dropped", f"{class_name(spec)} has no parameter with that key"
    if not site.experts and leaf not in site.modules:
        return "dropped", "the model has no such module"
    return None


def _target_problem(adapter: Adapter, site: Site, piece: Piece, injection: Injection) -> Problem | None:
    """Whether the config makes a place for the piece, of its rank and scale."""
    own, rank = _target_of(adapter, site, piece), piece.rank
    if piece.form == "fused":
        # Keys name no parameter. The outer wrapper is the last targeted one's, and base_layer is the one before.
        siblings = (adapter.spec.full_name(s, leaf) for s in adapter.spec.by_path[site.path] for leaf in s.modules)
        wrappers = [name for name in siblings if name in injection.scalings][::-1]
        depth = int(piece.name.endswith(".base_layer"))
        if depth >= len(wrappers):
            return "dropped", "the config does not target it"
        if wrappers[depth] != own:
            return "refused", f"by the config, that key is {wrappers[depth].rpartition('.')[2]}'s"
    if own not in injection.scalings:
        return "dropped", "the config does not target it"
    if piece.form == "per-expert":
        if piece.absent_experts:
            return "refused", "it fuses per-expert pairs only if all experts have them"
        if len(parts_in(adapter, site.path)) < 3:
            return "dropped", "it fuses per-expert pairs only if gate, up and down are all there"
        rank = sum(other.rank for other in adapter.blocks[site])
    expected_rank, scale = injection.scalings[own]
    if rank != expected_rank:
        return "refused", f"by the config, as it reads it for this model, the rank is {expected_rank} and not {rank}"
    if not scale:
        return "dropped", "the config's alpha is 0"
    if not math.isclose(scale, piece.scale):
        return "misread", f"by the config, as it reads it for this model, the scale is {scale:g}, not {piece.scale:g}"
    return None


def _layout_problem(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    spec = adapter.spec
    if piece.form == "fused":
        current = orientation_of(parse_version(CURRENT) or (0, 0, 0), spec.storage)
        if settled(adapter, "orientation") != current:
            return "misread" if site.inputs == piece.layout.rows else "refused", f"it expects the {current} orientation"
        if settled(adapter, "packing") == "by-expert" and piece.rank > 1:
            return "misread", "its B is packed by expert"
    if in_megatron_order(adapter, site, piece) or (adapter.format == "vllm" and is_reordered(spec, site, piece.layout)):
        return "misread", "its rows are not in transformers' order"
    return None


def _extra_problem(adapter: Adapter, extra: Extra, injection: Injection) -> Problem | None:
    if not is_as_peft_saves_it(extra):
        return "refused" if "modules_to_save" in extra.settings else "dropped", "that key is a raw state dict's"
    if extra.resized:
        return "refused", "the model's vocabulary has another size. Resize the model first"
    if extra.pair and extra.pair[0] not in injection.scalings:
        return "dropped", "the config does not target it"
    if unset := [field for field in extra.settings if extra.info and not adapter.config.get(field)]:
        return "dropped", f"the config does not set {unset[0]}"
    return None


def _absent_tensors(adapter: Adapter, injection: Injection, filled: set[str]) -> Iterator[tuple[Outcome, str, str]]:
    """What the config asks for, and the file lacks."""
    config, stored = adapter.config, [extra for extra in adapter.extras if extra.info]
    present = {field for extra in stored for field in extra.settings}
    if not config.get("init_lora_weights", True):
        for name in sorted(injection.scalings.keys() - filled):
            yield "misread", name, "it has no tensors, and init_lora_weights leaves it random"
        if config.get("lora_bias") and "lora_bias" not in present:
            yield "misread", "lora_bias", "it has no tensors, and init_lora_weights leaves them random"
    if config.get("use_dora") and "use_dora" not in present:
        yield "misread", "use_dora", "the file has no magnitudes"
    if config.get("trainable_token_indices") is not None and "trainable_token_indices" not in present:
        yield "refused", "trainable_token_indices", "the file has no tensor for those tokens"
    for saved in sorted(Settings(config, alpha=1).saved_modules):
        in_file = any(f"{saved}." in in_model(extra.name) for extra in stored)
        if not in_file and any(name.endswith(saved) for name in injection.modules):
            yield "refused", f"{saved} in modules_to_save", "the file has no tensor for it"
