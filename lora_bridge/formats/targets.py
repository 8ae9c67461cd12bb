"""The formats that we write, and the consumers whose verdict we foretell."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..adapter import Adapter
from .bridge.write import plan_bridge
from .options import Wishes
from .peft.judge import judge_peft
from .peft.write import plan_peft
from .plan import Plan
from .serving import sglang, vllm
from .shards.art import judge_art, plan_art
from .shards.write import plan_megatron
from .verdict import Outcome, Verdict

_PARALLEL = ("tp", "ep", "pp", "etp")


@dataclass(frozen=True)
class Target:
    plan: Callable[[Adapter, Wishes], Plan]
    wishes: tuple[str, ...] = ()  # besides those that every target takes
    judge: Callable[[Adapter], Verdict] | None = None
    on_invalid: Mapping[str, Outcome] = field(default_factory=dict)


COMMON_WISHES = ("rank", "alpha", "dtype", "lossy")
TARGETS = {
    "peft": Target(plan_peft, ("peft_version", "transformers_version"), judge_peft),
    "megatron": Target(plan_megatron, _PARALLEL),
    "art": Target(plan_art, _PARALLEL, judge_art),
    "megatron-bridge": Target(plan_bridge, (*_PARALLEL, "layer_keys")),
    "vllm": Target(vllm.plan_vllm, (), vllm.judge_vllm, vllm.ON_INVALID),
    "sglang": Target(sglang.plan_sglang, (), sglang.judge_sglang, sglang.ON_INVALID),
}
