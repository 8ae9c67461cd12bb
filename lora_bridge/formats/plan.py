"""A writer's plan: every tensor's name, shape and source, known before any value is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from ..adapter import Adapter, load_updates
from ..algebra.lora import Lora
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..storage.documents import to_json
from ..storage.raw import contiguous
from ..storage.stream import Block, Progress, Stack, write_safetensors
from . import marker
from .fit import Ledger, Slot, fit

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class Output:
    stack: Stack
    take: Callable[[Lora], torch.Tensor]  # from the slot's factors, which have every expert


@dataclass
class Plan:
    adapter: Adapter
    outputs: Mapping[Slot, Sequence[Output]]
    config: dict[str, Any]
    marker: dict[str, Any]
    files: Sequence[str] = (WEIGHTS_FILE,)
    documents: Callable[[], Iterator[tuple[str, bytes]]] = lambda: iter(())
    copies: Sequence[Block] = ()  # tensors that pass through as they are
    notes: list[str] = field(default_factory=list)
    next_step: Callable[[str], str] | None = None  # what to run or paste, given the destination

    def blocks(self, ledger: Ledger) -> list[Block]:
        blocks = []
        for _, group in groupby(self.outputs, lambda slot: slot.site):
            slots = list(group)
            stacks = [output.stack for slot in slots for output in self.outputs[slot]]
            blocks.append(Block(stacks, partial(self._compute, slots, ledger)))
        return [*blocks, *self.copies]

    def save(self, folder: Path, ledger: Ledger, progress: Progress | None) -> None:
        write_safetensors(
            folder, dict.fromkeys(self.files, marker.as_metadata(self.marker)), self.blocks(ledger), progress
        )
        (folder / CONFIG_FILE).write_bytes(to_json(self.config))
        for name, data in self.documents():
            (folder / name).write_bytes(data)

    def state_dict(self, ledger: Ledger, views: bool) -> dict[str, torch.Tensor]:
        """Without `views`, tensors are contiguous and share no memory with the source: a server may scale them."""
        if len(self.files) != 1:
            raise LoraBridgeError(
                "shards and checkpoints need a destination", "For a live model, see load_into_megatron."
            )
        tensors: dict[str, torch.Tensor] = {}
        for block in self.blocks(ledger):
            for stack, tensor in block.values():
                shape = (len(stack.names), *stack.info.shape)
                if not views or (tensor.shape != shape and not tensor.is_contiguous()):
                    tensor = tensor.clone() if tensor.is_contiguous() else contiguous(tensor)
                tensors.update(zip(stack.names, tensor.reshape(shape).unbind(), strict=True))
        return tensors

    def _compute(self, slots: Sequence[Slot], ledger: Ledger) -> Iterator[torch.Tensor]:
        site = slots[0].site
        updates = load_updates(site, self.adapter.blocks.get(site, ()))
        device = updates[0].lora.a.device if updates else self.adapter.device or torch.device("cpu")
        for slot in slots:
            lora = fit(updates, slot, ledger, device).expand(site.batch)
            for output in self.outputs[slot]:
                yield output.take(lora)
