"""Which modules vLLM can adapt, and with which flags. The export and the verdict share this."""

from __future__ import annotations

from collections.abc import Iterator

from ...adapter import Adapter
from ...conversion.verdict import Problem
from ...models.quantisation import quantisation_method
from ...models.site import EMBEDDINGS, UNCOMMON, Role, Site
from ...models.spec import ModelSpec
from .model_types import vllm_model
from .names import DELTA_NET_PAIR

MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
    """What vLLM does with a module that it cannot adapt in any layout."""
    model = vllm_model(spec)
    if site.tower:
        return "dropped", "it adapts the language model alone"
    if site.role in UNCOMMON:
        return "unproved", "it has not been run with an adapter on that module"
    if site.role in model.refuses:
        return "refused", "this model class has no LoRA for that module"
    if site.role in model.ignores:
        return "dropped", "it loads the tensors, but this model class calls the module without them"
    if site.experts and model.weights_expert_inputs:
        return "misread", "this model weights an expert's input by the router's score, and vLLM's LoRA its output"
    if site.role is Role.LATENT_KV_UP:
        return "dropped", "it applies them when decoding, but not to the prompt"
    return None


def serve_flags(adapter: Adapter, rank: int) -> str:
    """Those that the adapter needs at this rank."""
    flags = f"--enable-lora --max-lora-rank {min(allowed for allowed in MAX_LORA_RANKS if allowed >= rank)}"
    has_embeddings = any(site.role in EMBEDDINGS for site in adapter.pieces)
    return f"{flags} --enable-lora-embedding-modules" if has_embeddings else flags


def caveats(adapter: Adapter) -> Iterator[str]:
    """Where a server may differ from the one that we have run, however the adapter is written."""
    for site, pieces in adapter.pieces.items():
        adapted = {part for piece in pieces for part in piece.layout.parts}
        if site.modules.keys() >= set(DELTA_NET_PAIR) and ("q" in adapted) != ("z" in adapted):
            yield (
                f"vLLM 0.21 to 0.24 are reported to crash unless {' and '.join(DELTA_NET_PAIR)} are both adapted: "
                "serve this with 0.35, which applies either alone"
            )
            break
    if (method := quantisation_method(adapter.spec.config)) and adapter.adapts_experts:
        yield (
            f"the base is quantised ({method}), and we have run vLLM only on plain experts. "
            "It adapts quantised ones with its Triton, Marlin and TRT-LLM kernels, and will not start if none fits "
            "the GPU: then serve a base that is not quantised"
        )
