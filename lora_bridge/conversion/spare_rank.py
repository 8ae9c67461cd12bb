"""Rank that is zero in both A and B gets no gradient. For a trainer, A is seeded there, which changes no update."""

from __future__ import annotations

import zlib

from ..algebra.lora import Lora
from ..common import arrays
from ..common.lazy import torch
from .slots import Slot


def seeded(lora: Lora, slot: Slot) -> Lora:
    """These factors, with A as a new LoRA has it wherever rank is spare. They are the same object if none is."""
    first_inputs = lora.a[:, :, :8].reshape(len(lora.a) * lora.rank, -1)
    if all(arrays.any_nonzero(first_inputs, (1,))):
        return lora
    whole = lora.in_torch().expand(slot.site.batch)
    spare = ~(whole.a.any(2) | whole.b.any(1))
    if not spare.any():
        return lora
    generator = torch.Generator().manual_seed(zlib.crc32(slot.name.encode()))
    bound = slot.site.inputs**-0.5  # that of Kaiming's uniform start, which PEFT and ART use
    values = torch.empty(int(spare.sum()), slot.site.inputs).uniform_(-bound, bound, generator=generator)
    a = whole.a.clone(memory_format=torch.contiguous_format)
    a[spare] = values.to(a)
    return Lora(a, whole.b, whole.scale)
