"""The sending side: one plan gives both the metadata and the payload, so the two cannot disagree."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from ..adapter import Adapter
from ..adapter.left_out import measure_omission
from ..common import dtypes
from ..common.lazy import torch
from ..common.spelling import through_open_adapter
from ..conversion.base_model import find_base
from ..conversion.options import OPEN_ADAPTER_OPTIONS, ModelLike, ReadOptions
from ..errors import LoraBridgeError, explain_os_errors, warn
from ..formats.opening import AdapterLike, as_list, open_several
from ..formats.peft.in_memory import is_peft_model
from ..storage.blocks import Block, Stack
from ..storage.checkpoint import open_checkpoint
from ..storage.tensors import MemoryTensors, Tensors
from ..weights.base import BaseWeights
from ..weights.plan import WeightPlan
from ..weights.rounding import Rounding
from .served import ServedWeights


class TensorInfo(NamedTuple):
    """What a receiver is told of a tensor before it arrives."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """The size of its values."""
        return math.prod(self.shape) * self.dtype.itemsize


class WeightStream:
    """Base weights, plus the update of any adapters, as (name, tensor) pairs that vLLM's `load_weights` takes.

    Each pass reads the adapters afresh, so one stream can serve every step of a run.

    Args:
        base: The weights: a folder, a hub id or a state dict. By default, those of `model`.
        adapter: None, one or a list.
        model: The base model's folder, hub id or config. A state dict needs it, unless an adapter in memory has it.
        bucket_bytes: The most in one bucket, unless a single tensor is larger.
        keep_stacked: Send stacked experts as they are, and not as a matrix for each expert and projection.
        only_changed: Send only the modules that an adapter changes. What vLLM holds as one module is sent whole.
        lora_enabled: Use the names that vLLM wants when it runs with `--enable-lora`.

    Attributes:
        metadata: Of every tensor, in order. Making it reads no weight.
        bucket_lengths: How many tensors each bucket has.
        lost: After a pass, the norm of the rounding error over the norm of the update.
        notes: After a pass, what it found worth saying.

    >>> stream = lora_bridge.refit.WeightStream("base", "adapter", only_changed=True)
    >>> "model.layers.0.self_attn.q_proj.weight" in [tensor.name for tensor in stream.metadata]
    True
    >>> len(list(stream)) == len(stream.metadata), stream.lost < 1e-6
    (True, True)
    """

    @explain_os_errors
    def __init__(
        self,
        base: str | os.PathLike[str] | Mapping[str, torch.Tensor] | None = None,
        adapter: AdapterLike | Sequence[AdapterLike] | None = None,
        *,
        model: ModelLike | None = None,
        bucket_bytes: int = 2**28,
        keep_stacked: bool = False,
        only_changed: bool = False,
        lora_enabled: bool = False,
    ) -> None:
        sources = () if adapter is None else as_list(adapter)
        if bucket_bytes < 1 or (only_changed and not sources):
            raise LoraBridgeError("bucket_bytes must be positive, and only_changed needs an adapter")
        tensors: Tensors
        if isinstance(base, Mapping):
            tensors, model = MemoryTensors(base), model or _config_in(sources)
        elif isinstance(weights := base or model, str | os.PathLike):
            tensors = open_checkpoint(weights)
            model = model or tensors.folder
        else:
            raise LoraBridgeError(
                "a stream needs the base's weights", "Pass `base`: a folder, a hub id or a state dict."
            )
        spec = find_base(model).spec
        with through_open_adapter(OPEN_ADAPTER_OPTIONS):
            self._adapters = open_several(sources, ReadOptions(model=spec.config))
            spec = spec.with_towers_of(one.spec for one in self._adapters)
            self._plan = WeightPlan(BaseWeights(tensors, spec), self._adapters)
        if self._plan.model.is_untied:  # a server with tied weights would pass over the head in silence
            problem = "the adapter changes only one side of a model that ties its head to its embedding"
            raise LoraBridgeError(problem, "Untie them in the base, and start the samplers from that.")
        self._served = ServedWeights(self._plan, spec, keep_stacked, only_changed, lora_enabled)
        self._blocks = self._served.blocks()
        self.metadata = [
            TensorInfo(name, stack.info.shape, dtypes.to_torch(stack.info.dtype))
            for block in self._blocks
            for stack in block.stacks
            for name in stack.names
        ]
        self.bucket_lengths = _bucket_lengths(self.metadata, bucket_bytes)
        self.lost: float | None = None
        self.notes: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A tensor that needs no change may be the base's own, or a view of it."""
        self._plan.start_pass()
        self.lost, self.notes = None, ()
        for block in self._blocks:
            values = _computed(block)
            if block is self._blocks[-1]:  # a caller who counts the tensors never asks past the last
                self._report()
            for stack in block.stacks:
                tensors = values.pop(stack).reshape(len(stack.names), *stack.info.shape).contiguous()
                yield from zip(stack.names, tensors.unbind(), strict=True)

    def buckets(self) -> Iterator[list[tuple[str, torch.Tensor]]]:
        """One pass, in lists of about `bucket_bytes`.

        >>> stream = lora_bridge.refit.WeightStream("base", "adapter", bucket_bytes=10_000)
        >>> [len(bucket) for bucket in stream.buckets()] == stream.bucket_lengths
        True
        """
        pairs = iter(self)
        for length in self.bucket_lengths:
            yield list(islice(pairs, length))

    def _report(self) -> None:
        rounding = Rounding.total(self._plan.rounding.values())
        omitted = [note for adapter in self._adapters for note in measure_omission(adapter).notes]
        self.lost, self.notes = rounding.lost, (*omitted, *rounding.notes())
        warn(self.notes)


@explain_os_errors
def _computed(block: Block) -> dict[Stack, torch.Tensor]:
    return dict(block.tensors())


def _config_in(sources: Sequence[AdapterLike]) -> ModelLike:
    for source in sources:
        if isinstance(source, Adapter):
            return source.spec.config
        if is_peft_model(source):
            config: ModelLike = source.get_base_model().config
            return config
    raise LoraBridgeError("a state dict needs its model's config", "Pass model=.")


def _bucket_lengths(metadata: Sequence[TensorInfo], bucket_bytes: int) -> list[int]:
    lengths, room = list[int](), 0
    for info in metadata:
        if info.nbytes > room or not lengths:
            lengths.append(0)
            room = bucket_bytes
        lengths[-1] += 1
        room -= info.nbytes
    return lengths
