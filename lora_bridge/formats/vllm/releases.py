"""What differs between the releases of vLLM."""

from __future__ import annotations

import msgspec

from ...adapter import Adapter
from ...common.spelling import operation
from ...common.versions import Version
from ...conversion.options import WriteOptions
from ...conversion.releases import ChosenRelease, choose_release, release_needed
from ...errors import FindingKind, LoraBridgeError
from ...models.spec import ModelSpec
from .model_types import VllmClass, vllm_class
from .names import PHI3_QKV, in_older_gemma4

OLDEST, _SURVEYED, NEWEST = (0, 24, 0), (0, 35, 0), (0, 36, 0)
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
    """Whether it is the one from which the table of classes was written, or the one that the tests run."""
    return release[:2] in (_SURVEYED[:2], NEWEST[:2])


def class_in(release: Version, spec: ModelSpec) -> VllmClass:
    """The class that this release serves the model with. It raises if there is none, or none that we know."""
    if release < OLDEST:
        problem = f"what vLLM {ChosenRelease(release)} does with an adapter is not known: the oldest known is 0.24"
        raise LoraBridgeError(problem, f"Upgrade vLLM, or serve merged weights ({operation('merge')}).")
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
