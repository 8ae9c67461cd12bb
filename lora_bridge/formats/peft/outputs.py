"""A slot as PEFT-like tensors, and the config that goes with them. The serving formats and shards use these too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...adapter import Adapter
from ...storage.stream import Stack
from ...storage.tensors import Info
from ..fit import Slot
from ..plan import WEIGHTS_FILE, Output
from .keys import PREFIX, factor_keys
from .packing import orient, pack_b

_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")


def expert_modules(module: str, experts: range) -> list[str]:
    parent, _, leaf = module.rpartition(".")
    return [f"{parent}.{expert}.{leaf}" for expert in experts]


def _outputs(slot: Slot, modules: Sequence[str]) -> list[Output]:
    a_keys, b_keys = zip(*(factor_keys(PREFIX + name, slot.site.role == "embedding") for name in modules), strict=True)
    return [
        Output(Stack(WEIGHTS_FILE, a_keys, Info(slot.dtype, (slot.rank, slot.site.inputs))), lambda lora: lora.a),
        Output(Stack(WEIGHTS_FILE, b_keys, Info(slot.dtype, (slot.layout.rows, slot.rank))), lambda lora: lora.b),
    ]


def as_pairs(slot: Slot, module: str) -> list[Output]:
    """One pair, or one for each expert."""
    return _outputs(slot, expert_modules(module, range(slot.site.experts)) if slot.site.experts else [module])


def as_fused(slot: Slot, module: str, slots: Sequence[Slot], orientation: str) -> list[Output]:
    """PEFT's packed pair. Where both parameters are adapted, the wrapper of down_proj holds that of gate_up_proj."""
    site = slot.site
    nested = "gate" in slot.layout.parts and any(other.site.path == site.path and other is not slot for other in slots)
    a_key, b_key = factor_keys(PREFIX + module.rpartition(".")[0] + ".base_layer" * nested)
    packed, ends = site.experts * slot.rank, (site.inputs, slot.layout.rows)
    a_span, b_span = ends if orientation == "standard" else ends[::-1]
    return [
        Output(
            Stack(WEIGHTS_FILE, [a_key], Info(slot.dtype, (packed, a_span))),
            lambda lora: orient(lora.a, lora.b, orientation)[0],
        ),
        Output(
            Stack(WEIGHTS_FILE, [b_key], Info(slot.dtype, (b_span, packed))),
            lambda lora: pack_b(orient(lora.a, lora.b, orientation)[1]),
        ),
    ]


def plain_config(adapter: Adapter, rank: int, alpha: float, target_modules: Sequence[str]) -> dict[str, Any]:
    """A fresh config. Of the source's, only what names the base carries over: the rest described other tensors."""
    named = {key: adapter.config.get(key) for key in ("base_model_name_or_path", "revision", "task_type")}
    return {
        **{key: value if isinstance(value, str) else None for key, value in named.items()},
        "task_type": named["task_type"] if named["task_type"] in _OTHER_TASKS else "CAUSAL_LM",
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(set(target_modules)),
    }
