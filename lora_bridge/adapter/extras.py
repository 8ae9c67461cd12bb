"""What an adapter can hold besides LoRA pairs. PEFT's own format carries all of it, and a merge most."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from ..architectures.names import ParsedName
from ..architectures.site import Site
from ..common.errors import FindingKind, Findings
from ..common.lazy import torch
from ..common.messages import operation, option
from ..storage.tensors import Info

_BAND_ELEMENTS = 2**22


class ExtraKind(Enum):
    """What an adapter can hold besides LoRA pairs. Each value is how messages call it."""

    # Tensors.
    DORA_MAGNITUDE = "a DoRA magnitude"
    LORA_BIAS = "a LoRA bias (lora_bias)"
    TRAINED_TOKENS = "a set of trained tokens"
    SAVED_MODULE = "a fully trained module (modules_to_save)"
    TRAINED_BIAS = "a trained bias"
    BASE_COPY = "a copy of a base weight (PEFT saves the embeddings with their adapters)"
    BASE_WEIGHT = "a weight of the base, as training left it"
    # Files.
    VALUE_HEAD = "a file of tensors that were trained beside the model, such as a value head"
    MODEL_CONFIG = "the model's config, as training changed it"
    # Settings under which the pairs compute something other than `scale · B · A` on the base as it is.
    DORA = "DoRA"
    ACTIVATED_LORA = "activated LoRA"
    ARROW = "Arrow routing"
    KASA = "KaSA"
    BLOCK_DIAGONAL_LORA = "block-diagonal LoRA"
    QA_LORA = "QA-LoRA"
    DECOMPOSING_INIT = "an initialisation that changes the base weights (like PiSSA)"
    BASE_CHANGING_INIT = "an initialisation that changes the base weights, by training data or at random"


# These stand in the place of the base's own tensors. Often they are the same, and can then be dropped.
BASE_WEIGHTS = (ExtraKind.BASE_COPY, ExtraKind.BASE_WEIGHT)


@dataclass(frozen=True, kw_only=True)
class Extra:
    """Something in a source that is no LoRA pair.

    Attributes:
        name: Its key, or the field of the config.
        kind: What it is.
        settings: What an adapter_config.json must say about it.
        exclude: The pattern that leaves it out, if the rest makes sense without it.
        file: The name of the file that has it, if that lies beside the adapter's own. No consumer opens such a one.
    """

    name: str
    kind: ExtraKind
    settings: Mapping[str, Any] = field(default_factory=dict)
    exclude: str | None = None
    file: str | None = None

    @property
    def way_out(self) -> str:
        """Advice for a user whose target cannot hold it."""
        if self.kind is ExtraKind.DECOMPOSING_INIT:
            return f"Pass the base's weights as {option('model')}: then it becomes a plain LoRA of twice the rank."
        if self.kind is ExtraKind.BASE_CHANGING_INIT:
            return "Save it from PEFT with path_initial_model_for_weight_conversion, which gives a plain LoRA."
        if not self.is_linear:
            return "It is no edit of the weights, so only PEFT itself can run it."
        keep = f"Merged weights keep it ({operation('merge')})."
        return f"{keep} To do without it, pass {option('exclude', self.exclude)}." if self.exclude else keep

    @property
    def is_linear(self) -> bool:
        """Whether the base's weights and the adapter's file together give the weights that were trained."""
        return isinstance(self, ExtraTensor | ExtraFile) or self.kind in (ExtraKind.DORA, ExtraKind.DECOMPOSING_INIT)


@dataclass(frozen=True, kw_only=True)
class ExtraSetting(Extra):
    """A field of the config, with no tensor."""


@dataclass(frozen=True, kw_only=True)
class ExtraFile(Extra):
    """A file that travels as it is.

    Attributes:
        path: Where it is.
        changes: For a model's config: the fields of the language model that differ from the base's.
    """

    path: Path
    changes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ExtraTensor(Extra):
    """A tensor. Its subclass, below, says what it does to the base.

    Attributes:
        tensor: The name in transformers of the tensor that it changes.
        module: The rows that those are, if that is a matrix.
        info: Its dtype and shape.
        load: Reads a run of its first axis, or all.
        under_lora: It is a weight of the base layer within one of PEFT's LoRA modules.
    """

    tensor: str
    module: ParsedName | None
    info: Info
    load: Callable[[range | None], torch.Tensor]
    under_lora: bool = False

    def bands(self) -> Iterator[torch.Tensor]:
        """Its values in runs of the first axis, since an embedding may be too large to hold."""
        height, *others = self.info.shape or (1,)
        step = max(_BAND_ELEMENTS // (math.prod(others) or 1), 1)
        if height <= step:
            yield self.load(None)
        else:
            yield from (self.load(range(start, min(start + step, height))) for start in range(0, height, step))


def is_under_a_pair(extra: Extra) -> bool:
    """Whether it is the base's weight within one of PEFT's LoRA modules. Servers pass over such a key."""
    return isinstance(extra, ExtraTensor) and extra.kind in BASE_WEIGHTS and extra.under_lora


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


@dataclass(frozen=True, kw_only=True)
class Replacement(ExtraTensor):
    """The whole tensor: as it was trained, or as PEFT copied it from the base. Any low-rank update comes on top."""

    @property
    def is_copy(self) -> bool:
        """Whether it is the base's own parameter, and no copy that PEFT made to train. Then a tie holds for it."""
        return self.kind in BASE_WEIGHTS


@dataclass(frozen=True, kw_only=True)
class RouterBias(Replacement):
    """The bias by which a router balances its experts. Megatron moves it at each step, even under LoRA.

    Attributes:
        router: Whose it is.
        is_frozen: The run's settings say that training did not move it.
    """

    router: Site
    is_frozen: bool = False

    @property
    def way_out(self) -> str:
        """Only the base's own bias can show that it has not moved."""
        return (
            f"Megatron moves it unless moe_router_bias_update_rate is 0. Merged weights keep it ({operation('merge')})"
            f", and it is dropped if {option('model')} is a folder whose weights have the same. With "
            f"{option('exclude', self.exclude)}, the model picks other experts than it did in training."
        )


@dataclass(frozen=True, kw_only=True)
class SetRows(ExtraTensor):
    """New values for the rows of these tokens."""

    indices: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Magnitude(ExtraTensor):
    """DoRA's: the norm that each output's weights have in the end."""


@dataclass(frozen=True, kw_only=True)
class BiasUpdate(ExtraTensor):
    """A vector that is added to a bias, times the scale of its module's LoRA."""

    scale: float
