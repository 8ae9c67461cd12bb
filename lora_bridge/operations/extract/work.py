"""The passes over the two checkpoints, shared out among threads and ranks."""

from __future__ import annotations

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

from ...adapter.piece import Piece
from ...algebra.layout import Layout
from ...algebra.lora import Lora
from ...architectures.site import EMBEDDINGS, Site
from ...common import arrays
from ...common.arrays import Array, bytes_of
from ...common.errors import FindingKind, LoraBridgeError
from ...common.lazy import torch
from ...common.ranks import Ranks
from ...storage.files import write_at
from ...storage.tasks import Progress, Task, run_all, usable_cores
from ...weights.fine_tune import FineTune, WholeTensor
from ...weights.low_rank import BATCH_ELEMENTS, Goal, Measure, approximate

T = TypeVar("T")
R = TypeVar("R")

_WORKERS_BYTES = 2**32
_BYTES_FOR_AN_ELEMENT = 16  # both sides in float32, and their copies


class Work:
    """Every rank must make each call. Making it reads nothing."""

    def __init__(self, fine_tune: FineTune, ranks: Ranks, jobs: int | None, device: torch.device) -> None:
        self._fine_tune, self._ranks, self._device = fine_tune, ranks, device
        sizes = (site.inputs * site.outputs.rows for site in fine_tune.sites if site.role not in EMBEDDINGS)
        affordable = _WORKERS_BYTES // (_BYTES_FOR_AN_ELEMENT * max([BATCH_ELEMENTS, *sizes]))
        # If torch has threads of its own, they already fill the cores.
        self._threads = jobs or max(min(usable_cores() // torch.get_num_threads(), affordable), 1)

    def survey(self) -> tuple[dict[Site, set[str]], list[str]]:
        """The parts of each site that have changed, and the names of the other tensors that have."""
        fine_tune = self._fine_tune
        parts = self._map(_in_one_step(fine_tune.changed_parts), fine_tune.sites)
        is_changed = self._map(_in_one_step(WholeTensor.is_changed), list(fine_tune.others.values()))
        return (
            {site: found for site, found in zip(fine_tune.sites, parts, strict=True) if found},
            [name for name, found in zip(fine_tune.others, is_changed, strict=True) if found],
        )

    def approximate(
        self, pairs: Sequence[tuple[Site, Layout]], goal: Goal, progress: Progress | None
    ) -> tuple[dict[Site, list[Piece]], list[Measure]]:
        """Only the first rank gets the pieces."""
        ranks, spill, readers = self._ranks, _Spill(), dict[int, tuple[int, Callable[[range], Lora]]]()

        def one(number: int) -> Generator[int, None, list[Measure]]:
            lora, measures = yield from approximate(self._fine_tune, *pairs[number], goal, self._device)
            readers[number] = lora.rank, spill.hold(lora)
            return measures

        sizes = [site.batch * rows.rows * site.inputs for site, rows in pairs]
        measures = self._map(one, range(len(pairs)), sum(sizes[ranks.index :: len(ranks.members)]), progress)
        pieces: dict[Site, list[Piece]] = {}
        for number, (site, rows) in enumerate(pairs):
            if owner := number % len(ranks.members):
                own = readers[number][1](range(site.batch)) if owner == ranks.index else None
                lora = ranks.broadcast_object(own, ranks.members[owner])
                if lora and ranks.index == 0:
                    readers[number] = lora.rank, spill.hold(lora)
            if ranks.index == 0:
                (rank, read), name = readers[number], site.name(site.leaves(rows)[0])
                piece = Piece(name, rows, rank, 1.0, goal.dtype, read, "stacked" if site.experts else "plain", name)
                pieces.setdefault(site, []).append(piece)
        return pieces, [measure for found in measures for measure in found]

    def measure(self, whole: Mapping[str, WholeTensor], left_out: Mapping[str, WholeTensor]) -> list[Measure]:
        """Of the tensors that get no pair."""
        tensors, measures = {**whole, **left_out}, []
        totals = self._map(_in_one_step(WholeTensor.squared_change), list(tensors.values()))
        for name, total in zip(tensors, totals, strict=True):
            if not math.isfinite(total):
                advice = "Training diverged or overflowed: use an earlier checkpoint."
                raise LoraBridgeError(f"{name} holds NaN or infinity", advice, kind=FindingKind.NOT_FINITE)
            lost = total * (name in left_out)
            measures += [Measure(name, None, total, lost, lost, 0.0, float(name in left_out))] if total else []
        return measures

    def _map(
        self,
        steps: Callable[[T], Generator[int, None, R]],
        items: Sequence[T],
        total: int = 0,
        progress: Progress | None = None,
    ) -> list[R]:
        """Every rank gets every result."""
        results: dict[int, R] = {}

        def task(number: int) -> Task:
            results[number] = yield from steps(items[number])

        def share() -> dict[int, R]:
            numbers = range(self._ranks.index, len(items), len(self._ranks.members))
            run_all(map(task, numbers), total, progress, self._threads)
            return results

        joined = {number: result for found in self._ranks.together(share) for number, result in found.items()}
        return [joined[number] for number in range(len(items))]


def _in_one_step(function: Callable[[T], R]) -> Callable[[T], Generator[int, None, R]]:
    def steps(item: T) -> Generator[int, None, R]:
        yield 0
        return function(item)

    return steps


class _Spill:
    """Factors in a temporary file. A plan needs every rank before it writes a value, and they may not fit in memory."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._end, self._lock = 0, threading.Lock()

    def hold(self, lora: Lora) -> Callable[[range], Lora]:
        """Returns what reads a run of its experts again."""
        a, b = self._hold(lora.a), self._hold(lora.b)
        return lambda experts: Lora(a(experts), b(experts), 1.0)

    def _hold(self, factor: Array) -> Callable[[range], Array]:
        shape, dtype, size = factor.shape[1:], arrays.dtype_of(factor), factor.nbytes // len(factor)
        with self._lock:
            start, self._end = self._end, self._end + factor.nbytes
        write_at(self._descriptor, bytes_of(factor), start)

        def read(experts: range) -> Array:
            values: Array = arrays.new((len(experts), *shape), dtype)
            for index, expert in enumerate(experts):
                os.preadv(self._descriptor, [bytes_of(values[index])], start + expert * size)
            return values

        return read
