"""What an adapter can hold besides LoRA pairs. Only PEFT's own format can carry these."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ..common.lazy import torch
from ..common.spelling import option
from ..errors import FindingKind, Findings
from ..storage.tensors import Info


class ExtraKind(Enum):
    """What an adapter can hold besides LoRA pairs. Each value is how messages call it."""

    # Tensors.
    DORA_MAGNITUDE = "a DoRA magnitude"
    LORA_BIAS = "a LoRA bias (lora_bias)"
    TRAINED_TOKENS = "a set of trained tokens"
    SAVED_MODULE = "a fully trained module (modules_to_save)"
    TRAINED_BIAS = "a trained bias"
    BASE_COPY = "a copy of a base weight (PEFT saves the embeddings with their adapters)"
    # Settings under which the pairs compute something other than `scale · B · A` on the base as it is.
    DORA = "DoRA"
    ACTIVATED_LORA = "activated LoRA"
    ARROW = "Arrow routing"
    KASA = "KaSA"
    BLOCK_DIAGONAL_LORA = "block-diagonal LoRA"
    QA_LORA = "QA-LoRA"
    BASE_CHANGING_INIT = "an initialisation that changes the base weights (like PiSSA)"


@dataclass(frozen=True, kw_only=True)
class Extra:
    """Something in a source that is no LoRA pair.

    Attributes:
        name: Its key, or the field of the config.
        kind: What it is.
        settings: What an adapter_config.json must say about it.
        exclude: The pattern that leaves it out, if the rest makes sense without it.
    """

    name: str
    kind: ExtraKind
    settings: Mapping[str, Any] = field(default_factory=dict)
    exclude: str | None = None

    @property
    def way_out(self) -> str:
        """Advice for a user whose target cannot hold it."""
        if self.exclude:
            return f"To do without it, pass {option('exclude', self.exclude)}."
        if self.kind is ExtraKind.BASE_CHANGING_INIT:
            return "Save it from PEFT with path_initial_model_for_weight_conversion, which gives a plain LoRA."
        return "Merge it into the base with PEFT, or train a plain LoRA."


@dataclass(frozen=True, kw_only=True)
class ExtraSetting(Extra):
    """A field of the config, with no tensor."""


@dataclass(frozen=True, kw_only=True)
class ExtraTensor(Extra):
    """A tensor.

    Attributes:
        info: Its dtype and shape.
        load: Reads it.
        under_lora: It is a weight of the base layer within one of PEFT's LoRA modules.
        resized: It is for a vocabulary of another size than the model's.
    """

    info: Info
    load: Callable[[], torch.Tensor]
    under_lora: bool = False
    resized: bool = False


def report_extras(extras: Iterable[Extra], target: str, findings: Findings) -> None:
    """Add a finding for each kind, as the target can hold none."""
    for extra in extras:
        problem = f"{extra.name} is {extra.kind.value}, which {target} cannot hold"
        findings.add(FindingKind.UNSUPPORTED, problem, extra.way_out, group=extra.kind)


def refuse_extras(extras: Iterable[Extra], target: str) -> None:
    """Raise if there are any."""
    findings = Findings()
    report_extras(extras, target, findings)
    findings.raise_any()
