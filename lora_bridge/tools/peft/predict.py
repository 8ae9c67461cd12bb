"""What PEFT 0.22, on transformers 5, does with an adapter."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...adapter.adapter import Adapter
from ...adapter.extras import ExtraKind, ExtraTensor
from ...adapter.piece import Piece
from ...architectures.config import quantisation_method
from ...architectures.site import Site
from ...conversion.options import WriteOptions
from ...conversion.verdict import Outcome, Problem, Verdict, add_if_another_file, add_if_not_utf8, add_if_not_whole
from ...pairs.extras import peft_key
from ...pairs.fused import CURRENT_VERSION, orientation_of
from ...pairs.model_types import facts_of, is_misnamed, keeps_stored_name
from ...pairs.names import INNER, PREFIX, has_adapter_name, in_model
from ...pairs.read import WEIGHTS_FILES
from ...pairs.settings import PeftSettings
from ...storage.file_kinds import CONFIG_FILE
from .injection import Injection, class_name, inject, wrapped_spec
from .write import quantisation_notes


def predict(adapter: Adapter, options: WriteOptions) -> Verdict:
    """What `PeftModel.from_pretrained` does with the adapter's folder."""
    verdict = Verdict("PEFT")
    if add_if_not_whole(verdict, adapter):
        return verdict
    adapter = replace(adapter, spec=wrapped_spec(adapter))
    facts = facts_of(adapter.spec)
    if facts is None:
        verdict.add_unproved(adapter.spec.family)
        return verdict
    add_if_not_utf8(verdict, adapter)
    add_if_another_file(verdict, adapter, WEIGHTS_FILES)
    tensors = [extra for extra in adapter.extras if isinstance(extra, ExtraTensor)]
    filled = set[str]()
    injection = inject(adapter.spec, facts, adapter.config)
    for field, reason in config_faults(adapter.config, injection.adapts_parameters):
        verdict.add("refused", f"{field} in {CONFIG_FILE}", reason)
    for reason in injection.refusals:
        verdict.add("refused", CONFIG_FILE, reason)
    if adapter.config.get("lora_bias") and any(site.is_embedding for site in adapter.pieces):
        verdict.add("refused", f"lora_bias in {CONFIG_FILE}", "it cannot go with an adapter of an embedding")
    for extra in tensors:
        verdict.add_problem(extra.name, _extra_problem(adapter, extra))
    for site, piece in adapter.each_piece():
        problem = (
            _key_problem(adapter, site, piece)
            or _target_problem(adapter, site, piece, injection)
            or _layout_problem(adapter, site, piece)
        )
        verdict.add_problem(piece.key, problem)
        if not problem or problem[0] != "dropped":
            filled.add(_target_of(adapter, site, piece))
    for outcome, subject, reason in _absent_tensors(adapter, tensors, injection, filled):
        verdict.add(outcome, subject, reason)
    if quantisation_method(adapter.spec.config) == "mxfp4" and adapter.adapts_experts:
        reason = "they are no parameters in an MXFP4 model. Load the base with Mxfp4Config(dequantize=True)"
        verdict.add("dropped", "the experts' adapters", reason)
        verdict.mendable = False
    else:
        verdict.notes += quantisation_notes(adapter)
    return verdict


def _target_of(adapter: Adapter, site: Site, piece: Piece) -> str:
    """The module or parameter that PEFT must have adapted for this piece."""
    return adapter.spec.names.name(site, site.leaf if site.experts else piece.leaf)


def _key_problem(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    spec, fused = adapter.spec, piece.form == "fused"
    fusable = piece.form == "per-expert" and spec.storage.separate_in_v4 and len(piece.layout.parts) == 1
    current = PREFIX + spec.names.name(site, site.leaf if fused else piece.leaf)
    if keeps_stored_name(spec, site, piece.leaf) and piece.name == PREFIX + spec.names.name(
        site, piece.leaf, legacy=True
    ):
        return None
    if spec.source != "family" and (
        piece.form == "per-expert" or not current.startswith(piece.name.removesuffix(INNER))
    ):
        return "unproved", "its keys are not those that transformers 5 has for this model"
    if is_misnamed(spec, current.removeprefix(PREFIX)):
        return "dropped", "it takes that key for a checkpoint's, and renames it to one that the model lacks"
    if site.experts and not (fused or fusable):
        return "dropped", "it has no way to load these keys onto this model's fused experts"
    leaf = site.leaf if fused else piece.leaf
    names = {PREFIX + spec.names.name(site, leaf, legacy=legacy) for legacy in (False, not fused)}
    stored = f"{piece.name.removesuffix(INNER)}.{leaf}" if fused else piece.name
    if stored not in names or has_adapter_name(piece.key):
        return "dropped", f"{class_name(spec)} has no parameter with that key"
    if not site.experts and leaf not in site.modules:
        return "dropped", "the model has no such module"
    return None


def _target_problem(adapter: Adapter, site: Site, piece: Piece, injection: Injection) -> Problem | None:
    """Whether the config makes a place for the piece, of its rank and scale."""
    wanted, rank = _target_of(adapter, site, piece), piece.rank
    if piece.form == "fused":
        # Keys name no parameter. The outer wrapper is the last targeted one's, and base_layer is the one before.
        siblings = (adapter.spec.names.name(other, other.leaf) for other in adapter.spec.siblings(site))
        wrappers = [name for name in siblings if name in injection.scalings][::-1]
        depth = int(piece.name.endswith(INNER))
        if depth >= len(wrappers):
            return "dropped", "the config does not target it"
        if wrappers[depth] != wanted:
            return "refused", f"by the config, that key is {wrappers[depth].rpartition('.')[2]}'s"
    if wanted not in injection.scalings:
        return "dropped", "the config does not target it"
    if piece.form == "per-expert":
        if piece.absent_experts:
            return "refused", "it fuses per-expert pairs only if all experts have them"
        if not adapter.has_all_parts_beside(site):
            return "dropped", "it fuses per-expert pairs only if gate, up and down are all there"
        rank = sum(other.rank for other in adapter.pieces[site])
    expected_rank, scale = injection.scalings[wanted]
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
        if adapter.stored.expert_keys == "fused in 3-D":
            return "refused", "it wants the factors of fused experts as matrices"
        current = orientation_of(CURRENT_VERSION, spec.storage)
        if adapter.stored.orientation != current:
            return "misread" if site.inputs == piece.layout.rows else "refused", f"it expects the {current} orientation"
        if adapter.stored.packing == "by-expert" and piece.rank > 1:
            return "misread", "its B is packed by expert"
    if adapter.is_stored_in_other_order(site, piece):
        return "misread", "its rows are not in transformers' order"
    return None


def _extra_problem(adapter: Adapter, extra: ExtraTensor) -> Problem | None:
    if extra.name != peft_key(extra):
        return "refused" if extra.kind is ExtraKind.SAVED_MODULE else "dropped", "that key is a raw state dict's"
    if unset := [field for field in extra.settings if not adapter.config.get(field)]:
        return "dropped", f"the config does not set {unset[0]}"
    return None


def _absent_tensors(
    adapter: Adapter, tensors: Collection[ExtraTensor], injection: Injection, filled: set[str]
) -> Iterator[tuple[Outcome, str, str]]:
    """What the config asks for, and the file lacks."""
    config, present = adapter.config, {extra.kind for extra in tensors}
    if not config.get("init_lora_weights", True):
        for name in sorted(injection.scalings.keys() - filled):
            yield "misread", name, "it has no tensors, and init_lora_weights leaves it random"
        if config.get("lora_bias") and ExtraKind.LORA_BIAS not in present:
            yield "misread", "lora_bias", "it has no tensors, and init_lora_weights leaves them random"
    if config.get("use_dora") and ExtraKind.DORA_MAGNITUDE not in present:
        yield "misread", "use_dora", "the file has no magnitudes"
    if config.get("trainable_token_indices") is not None and ExtraKind.TRAINED_TOKENS not in present:
        yield "refused", "trainable_token_indices", "the file has no tensor for those tokens"
    for saved in sorted(PeftSettings(config, alpha=1).saved_modules):
        in_file = any(f"{saved}." in in_model(extra.name) for extra in tensors)
        if not in_file and any(name.endswith(saved) for name in injection.modules):
            yield "refused", f"{saved} in modules_to_save", "the file has no tensor for it"


_TASKS = (None, "SEQ_CLS", "SEQ_2_SEQ_LM", "CAUSAL_LM", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
_EXACT_INITS = ("eva", "orthogonal", "lora_ga", "nora", "loftq")
_INITS_IN_ANY_CASE = ("gaussian", "olora", "mica")
_INIT_PREFIXES = ("pissa", "corda", "astra")
_NOT_ON_PARAMETERS = ("lora_dropout", "fan_in_fan_out", "lora_bias", "use_dora")


def config_faults(config: Mapping[str, Any], adapts_parameters: bool) -> Iterator[tuple[str, str]]:
    """Each field that stops it, with the reason."""
    if config.get("peft_type") != "LORA":
        yield "peft_type", 'it must be "LORA"'
    if config.get("task_type") not in _TASKS:
        yield "task_type", "it knows no such task"
    if type(config.get("r")) is not int or any(type(r) is not int for r in (config.get("rank_pattern") or {}).values()):
        yield "r", "a rank must be written with no decimal point"
    for field in ("lora_alpha", "lora_dropout"):
        if type(config.get(field, 0)) not in (int, float, bool):
            yield field, "it must be a number"
    if type(config.get("lora_dropout")) in (int, float) and config["lora_dropout"] > 1:
        yield "lora_dropout", "it is a probability"
    if config.get("bias", "none") not in ("none", "all", "lora_only"):
        yield "bias", 'it must be "none", "all" or "lora_only"'
    init = config.get("init_lora_weights", True)
    if init and init is not True and not _is_known_init(init):
        yield "init_lora_weights", "it knows no such initialisation"
    if config.get("lora_bias") and init not in (True, False):
        yield "lora_bias", "it needs init_lora_weights to be true or false"
    if isinstance(config.get("target_parameters"), str):
        yield "target_parameters", "it must be a list"
    for field in ("layers_to_transform", "layers_pattern"):
        if isinstance(config.get("target_modules"), str) and config.get(field) is not None:
            yield field, "it cannot go with a target_modules that is one string"
    if config.get("layers_pattern") and config.get("layers_to_transform") is None:
        yield "layers_pattern", "it needs layers_to_transform"
    if adapts_parameters and str(init).lower() in ("nora", "mica"):
        yield "init_lora_weights", "it has no such initialisation for experts or routers"
    for field in _NOT_ON_PARAMETERS if adapts_parameters else ():
        if config.get(field):
            yield field, "it cannot go with adapters of experts or routers"


def _is_known_init(init: object) -> bool:
    if not isinstance(init, str):
        return False
    return init in _EXACT_INITS or init.lower() in _INITS_IN_ANY_CASE or init.startswith(_INIT_PREFIXES)
