"""Holding a worker's slots against what an adapter should put there, module by module and expert by expert."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch

from ..algebra.lora import Lora, TorchLora
from ..tools.vllm.uploads import Difference

_OF_EXPERTS, _OF_OTHERS = ("w13_lora", "w2_lora"), ("lora",)  # how the names of a module's buffers begin


def differences(manager: Any, slot: int, expected: Any) -> list[Difference]:
    """`expected` is a LoRAModel whose modules have been packed. On a pipeline's stage, most of it has no slot."""
    found, placed = list[Difference](), set[int]()
    for name, module in manager.modules.items():
        scratch = _with_one_empty_slot(module)
        if weights := manager._get_lora_layer_weights(expected, name):
            scratch.set_lora(0, weights.lora_a, weights.lora_b)  # the module knows this worker's share
            placed.add(id(weights))
        pairs = list(zip(_in_slot(module, slot), _in_slot(scratch, 0), strict=True))
        members = manager.packed_modules.get(name, ())
        has_members = len(members) == len(pairs) and not _has_experts(module)
        for index, (held, wanted) in enumerate(pairs):
            found += _compare(members[index] if has_members else name, module, held, wanted)
    return found + [Difference(name, "unplaced") for name, one in expected.loras.items() if id(one) not in placed]


def _has_experts(module: Any) -> bool:
    return hasattr(module, "w2_lora_a_stacked")


def _buffer_names(module: Any) -> list[tuple[str, str]]:
    return [(f"{one}_a_stacked", f"{one}_b_stacked") for one in (_OF_EXPERTS if _has_experts(module) else _OF_OTHERS)]


def _with_one_empty_slot(module: Any) -> Any:
    scratch = copy.copy(module)
    names = [name for pair in _buffer_names(module) for name in pair] + ["adapter_enabled"] * _has_experts(module)
    for name in names:
        buffers = getattr(module, name)
        is_one = isinstance(buffers, torch.Tensor)
        setattr(
            scratch, name, torch.zeros_like(buffers[:1]) if is_one else [torch.zeros_like(one[:1]) for one in buffers]
        )
    return scratch


def _in_slot(module: Any, slot: int) -> Iterator[TorchLora]:
    """The pair of each of its slices."""
    is_on = not _has_experts(module) or bool(module.adapter_enabled[slot])
    for a_name, b_name in _buffer_names(module):
        all_a, all_b = getattr(module, a_name), getattr(module, b_name)
        for a, b in [(all_a, all_b)] if isinstance(all_a, torch.Tensor) else zip(all_a, all_b, strict=True):
            is_table = a.ndim == 3
            yield Lora(a[slot].T[None] if is_table else a[slot], b[slot] if is_on else torch.zeros_like(b[slot]), 1.0)


def _compare(name: str, module: Any, held: TorchLora, wanted: TorchLora) -> Iterator[Difference]:
    if torch.equal(held.a, wanted.a) and torch.equal(held.b, wanted.b):
        return
    held, wanted = held.expand(held.experts), wanted.expand(held.experts)
    differs = (held.a != wanted.a).flatten(1).any(1) | (held.b != wanted.b).flatten(1).any(1)
    has, should_have = (lora.a.flatten(1).any(1) & lora.b.flatten(1).any(1) for lora in (held, wanted))
    errors = torch.ones(held.experts, dtype=torch.float64, device=has.device)
    if held.rank == held.b.shape[2]:  # with --fully-sharded-loras, no worker can form the product
        gap = Lora(torch.cat([held.a, wanted.a], 1), torch.cat([held.b, -wanted.b], 2), 1.0)
        errors = (gap.norms() / wanted.norms()).nan_to_num(1.0, 1.0)
    first = module.ep_rank * held.experts if _has_experts(module) and module.use_ep else 0
    kinds: dict[Any, torch.Tensor] = {"dropped": should_have & ~has, "added": has & ~should_have}
    kinds["changed"] = has & should_have & differs
    for kind, is_so in kinds.items():
        if is_so.any():
            experts = (is_so.nonzero()[:, 0] + first).tolist() if _has_experts(module) else []
            yield Difference(name, kind, experts, float(errors[is_so].max()) if kind == "changed" else 1.0)
