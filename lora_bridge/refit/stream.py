"""The sending side: one plan gives both the metadata and the payload, so the two cannot disagree."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..adapter.adapter import Adapter, files_of, measure_omission
from ..adapter.extras import refuse_extras
from ..common import dtypes
from ..common.errors import AdapterError, TargetError, UsageError, explain_os_errors
from ..common.lazy import torch
from ..common.notes import log_notes
from ..conversion.base_model import find_base
from ..conversion.options import (
    DeviceLike,
    DeviceOptions,
    ModelLike,
    ReadOptions,
    Rounding,
    RoundingOptions,
    base_config_of,
    device_of,
    is_peft_model,
    pick,
    rounding_of,
)
from ..conversion.public import public
from ..sources.opening import AdapterLike, as_list, open_several
from ..storage.blocks import Block, Stack
from ..storage.checkpoint import Checkpoint, open_checkpoint
from ..storage.tensors import MemoryTensors, Tensors
from ..tools.vllm.reload import ServedWeights
from ..weights.base import BaseWeights
from ..weights.identity import require_unmerged
from ..weights.plan import WeightPlan
from ..weights.rounding import RoundingCost, shares_by_kind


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

    Each pass opens the sources again, so one stream can serve every step of a run. It raises before it sends anything
    if they no longer give the tensors in `metadata`.

    Args:
        base: The weights: a folder, a hub id or a state dict. By default, those of `model`.
        adapter: None, one or a list.
        model: The base model's folder, hub id or config. A state dict needs it, unless an adapter in memory has it.
        bucket_bytes: The most in one bucket, unless a single tensor is larger.
        keep_stacked: Send stacked experts as they are, and not as a matrix for each expert and projection.
        only_changed: Send only the modules that an adapter changes. What vLLM holds as one module is sent whole.
        lora_enabled: Use the names that vLLM wants when it runs with `--enable-lora`.
        rounding: As for `merge`. A stream is never refused for its noise, since every run starts with a small update.
        device: Where to compute the tensors that change, which then stay there. By default, where the base is.

    Attributes:
        metadata: Of every tensor, in order. Making it reads no weight.
        bucket_lengths: How many tensors each bucket has.
        lost, share_kept, shares_kept: After a pass, what rounding has cost, as in a `Merge`.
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
        rounding: Rounding = "dithered",
        device: DeviceLike | None = None,
    ) -> None:
        self._sources = [] if adapter is None else list(as_list(adapter))
        self._rounding = rounding_of(pick(RoundingOptions, {"rounding": rounding}))
        self._device = None if device is None else device_of(pick(DeviceOptions, {"device": device}))
        self._switches = keep_stacked, only_changed, lora_enabled
        if bucket_bytes < 1 or (only_changed and not self._sources):
            raise UsageError("bucket_bytes must be positive, and only_changed needs an adapter")
        self._base: Mapping[str, torch.Tensor] | Path
        if isinstance(base, Mapping):
            self._base, model = base, model or _config_in(self._sources)
        elif isinstance(weights := base or model, str | os.PathLike):
            self._base = open_checkpoint(weights).folder.absolute()
            model = model or self._base
        else:
            raise UsageError("a stream needs the base's weights", "Pass `base`: a folder, a hub id or a state dict.")
        self._model = find_base(model)
        self._served, self._first_adapters = self._open()
        self.metadata = _metadata(self._served.blocks())
        self.bucket_lengths = _bucket_lengths(self.metadata, bucket_bytes)
        self._forget_pass()

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A tensor that needs no change may be the base's own, or a view of it."""
        self._forget_pass()
        served, adapters = self._open()
        blocks = served.blocks()
        if differing := {*_metadata(blocks)} ^ {*self.metadata}:
            problem = (
                f"the stream's sources have changed, and {min(info.name for info in differing)} is not as announced"
            )
            raise AdapterError(problem, "Make a new stream, and give the receivers its metadata.")
        place = {info.name: number for number, info in enumerate(self.metadata)}
        blocks.sort(key=lambda block: place[block.stacks[0].names[0]])
        for block in blocks:
            values = _computed(block)
            if block is blocks[-1]:  # a caller who counts the tensors never asks past the last
                self._report(served.plan, adapters)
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

    @public
    def _open(self) -> tuple[ServedWeights, list[Adapter]]:
        """The sources as they are now."""
        tensors: Tensors = Checkpoint(self._base) if isinstance(self._base, Path) else MemoryTensors(self._base)
        sources = [one.reopen() if isinstance(one, Adapter) and one.reopen else one for one in self._sources]
        adapters = open_several(sources, ReadOptions(model=self._model.spec.config))
        for adapter in adapters:
            require_unmerged(adapter, self._base if isinstance(self._base, Path) else self._model.folder)
            refuse_extras(files_of(adapter), "a stream")
        spec = self._model.spec.with_towers_of(adapter.spec for adapter in adapters)
        plan = WeightPlan(BaseWeights(tensors, spec), adapters, self._rounding, device=self._device)
        if plan.model.is_untied:  # a server with tied weights would pass over the head in silence
            problem = "the adapter changes only one side of a model that ties its head to its embedding"
            raise TargetError(problem, "Untie them in the base, and start the samplers from that.")
        return ServedWeights(plan, spec, *self._switches), adapters

    def _forget_pass(self) -> None:
        self.lost: float | None = None
        self.share_kept: float | None = None
        self.shares_kept: Mapping[str, float] = {}
        self.notes: tuple[str, ...] = ()

    def _report(self, plan: WeightPlan, adapters: Sequence[Adapter]) -> None:
        cost = RoundingCost.total(plan.costs.values())
        self.lost, self.share_kept = cost.noise, cost.share_kept
        self.shares_kept = shares_by_kind((kind, of_matrix) for (kind, _, _), of_matrix in plan.costs.items())
        of_pass = [*(note for adapter in adapters for note in measure_omission(adapter).notes), *cost.notes()]
        self.notes = (*(note for adapter in adapters for note in adapter.notes), *of_pass)
        log_notes(of_pass)


def _metadata(blocks: Sequence[Block]) -> list[TensorInfo]:
    return [
        TensorInfo(name, stack.info.shape, dtypes.to_torch(stack.info.dtype))
        for block in blocks
        for stack in block.stacks
        for name in stack.names
    ]


@explain_os_errors
def _computed(block: Block) -> dict[Stack, torch.Tensor]:
    return dict(block.tensors())


def _config_in(sources: Sequence[AdapterLike]) -> ModelLike:
    for source in sources:
        if isinstance(source, Adapter):
            return source.spec.config
        if is_peft_model(source):
            config: ModelLike = base_config_of(source)
            return config
    raise UsageError("a state dict needs its model's config", "Pass model=.")


def _bucket_lengths(metadata: Sequence[TensorInfo], bucket_bytes: int) -> list[int]:
    lengths, room = list[int](), 0
    for info in metadata:
        if info.nbytes > room or not lengths:
            lengths.append(0)
            room = bucket_bytes
        lengths[-1] += 1
        room -= info.nbytes
    return lengths
