"""A writer's plan: every tensor's name, shape and source, known before any value is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from ..adapter import Adapter, load_updates
from ..algebra.lora import Lora
from ..base import limits
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..storage.documents import to_json
from ..storage.raw import contiguous
from ..storage.staging import Stage
from ..storage.stream import Block, Stack, write_safetensors
from ..storage.tasks import Progress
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

    def save(self, stage: Stage, ledger: Ledger, progress: Progress | None) -> None:
        blocks, config = self.blocks(ledger), to_json(self.config)
        _require_readable(blocks, config)
        write_safetensors(stage, dict.fromkeys(self.files, marker.as_metadata(self.marker)), blocks, progress)
        stage.create(CONFIG_FILE, config)
        for name, data in self.documents():
            stage.create(name, data)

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
        for slot, lora in zip(slots, fit(updates, slots, ledger, device), strict=True):
            for output in self.outputs[slot]:
                yield output.take(lora.expand(site.batch))


def _require_readable(blocks: Sequence[Block], config: bytes) -> None:
    """What is past our own limits on input is not written."""
    tensors = sum(len(stack.names) for block in blocks for stack in block.stacks)
    if tensors > limits.TENSORS_IN_ALL:
        raise LoraBridgeError(
            f"{tensors:,} tensors are more than the limit of {limits.TENSORS_IN_ALL:,}", "Choose a smaller --etp."
        )
    if len(config) > limits.CONFIG_BYTES:
        raise LoraBridgeError(
            f"its config would be larger than the limit of {limits.CONFIG_BYTES:,} bytes",
            "Pass --rank and --alpha, so that it need not list each module's own.",
        )
