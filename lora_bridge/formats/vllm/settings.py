"""How vLLM 0.36 reads an adapter_config.json. Unlike us, it tells a null field from an absent one."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ...common.versions import Version
from ..peft.patterns import Patterns
from .names import CLASSIFIER_HEADS
from .releases import SKIPS_PRE_CLASSIFIER

_REQUIRED = ("r", "lora_alpha", "target_modules")
_FEATURES_THAT_IT_LACKS = ("use_dora", "lora_bias", "alora_invocation_tokens", "use_bdlora", "use_qalora")
_INITS_THAT_IT_TAKES = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
# It refuses the variants of LoRA that it knows of. Any other it runs as a plain LoRA.
KNOWN_VARIANTS = frozenset({*_FEATURES_THAT_IT_LACKS, "init_lora_weights"})


class VllmSettings:
    """vLLM's view of a config that our own reader has accepted, perhaps with a stated alpha."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields
        self._ranks: Mapping[str, int] = fields.get("rank_pattern") or {}
        self._alphas: Mapping[str, float] = fields.get("alpha_pattern") or {}
        self._rank_patterns = Patterns("rank_pattern", self._ranks)
        self._alpha_patterns = Patterns("alpha_pattern", self._alphas)

    @property
    def patterned(self) -> bool:
        """Whether modules may differ in rank or scale."""
        return bool(self._ranks or self._alphas)

    @property
    def highest_rank(self) -> int:
        """What it holds against `--max-lora-rank`, whether or not any tensor has that rank."""
        return int(max([self._fields.get("r") or 1, *self._ranks.values()]))

    @property
    def has_alpha(self) -> bool:
        """Whether it can compute a scale. Any number will do, even 0."""
        alpha = self._fields.get("lora_alpha")
        return isinstance(alpha, float) or (isinstance(alpha, int) and abs(alpha) <= sys.float_info.max)

    def refusals(self, release: Version) -> Iterator[str]:
        """Each reason for which it raises an error, before it has looked at a tensor."""
        fields = self._fields
        yield from (f"it needs {field}" for field in _REQUIRED if field not in fields)
        if "lora_alpha" in fields and not self.has_alpha:
            yield "it needs a number as lora_alpha"
        if fields.get("bias", "none") != "none":
            yield 'it wants bias to be "none"'
        yield from (f"it does not take {field}" for field in _FEATURES_THAT_IT_LACKS if fields.get(field))
        init = fields.get("init_lora_weights")
        if isinstance(init, str) and init.lower() not in _INITS_THAT_IT_TAKES:
            yield f"it does not take init_lora_weights={init!r}"
        is_skipped = release >= SKIPS_PRE_CLASSIFIER and fields.get("task_type") in ("SEQ_CLS", "TOKEN_CLS")
        taken = (*CLASSIFIER_HEADS, *["pre_classifier"] * is_skipped)
        if any(module not in taken for module in fields.get("modules_to_save") or ()):
            yield "it wants modules_to_save to list nothing but a classifier's head"
        if not all(isinstance(rank, int) for rank in self._ranks.values()):
            yield "it wants the ranks in rank_pattern without a decimal point"

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """The rank and scale that vLLM gives a module as its key names it, or a parameter of fused experts."""
        rank_key, alpha_key = self._rank_patterns.first(name), self._alpha_patterns.first(name)
        rank = self._fields["r"] if rank_key is None else self._ranks[rank_key]
        alpha = self._fields["lora_alpha"] if alpha_key is None else self._alphas[alpha_key]
        return rank, alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)
