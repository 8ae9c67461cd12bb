"""Which modules vLLM can adapt, and with which flags. The export and the verdict share this."""

from __future__ import annotations

from collections.abc import Iterator

from lora_bridge.formats.vllm.releases import NEWEST, class_in

from ...adapter import Adapter
from ...adapter.permutations import ROTARY_HALVES, Permutation
from ...algebra.layout import Layout
from ...common.versions import Version
from ...conversion.survey import unproved_note
from ...conversion.verdict import Problem
from ...models.quantisation import quantisation_method
from ...models.site import EMBEDDINGS, Role, Site
from ...models.spec import ModelSpec
from .classifier import head_flags, head_notes, held
from .model_types import CLASSIFIED, ForwardPass, forward_pass, vllm_class
from .names import DELTA_NET_PAIR, surveyed_name
from .releases import EMBEDDINGS_FLAG, HAS_EMBEDDINGS_FLAG, OLDEST
from .towers import TOWER_FLAG, adapts_a_tower, tower_problem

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
    return _forward_problem(shown or ForwardPass(), site)


def _forward_problem(shown: ForwardPass, site: Site) -> Problem | None:
    if site.role in shown.ignores:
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
    if held(adapter) and adapter.spec.family not in CLASSIFIED:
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
    return ROTARY_HALVES if shown and shown.reorders_rotary_rows else None


def vllm_reorders(spec: ModelSpec, site: Site, rows: Layout) -> bool:
    """Whether vLLM holds these rows in another order than transformers does."""
    return permutation_for(spec) is not None and any(
        ROTARY_HALVES.touches(site, rows.only([part])) for part in rows.parts
    )
