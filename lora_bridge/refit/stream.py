"""The sending side: one plan gives both the metadata and the payload, so the two cannot disagree."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ..adapter import Adapter
from ..base import dtypes
from ..base.errors import LoraBridgeError, explain_os_errors, warn
from ..base.lazy import torch
from ..formats.base_model import find_base
from ..formats.detect import Source, open_several
from ..left_out import measure_omission
from ..storage.hub import locate
from ..storage.tensors import MemoryTensors, Tensors
from ..weights.checkpoint import HUB_FILES, Checkpoint
from ..weights.merger import Loss, Merger, rounding_notes
from .units import Units


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class WeightStream:
    """Base weights, plus the update of any adapters, as (name, tensor) pairs that vLLM's `load_weights` takes.

    `base` is a folder, a hub id, or a state dict with its config as `model`. Stacked experts leave as one matrix per
    expert and projection, unless `keep_stacked`. Set `lora_enabled` for a server that runs with `--enable-lora`,
    which wants other names. A bucket holds at most `bucket_bytes`, or else one tensor.

    Each pass reads the adapters afresh. After one, `lost` is the norm of the rounding error over that of the update.
    """

    @explain_os_errors
    def __init__(
        self,
        base: str | os.PathLike[str] | Mapping[str, torch.Tensor],
        adapter: Source | Sequence[Source] | None = None,
        *,
        model: Any = None,
        bucket_bytes: int = 2**28,
        keep_stacked: bool = False,
        only_changed: bool = False,
        lora_enabled: bool = False,
    ) -> None:
        sources = [adapter] if isinstance(adapter, str | os.PathLike | Adapter | Mapping) else list(adapter or ())
        if bucket_bytes < 1 or (only_changed and not sources):
            raise LoraBridgeError("bucket_bytes must be positive, and only_changed needs an adapter")
        tensors: Tensors
        if isinstance(base, Mapping):
            tensors = MemoryTensors(base)
            model = model or next((one.spec.config for one in sources if isinstance(one, Adapter)), None)
            if model is None:
                raise LoraBridgeError("a state dict needs its model's config", "Pass model=.")
        else:
            folder = locate(base, HUB_FILES, "the model")
            tensors, model = Checkpoint(folder), model or folder
        spec = find_base(model).spec
        adapters = open_several(sources, {"model": spec.config})
        self._adapters, self._merger = adapters, Merger(tensors, spec, adapters)
        self._units = Units(self._merger, spec, keep_stacked, only_changed, lora_enabled).plan()
        self.lost: float | None = None
        self.notes: tuple[str, ...] = ()
        self.metadata = [
            TensorInfo(name, info.shape, dtypes.to_torch(info.dtype))
            for unit in self._units
            for name, info in unit.infos.items()
        ]
        self.bucket_lengths, room = list[int](), 0
        for info in self.metadata:
            if info.nbytes > room or not self.bucket_lengths:
                self.bucket_lengths.append(0)
                room = bucket_bytes
            self.bucket_lengths[-1] += 1
            room -= info.nbytes

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A tensor that needs no change may be the base's own, or a view of it."""
        self._merger.forget_updates()
        self.lost, self.notes, loss = None, (), Loss()
        for unit in self._units:
            tensors = explain_os_errors(unit.compute)(loss)
            if unit is self._units[-1]:  # a caller who counts the tensors never asks past the last
                self._report(loss)
            for (name, info), tensor in zip(unit.infos.items(), tensors, strict=True):
                if (dtypes.name_of(tensor.dtype), tuple(tensor.shape)) != info:
                    raise AssertionError(f"{name} was planned as {info}, but is {tensor.dtype} {tensor.shape}")
                yield name, tensor.contiguous()

    def buckets(self) -> Iterator[list[tuple[str, torch.Tensor]]]:
        pairs = iter(self)
        for length in self.bucket_lengths:
            yield list(islice(pairs, length))

    def _report(self, loss: Loss) -> None:
        omitted = [note for adapter in self._adapters for note in measure_omission(adapter).notes]
        self.lost, self.notes = loss.lost, (*omitted, *rounding_notes(loss.lost))
        warn(self.notes)
