"""The trained head of a sequence classifier or a reward model, which vLLM takes whole beside an adapter's pairs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...adapter import Adapter, ExtraKind, ExtraTensor
from ...adapter.edits import Replacement, edits_of
from ...common.versions import Version
from ...conversion.survey import architecture
from ...models.spec import ModelSpec
from ..peft.names import PREFIX
from .model_types import VllmClass, table
from .names import ADDED_HEAD
from .releases import TAKES_CLASSIFIERS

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
    own: list[ExtraTensor] = [
        extra
        for extra in adapter.extras
        if isinstance(extra, Replacement) and adapter.spec.names.canonical(extra.tensor).rpartition(".")[0] == name
    ]
    is_trained = any(extra.kind is ExtraKind.SAVED_MODULE and extra.tensor.endswith(".weight") for extra in own)
    return own if is_trained else []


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
