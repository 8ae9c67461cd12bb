"""A slot as PEFT-like tensors, and the config that goes with them. The serving formats and shards use these too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..adapter.adapter import Adapter, Orientation
from ..adapter.extras import ExtraTensor
from ..architectures.names import for_each_expert
from ..architectures.site import Role
from ..architectures.spec import ModelSpec
from ..common.arrays import same_bits
from ..common.lazy import torch
from ..conversion.plan import Output, Plan
from ..conversion.slots import Slot
from ..storage.blocks import Block, Stack, bands_of
from ..storage.file_kinds import WEIGHTS_FILE
from ..storage.tensors import Info
from .extras import peft_key
from .fused import orient, pack_b
from .names import INNER, factor_keys

_OTHER_TASKS = ("SEQ_CLS", "SEQ_2_SEQ_LM", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")


def as_pairs(slot: Slot, module: str) -> list[Output]:
    """One pair, or one for each expert."""
    site = slot.site
    modules = for_each_expert(module, range(site.experts)) if site.experts else [module]
    a_keys, b_keys = zip(*(factor_keys(name, site.is_embedding) for name in modules), strict=True)
    a_shape, b_shape = site.factor_shapes(slot.layout.rows, slot.rank)
    return [
        Output(_stack(slot, a_keys, *a_shape), lambda lora: lora.a),
        Output(_stack(slot, b_keys, *b_shape), lambda lora: lora.b),
    ]


def as_fused(slot: Slot, parameter: str, orientation: Orientation, nested: bool) -> list[Output]:
    """PEFT's packed pair, whose keys name the parameter's parent. `nested` is for one in `nested_slots`."""
    parent = parameter.rpartition(".")[0]
    a_key, b_key = factor_keys(parent + INNER if nested else parent)
    packed, ends = slot.site.experts * slot.rank, (slot.site.inputs, slot.layout.rows)
    a_span, b_span = ends if orientation == "standard" else ends[::-1]
    return [
        Output(_stack(slot, [a_key], packed, a_span), lambda lora: orient(lora.a, lora.b, orientation)[0]),
        Output(_stack(slot, [b_key], b_span, packed), lambda lora: pack_b(orient(lora.a, lora.b, orientation)[1])),
    ]


def with_stacked_experts(plan: Plan, name_of: Callable[[Slot], str]) -> Plan:
    """The plan with one A and one B for all experts of a module, who are on their first axis."""

    def stacked(slot: Slot) -> list[Output]:
        a_key, b_key = factor_keys(name_of(slot))
        a_shape, b_shape = slot.site.factor_shapes(slot.layout.rows, slot.rank)
        return [
            Output(_stack(slot, [a_key], slot.site.experts, *a_shape), lambda lora: lora.a[None]),
            Output(_stack(slot, [b_key], slot.site.experts, *b_shape), lambda lora: lora.b[None]),
        ]

    return replace(
        plan, outputs={slot: stacked(slot) if slot.site.experts else kept for slot, kept in plan.outputs.items()}
    )


def once_if_shared(factor: torch.Tensor) -> torch.Tensor:
    """Of stacked experts that all have the same values, only the first. Any other tensor stays as it is."""
    if factor.ndim != 3 or len(factor) == 1:
        return factor
    first = factor[:1]
    is_shared = factor.stride(0) == 0 or (
        same_bits(factor[0, 0], factor[1, 0]) and all(same_bits(factor[0], other) for other in factor[1:])
    )
    return first if is_shared else factor


def copies_of(extras: Iterable[ExtraTensor]) -> list[Block]:
    """The tensors as they are, under the keys that PEFT saves."""

    def copy(key: str, extra: ExtraTensor) -> Block:
        stack = Stack([key], extra.info, WEIGHTS_FILE)
        return Block([stack], lambda: bands_of(stack, extra.bands()))

    return [copy(key, extra) for key, extra in {peft_key(extra): extra for extra in extras}.items()]


def nested_slots(slots: Collection[Slot]) -> set[Slot]:
    """Where both of the experts' parameters are adapted, the wrapper of the second holds that of the first."""
    outer = {slot.site.path for slot in slots if slot.site.role is Role.EXPERTS_OUT}
    return {slot for slot in slots if slot.site.role is Role.EXPERTS_IN and slot.site.path in outer}


def plain_config(adapter: Adapter, rank: int, alpha: float, target_modules: Sequence[str]) -> dict[str, Any]:
    """A fresh config. Of the source's, only what names the base carries over: the rest described other tensors."""
    named = {key: adapter.config.get(key) for key in ("base_model_name_or_path", "revision", "task_type")}
    return {
        **{key: value if isinstance(value, str) else None for key, value in named.items()},
        "task_type": named["task_type"] if named["task_type"] in _OTHER_TASKS else _task_of(adapter.spec),
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(set(target_modules)),
    }


def _task_of(spec: ModelSpec) -> str | None:
    """PEFT's class for a task calls methods that only a model for that task has.

    Its class for encoders with decoders passes `input_ids`, which Whisper does not take. With no task, any model runs.
    """
    return "CAUSAL_LM" if spec.generates and not spec.is_encoder_decoder else None


def _stack(slot: Slot, keys: Sequence[str], *shape: int) -> Stack:
    return Stack(keys, Info(slot.dtype, shape), WEIGHTS_FILE)
