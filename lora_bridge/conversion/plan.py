"""A writer's plan: every tensor's name, shape and source, known before any value is read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from ..adapter.adapter import Adapter
from ..algebra.lora import Lora, Update
from ..common import limits
from ..common.arrays import Array, as_torch, contiguous, copied, is_numpy
from ..common.errors import LimitError, UsageError
from ..common.lazy import torch
from ..common.messages import option
from ..storage.blocks import Block, Stack
from ..storage.documents import to_json
from ..storage.file_kinds import CONFIG_FILE, WEIGHTS_FILE
from ..storage.safetensors import write_safetensors
from ..storage.staging import Stage
from ..storage.tasks import Progress
from . import marker
from .slots import Fidelity, Slot, fit, seeded


class Output(NamedTuple):
    """Tensors to write, and how to take their values from a slot's factors, which have every expert."""

    stack: Stack
    take: Callable[[Lora], Array]


class Container(Protocol):
    """The kind of files that a plan's tensors and config go into."""

    @property
    def is_whole(self) -> bool:
        """Whether the tensors make sense as one state dict, with no files."""

    def save(self, stage: Stage, plan: Plan, blocks: Sequence[Block], progress: Progress | None) -> None:
        """Write them, with the plan's config and marker."""


@dataclass(frozen=True)
class SafetensorsFolder:
    """Safetensors files, an adapter_config.json, and any further `documents`, as names and bytes."""

    files: Sequence[str] = (WEIGHTS_FILE,)
    documents: Callable[[], Iterable[tuple[str, bytes]]] = lambda: ()

    @property
    def is_whole(self) -> bool:
        """Whether there is one file."""
        return len(self.files) == 1

    def save(self, stage: Stage, plan: Plan, blocks: Sequence[Block], progress: Progress | None) -> None:
        """The marker goes into each file's header."""
        config = to_json(plan.config)
        if len(config) > limits.CONFIG_BYTES:
            raise LimitError(
                f"its config would be larger than the limit of {limits.CONFIG_BYTES:,} bytes",
                f"Pass {option('rank')} and {option('alpha')}, so that it need not list each module's own.",
            )
        write_safetensors(stage, dict.fromkeys(self.files, marker.as_metadata(plan.marker)), blocks, progress)
        stage.create(CONFIG_FILE, config)
        for name, data in self.documents():
            stage.create(name, data)


@dataclass(frozen=True)
class Plan:
    """What a format makes of an adapter.

    Attributes:
        adapter: The source of the values.
        outputs: The tensors of each slot. The slots of one site are next to each other.
        config: What tells the consumer the rank, the scale and the modules.
        marker: What tells our reader the format and its layout.
        container: The kind of files.
        copies: Tensors that pass through as they are.
        notes: For the user.
        next_step: What to run or paste, given the destination.
        next_step_file: The name under which the output has that too.
        marks_config: With no file, the marker goes into the config. False if the consumer takes no unknown field.
        seeds_spare_rank: It is to be trained, so no rank may be zero in both factors.
    """

    adapter: Adapter
    outputs: Mapping[Slot, Sequence[Output]]
    config: dict[str, Any]
    marker: dict[str, Any]
    container: Container = SafetensorsFolder()
    copies: Sequence[Block] = ()
    notes: Sequence[str] = ()
    next_step: Callable[[str], str] | None = None
    next_step_file: str | None = None
    marks_config: bool = True
    seeds_spare_rank: bool = False

    def blocks(self, fidelity: Fidelity) -> list[Block]:
        """One for each site. Computing them fills in `fidelity`."""
        blocks = []
        for _, group in groupby(self.outputs, lambda slot: slot.site):
            slots = list(group)
            stacks = [output.stack for slot in slots for output in self.outputs[slot]]
            blocks.append(Block.of_tensors(stacks, partial(self._compute, slots, fidelity)))
        return [*blocks, *self.copies]

    def save(self, stage: Stage, fidelity: Fidelity, progress: Progress | None) -> None:
        """Write the files."""
        self.container.save(stage, self, self.blocks(fidelity), progress)

    def state_dict(self, fidelity: Fidelity, views: bool) -> dict[str, torch.Tensor]:
        """The tensors, by key. Without `views` they are contiguous copies, since a server may scale them."""
        if not self.container.is_whole:
            advice = "For a live model, see load_into_megatron."
            raise UsageError("shards and checkpoints need a destination", advice)
        tensors: dict[str, torch.Tensor] = {}
        for block in self.blocks(fidelity):
            for stack, values in block.tensors():
                shape = (len(stack.names), *stack.info.shape)
                if not values.is_contiguous() and not (views and values.shape == shape):
                    values = contiguous(values)
                elif not views:
                    values = copied(values)
                tensors.update(zip(stack.names, values.reshape(shape).unbind(), strict=True))
        return tensors

    def _compute(self, slots: Sequence[Slot], fidelity: Fidelity) -> Iterator[Array]:
        site = slots[0].site
        updates = [Update(piece.layout, piece.read(range(site.batch))) for piece in self.adapter.pieces.get(site, ())]
        devices = [as_torch(update.lora.a).device for update in updates if not is_numpy(update.lora.a)]
        fitted = fit(updates, slots, fidelity, next(iter(devices), self.adapter.origin.device))
        del updates  # they are then freed with the last slot's fitting, before its values are written
        for slot, exact in zip(slots, fitted, strict=True):
            lora = seeded(exact, slot) if self.seeds_spare_rank else exact
            if lora is not exact:
                fidelity.changes.add("spare rank seeded")
            for output in self.outputs[slot]:
                yield output.take(lora.expand(site.batch))
