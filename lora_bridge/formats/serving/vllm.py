"""`--to vllm` and `check --for vllm`."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterator, Mapping

from ...adapter import Adapter, Extra, Piece
from ...algebra.layout import Layout
from ...base.errors import LoraBridgeError
from ...spec import EMBEDDINGS, ModelSpec, Site
from .. import marker
from ..fit import one_rank, slots_of
from ..options import Wishes
from ..peft.keys import PREFIX
from ..peft.outputs import as_fused, as_pairs, expert_modules, plain_config
from ..plan import CONFIG_FILE, WEIGHTS_FILE, Output, Plan
from ..rotary import halve_rotary_rows, is_reordered
from ..verdict import (
    Outcome,
    Verdict,
    has_adapter_name,
    in_megatron_order,
    leaf_of,
    parts_in,
    pieces_of,
    refuse_unusable,
    settled,
)
from . import base_argument
from .vllm_config import KNOWN_VARIANTS, VllmConfig
from .vllm_models import vllm_model

MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# It reads the first of these that the folder has, and no other file but the config.
_WEIGHTS_FILES = (WEIGHTS_FILE, "adapter_model.bin", "adapter_model.pt")
# What it does with a file that our reader refuses, by the kind of finding.
ON_INVALID: Mapping[str, Outcome] = {
    "rank": "misread",
    "fused rank": "misread",
    "layer": "dropped",
    "path": "dropped",
    "nesting": "dropped",
    "missing expert": "refused",
    "unknown key": "refused",
}


def _lacks(adapter: Adapter, site: Site, leaf: str) -> tuple[Outcome, str] | None:
    vllm = vllm_model(adapter.spec)
    if site.role in vllm.refuses:
        return "refused", "this model class has no LoRA for that module"
    if site.role in vllm.ignores:
        return "dropped", "it loads the tensors, but this model class calls the module without them"
    if site.experts and vllm.weights_expert_inputs:
        return "misread", "this model weights an expert's input by the router's score, and vLLM's LoRA its output"
    if leaf == "kv_b_proj":
        return "dropped", "it applies them when decoding, but not to the prompt"
    return None


def _flags(adapter: Adapter, rank: int) -> str:
    embeddings = any(site.role in EMBEDDINGS for site in adapter.blocks)
    slots = min(allowed for allowed in MAX_LORA_RANKS if allowed >= rank)
    return f"--enable-lora --max-lora-rank {slots}" + " --enable-lora-embedding-modules" * embeddings


def _lora_module(path: str) -> str:
    """The value of `--lora-modules`. vLLM parses one with a comma as JSON, which can also spell any character."""
    if "," in path or not path.isprintable():
        return json.dumps({"name": "adapter", "path": path})
    return f"adapter={path}"


def _caveats(adapter: Adapter) -> Iterator[str]:
    """Where a server may differ from the one that we have run, however the adapter is written."""
    for site, pieces in adapter.blocks.items():
        adapted = {part for piece in pieces for part in piece.layout.parts}
        if "in_proj_z" in site.modules and ("q" in adapted) != ("z" in adapted):
            yield (
                "vLLM 0.21 to 0.24 are reported to crash unless in_proj_qkv and in_proj_z are both adapted: "
                "serve this with 0.35, which applies either alone"
            )
            break
    quantisation = adapter.spec.config.get("quantization_config")
    if isinstance(quantisation, Mapping) and any(site.experts for site in adapter.blocks):
        yield (
            f"the base is quantised ({quantisation.get('quant_method')}), and we have run vLLM only on plain experts. "
            "It adapts quantised ones with its Triton, Marlin and TRT-LLM kernels, and will not start if none fits "
            "the GPU: then serve a base that is not quantised"
        )


def plan_vllm(adapter: Adapter, wishes: Wishes) -> Plan:
    """A folder that vLLM applies whole, and the line that serves it."""
    refuse_unusable(adapter, "vLLM", _lacks)
    spec, fused = adapter.spec, vllm_model(adapter.spec).fused_experts

    def modules(site: Site) -> Mapping[str, Layout]:
        return site.modules if fused else site.separate

    # A layer's experts need gate, up and down, or none.
    slots = slots_of(adapter, modules, wishes, lambda site: bool(site.experts and parts_in(adapter, site.path)))
    slots, rank, alpha = one_rank(slots, wishes)
    if rank > MAX_LORA_RANKS[-1]:
        most = MAX_LORA_RANKS[-1]
        raise LoraBridgeError(
            f"this needs rank {rank}, and vLLM stops at {most}", f"Merge, or pass --rank {most} --lossy."
        )
    expert_slots, outputs = [slot for slot in slots if slot.site.experts], {}
    for slot in slots:
        name = spec.full_name(slot.site, slot.leaf, legacy=True)
        a, b = as_fused(slot, name, expert_slots, "standard") if slot.site.experts and fused else as_pairs(slot, name)
        if is_reordered(spec, slot.site, slot.layout):
            b = Output(b.stack, lambda lora: halve_rotary_rows(spec, lora.b))
        outputs[slot] = [a, b]
    targets = ["experts" if slot.site.experts and fused else slot.leaf for slot in slots]
    plan = Plan(
        adapter,
        outputs,
        plain_config(adapter, rank, alpha, targets),
        marker.make("vllm", orientation="standard", packing="rank-major", row_order="hf"),
        notes=list(_caveats(adapter)),
    )
    serve = f"vllm serve {base_argument(adapter)} {_flags(adapter, rank)} --lora-modules"
    plan.next_step = lambda path: f"{serve} {shlex.quote(_lora_module(path))}"
    return plan


def judge_vllm(adapter: Adapter) -> Verdict:
    """What vLLM 0.35 does with the adapter as it stands, given the flags in the verdict's notes."""
    verdict = Verdict("vLLM")
    if verdict.add_if_not_one_file(adapter):
        return verdict
    config = VllmConfig(adapter.config)
    verdict.add_if_another_file(adapter, _WEIGHTS_FILES)
    if adapter.path and not (adapter.path / CONFIG_FILE).is_file():  # we may have been given one from elsewhere
        verdict.add("refused", "this folder", f"it needs {CONFIG_FILE}")
    for reason in config.refusals():
        verdict.add("refused", "the config", reason)
    for extra in adapter.extras:
        _judge_extra(extra, verdict)
    for site, piece in pieces_of(adapter):
        _judge_piece(adapter, site, piece, config, verdict)
    rank = max(config.highest_rank, *(piece.rank for _, piece in pieces_of(adapter)))
    if rank > MAX_LORA_RANKS[-1]:
        verdict.add("refused", f"rank {rank}", f"it stops at {MAX_LORA_RANKS[-1]}")
    elif verdict.outcome == "applied":
        verdict.notes.append(f"serve it with {_flags(adapter, rank)}")
    if config.patterned or adapter.config.get("use_rslora"):
        verdict.notes.append("vLLM 0.19 and 0.20 ignore rank_pattern, alpha_pattern and rsLoRA on experts")
    verdict.notes = list(dict.fromkeys([*verdict.notes, *_caveats(adapter)]))
    return verdict


def _judge_extra(extra: Extra, verdict: Verdict) -> None:
    if extra.pair:
        verdict.add("dropped", extra.name, "it adapts the language model alone")
    elif extra.name.endswith((".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")):
        verdict.notes.append(f"vLLM ignores {extra.name}, which is right unless it was trained")
    elif extra.info:
        verdict.add("refused", extra.name, f"it does not take {extra.kind}")
    elif KNOWN_VARIANTS.isdisjoint(extra.settings):
        verdict.add("misread", extra.name, f"it does not know {extra.kind}, and runs a plain LoRA")
    elif "init_lora_weights" in extra.settings and verdict.outcome != "refused":
        verdict.notes.append(f"with {extra.name}, training may have changed the base: serve the base as it left it")


def _judge_piece(adapter: Adapter, site: Site, piece: Piece, config: VllmConfig, verdict: Verdict) -> None:
    misnamed = _key_problem(adapter, site, piece, verdict)
    if misnamed:
        verdict.add(misnamed[0], piece.key, misnamed[1])
    # Even under a wrong name, since the command that mends the adapter must leave these out.
    verdict.add_lacking(adapter, site, piece, _lacks)
    if not misnamed and (problem := _layout_problem(adapter, site, piece) or _scale_problem(site, piece, config)):
        verdict.add(problem[0], piece.key, problem[1])


def _scale_problem(site: Site, piece: Piece, config: VllmConfig) -> tuple[Outcome, str] | None:
    """It knows nothing of `--source-alpha`, and holds patterns against a key's name, which is not always PEFT's."""
    if not config.has_alpha:
        return None
    names = [piece.name.removeprefix(PREFIX)]
    if piece.form == "fused":
        names = [f"{names[0].removesuffix('.base_layer')}.{next(iter(site.modules))}"]
    elif site.experts and config.patterned:
        names = expert_modules(names[0], range(site.experts))
    scalings = {config.rank_and_scale(name) for name in names}
    if len({rank for rank, _ in scalings}) > 1:
        return "refused", "it wants one rank for all the experts of a projection"
    _, scale = max(scalings)  # as in a piece whose experts differ
    if math.isclose(scale, piece.scale, rel_tol=1e-9):
        return None
    return "misread" if scale else "dropped", "the config, as it reads it, gives another scale"


def _key_problem(adapter: Adapter, site: Site, piece: Piece, verdict: Verdict) -> tuple[Outcome, str] | None:
    """It refuses a leaf that it does not know, and skips a known one whose path leads nowhere."""
    spec, leaf = adapter.spec, leaf_of(piece)
    if has_adapter_name(piece):
        return "refused", "its keys hold the adapter's name"
    if site.experts and piece.form != "fused":
        if piece.form == "stacked" or vllm_model(spec).fused_experts:
            return "refused", f"this model class wants experts {_expert_form(spec)}"
        if leaf not in (*site.separate, *map(spec.legacy_names.get, site.separate)):
            return "refused", "it wants gate_proj, up_proj and down_proj for each expert"
    elif not site.experts and leaf not in site.modules:
        return "refused", "it wants transformers' own modules"
    expected = spec.full_name(site, leaf, legacy=True).rpartition(".")[0]
    parent = piece.name.removeprefix(PREFIX).replace(".attn.", ".self_attn.").removesuffix(".base_layer")
    parent = parent if piece.form == "fused" else parent.rpartition(".")[0]
    prefixes = (spec.body_prefix, *vllm_model(spec).other_prefixes)
    prefixes += ("model.", "language_model.model.") if spec.multimodal else ()
    accepted = [(prefix + f"{expected}.".removeprefix(spec.body_prefix)).rstrip(".") for prefix in prefixes]
    if parent not in ([expected] if site.role == "head" else accepted):
        return "dropped", "this model class has no module at that path"
    if spec.multimodal and parent.startswith("model.layers."):
        verdict.notes.append("vLLM 0.19 and 0.20 silently drop keys without language_model on this model class")
    return None


def _expert_form(spec: ModelSpec) -> str:
    return "fused, in the standard orientation" if vllm_model(spec).fused_experts else "as a pair for each expert"


def _layout_problem(adapter: Adapter, site: Site, piece: Piece) -> tuple[Outcome, str] | None:
    spec = adapter.spec
    if piece.form == "fused":
        nested_right = settled(adapter, "nesting") != "base_layer is down_proj"
        if not (vllm_model(spec).fused_experts and nested_right and settled(adapter, "orientation") == "standard"):
            return "refused", f"this model class wants experts {_expert_form(spec)}"
    if site.experts and (piece.absent_experts or len(parts_in(adapter, site.path)) < 3):
        return "refused", "every expert of a layer needs gate, up and down"
    if piece.form == "fused" and settled(adapter, "packing") == "by-expert" and piece.rank > 1:
        return "misread", "its B is packed by expert"
    if in_megatron_order(adapter, site, piece):
        return "misread", "its rows are in Megatron's order"
    if is_reordered(spec, site, piece.layout) and adapter.format != "vllm":
        return "misread", "it reorders the base rows of q and k, but not the adapter's"
    return None
