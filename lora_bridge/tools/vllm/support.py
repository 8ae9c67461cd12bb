"""What each release of vLLM can adapt, and with which flags: modules, towers, and a classifier's trained head."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from ...adapter.adapter import Adapter, edits_of
from ...adapter.extras import ExtraKind, ExtraTensor, Replacement
from ...adapter.permutations import ROTARY_HALVES, Permutation
from ...algebra.layout import Layout
from ...architectures.config import quantisation_method
from ...architectures.site import EMBEDDINGS, Role, Site
from ...architectures.spec import MTP, ModelSpec
from ...common.errors import FindingKind, LoraBridgeError
from ...common.messages import operation
from ...common.versions import ChosenRelease, Version, choose_release, release_needed
from ...conversion.options import WriteOptions
from ...conversion.survey import architecture, unproved_note
from ...conversion.verdict import Problem
from ...pairs.names import PREFIX
from .model_types import PROVED, EngineFacts, VllmClass, forward_pass, table, vllm_class
from .names import ADDED_HEAD, DELTA_NET_PAIR, PHI3_QKV, TOWER_QKV, in_older_gemma4, surveyed_name

OLDEST, NEWEST = (0, 24, 0), (0, 36, 0)
CACHES_BY_PATH = TAKES_CLASSIFIERS = MOVES_GEMMA4_EXPERTS = (0, 31, 0)
HAS_EMBEDDINGS_FLAG = FUSES_GEMMA4_EXPERTS = (0, 35, 0)
LOSES_PHI3_QKV = (0, 26, 0)  # from then on, transformers' own class runs Phi-3
SKIPS_PRE_CLASSIFIER = (0, 36, 0)
EMBEDDINGS_FLAG = "--enable-lora-embedding-modules"
_GEMMA4, _TEXT_QWEN3_5 = ("gemma4", "gemma4_text"), ("qwen3_5_text", "qwen3_5_moe_text")


def release_of(options: WriteOptions) -> ChosenRelease:
    """The one that is to serve the adapter."""
    return choose_release(options.get("vllm_version"), "vllm", NEWEST)


def is_judged(release: Version) -> bool:
    """Whether it is the one that the tests run, and from which the table of classes was written."""
    return release[:2] == NEWEST[:2]


def class_in(release: Version, spec: ModelSpec) -> VllmClass:
    """The class that this release serves the model with. It raises if there is none, or none that we know."""
    if release < OLDEST:
        problem = f"what vLLM {ChosenRelease(release)} does with an adapter is not known: the oldest known is 0.24"
        raise LoraBridgeError(
            problem, f"Upgrade vLLM, or serve merged weights ({operation('merge')}).", kind=FindingKind.RELEASE
        )
    if spec.family in _TEXT_QWEN3_5 and release[:2] == OLDEST[:2]:
        problem = f"vLLM {ChosenRelease(release)} has no class for {spec.family}"
        raise LoraBridgeError(problem, "Upgrade vLLM, or serve the multimodal checkpoint.", kind=FindingKind.REFUSED)
    served = vllm_class(spec)
    if spec.family == "phi3" and release < LOSES_PHI3_QKV:
        return msgspec.structs.replace(served, takes=(*served.takes, PHI3_QKV))
    if spec.family not in _GEMMA4 or release >= FUSES_GEMMA4_EXPERTS:
        return served
    renames = in_older_gemma4(spec) if release < MOVES_GEMMA4_EXPERTS else {}
    return msgspec.structs.replace(served, fused_experts=False, renames=renames)


def require_settled(release: ChosenRelease, adapter: Adapter) -> None:
    """Raise if nothing tells the release, and an older one would drop some of the newest's export."""
    if release.is_assumed and adapter.spec.family in _GEMMA4 and adapter.adapts_experts:
        difference = "before 0.31, it drops with no error the experts of Gemma 4 in the form that later ones take"
        raise release_needed("vLLM", "vllm_version", difference, ["0.24", "0.25", "0.36"])


MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def unsupported(spec: ModelSpec, site: Site, leaf: str, release: Version = NEWEST) -> Problem | None:
    """What vLLM does with a module that it cannot adapt in any layout."""
    if site.tower:
        return tower_problem(spec, site)
    problem = class_in(release, spec).problem(spec, site, surveyed_name(spec, site, leaf))
    if problem and not (problem[0] == "misread" and vllm_reorders(spec, site, site.outputs)):  # we reorder those
        return problem
    shown = forward_pass(spec)
    if shown is None and site.role is Role.ROUTER:
        return "unproved", "many model classes load a router's tensors and never use them, and this one was not run"
    return _forward_problem(shown or EngineFacts(), site)


def _forward_problem(shown: EngineFacts, site: Site) -> Problem | None:
    if site.role is Role.ROUTER and shown.ignores_router:
        return "dropped", "it loads the tensors, but this model class calls the module without them"
    if site.experts and shown.weights_expert_inputs:
        return "misread", "this model weights an expert's input by the router's score, and vLLM's LoRA its output"
    if site.role is Role.LATENT_KV_UP:
        return "dropped", "it applies them when decoding, but not to the prompt"
    return None


def is_proved(adapter: Adapter) -> bool:
    """Whether the engine has been run on this model type, with an adapter on each of these modules.

    A derived type was run at one config, which may lack modules that another has.
    """
    spec, served = adapter.spec, vllm_class(adapter.spec)
    if forward_pass(spec) is None:
        return False
    return spec.source == "family" or all(
        site.tower or served.outcome(surveyed_name(spec, site, leaf)) != "unproved"
        for site, piece in adapter.each_piece()
        for leaf in site.leaves(piece.layout)
    )


def unproved_parts(adapter: Adapter) -> Iterator[str]:
    """What the adapter has besides pairs on the language model, that the engine has not been run with on its type."""
    if held(adapter) and not PROVED.get(adapter.spec.family, EngineFacts()).classifies:
        yield "a classifier's head"


def unproved_notes(adapter: Adapter) -> Iterator[str]:
    """For an export."""
    spec = adapter.spec
    if not is_proved(adapter):
        yield unproved_note("vLLM", spec, vllm_class(spec))
    for part in unproved_parts(adapter):
        yield f"no forward pass has proved vLLM with {part} on {spec.family}: compare its output with PEFT's"


def serve_flags(adapter: Adapter, rank: int, release: Version) -> str:
    """Those that the adapter needs at this rank."""
    flags = [f"--enable-lora --max-lora-rank {min(allowed for allowed in MAX_LORA_RANKS if allowed >= rank)}"]
    if release >= HAS_EMBEDDINGS_FLAG and any(site.role in EMBEDDINGS for site in adapter.pieces):
        flags.append(EMBEDDINGS_FLAG)
    if adapts_a_tower(adapter):
        flags.append(TOWER_FLAG)
    return " ".join([*flags, *head_flags(adapter)])


def caveats(adapter: Adapter, release: Version) -> Iterator[str]:
    """Where a server may differ from the one that we have run, however the adapter is written."""
    yield from head_notes(adapter)
    for site, pieces in adapter.pieces.items():
        adapted = {part for piece in pieces for part in piece.layout.parts}
        if (
            release[:2] == OLDEST[:2]
            and site.modules.keys() >= set(DELTA_NET_PAIR)
            and ("q" in adapted) != ("z" in adapted)
        ):
            yield (
                f"vLLM 0.24 is reported to crash unless {' and '.join(DELTA_NET_PAIR)} are both adapted: "
                "serve this with 0.36, which applies either alone"
            )
            break
    if (method := quantisation_method(adapter.spec.config)) and adapter.adapts_experts:
        yield (
            f"the base is quantised ({method}), and we have run vLLM only on plain experts. "
            "It adapts quantised ones with its Triton, Marlin and TRT-LLM kernels, and will not start if none fits "
            "the GPU: then serve a base that is not quantised"
        )


def permutation_for(spec: ModelSpec) -> Permutation | None:
    """The order that it gives the base's rows for its rotary kernel, and not an adapter's."""
    shown = forward_pass(spec)
    return shown.permutation if shown else None


def vllm_reorders(spec: ModelSpec, site: Site, rows: Layout) -> bool:
    """Whether vLLM holds these rows in another order than transformers does."""
    return permutation_for(spec) is not None and any(
        ROTARY_HALVES.touches(site, rows.only([part])) for part in rows.parts
    )


TOWER_FLAG = "--enable-tower-connector-lora"


def tower_problem(spec: ModelSpec, site: Site) -> Problem | None:
    """Why a module of a tower cannot be exported. A class that adapts its tower may still skip some of its modules."""
    if not vllm_class(spec).tower:
        return "dropped", "it adapts the language model alone"
    shown = forward_pass(spec)
    if shown is None or not shown.sees_images:
        return "dropped", f"that needs {TOWER_FLAG}, and it is not on record what that adapts in this tower"
    if site.kernel or site.is_embedding:
        return "refused", "in a tower it adapts only linear modules"
    if shown.ignores_tower_qkv and site.leaf == TOWER_QKV:
        return "dropped", "it loads the tensors, but this model class has no place for them"
    return None


def adapts_a_tower(adapter: Adapter) -> bool:
    """Whether it has a pair outside the language model."""
    return any(site.tower not in (None, MTP) for site in adapter.pieces)


TASK = "SEQ_CLS"


def head_name(spec: ModelSpec) -> str:
    """The module that an adapter of this base may replace. Empty if there is none, or none on record."""
    name = table().get(spec.family, VllmClass()).classifier if spec.source != "checkpoint" else ""
    return name if name == ADDED_HEAD or _is_classifier(spec) else ""


def held(adapter: Adapter) -> list[ExtraTensor]:
    """The extras that an export holds: the head's tensors, and any frozen copies that they take the place of."""
    name = head_name(adapter.spec)
    if not name or adapter.config.get("task_type") != TASK:  # it would score the last token of a token classifier
        return []
    head: list[ExtraTensor] = [
        extra
        for extra in adapter.extras
        if isinstance(extra, Replacement) and adapter.spec.names.canonical(extra.tensor).rpartition(".")[0] == name
    ]
    is_trained = any(extra.kind is ExtraKind.SAVED_MODULE and extra.tensor.endswith(".weight") for extra in head)
    return head if is_trained else []


def held_in(release: Version, adapter: Adapter) -> list[ExtraTensor]:
    """As `held`, but older releases take no head."""
    return held(adapter) if release >= TAKES_CLASSIFIERS else []


def head_tensors(adapter: Adapter) -> list[ExtraTensor]:
    """The head's weight and any bias, named by the keys that vLLM reads."""
    return [
        replace(edit, name=f"{PREFIX}{adapter.spec.names.canonical(edit.tensor)}")
        for edit in edits_of(replace(adapter, extras=held(adapter)))
    ]


def head_flags(adapter: Adapter) -> Iterator[str]:
    """Those that make a classifier of the base, with room for the adapter's labels."""
    if head := head_tensors(adapter):
        yield f"--runner pooling --convert classify --max-lora-cls-labels {head[0].info.shape[0]}"


def head_notes(adapter: Adapter) -> Iterator[str]:
    """What whoever asks for scores must know."""
    if not held(adapter):
        return
    yield "vLLM gives a classifier's probabilities: for its logits, or a reward, ask with use_activation set to false"
    if not _is_classifier(adapter.spec):
        yield "the base has no head of its own, so the scores of a request that does not name the adapter mean nothing"


def _is_classifier(spec: ModelSpec) -> bool:
    return architecture(spec).endswith("ForSequenceClassification")
