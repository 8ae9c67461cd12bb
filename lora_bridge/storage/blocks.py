"""The one plan of output tensors. Names and shapes are known first, and values are computed a block at a time.

Adapters, merged checkpoints and weight streams are all planned as blocks.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from ..common.arrays import Array, as_torch, dtype_of
from ..common.lazy import torch
from .raw import SourceFile
from .tensors import Info


class AxisPosition(NamedTuple):
    """A place on a tensor's first axis, and that axis's length."""

    number: int
    length: int


@dataclass(frozen=True, eq=False)
class Stack:
    """Tensors of one shape that are computed as one and lie side by side, such as the As of a layer's experts.

    Attributes:
        names: The tensors' names.
        info: The dtype and shape of each.
        file: The file that they go to, if any.
        entry: Given if this is only one entry of a larger tensor, such as one layer or one expert of it.
    """

    names: Sequence[str]
    info: Info
    file: str = ""
    entry: AxisPosition | None = None

    @property
    def elements(self) -> int:
        """How many elements its tensors have in all."""
        return len(self.names) * math.prod(self.info.shape)

    @property
    def nbytes(self) -> int:
        """The size of all its tensors."""
        return len(self.names) * self.info.nbytes


class Band(NamedTuple):
    """A run of a stack's elements, from number `start` on. `values` has them in row-major order, in any shape."""

    stack: Stack
    start: int
    values: Array


def bands_of(stack: Stack, runs: Iterable[Array]) -> Iterator[Band]:
    """Consecutive runs of a stack's elements, as bands."""
    start = 0
    for values in runs:
        yield Band(stack, start, values)
        start += math.prod(values.shape)


@dataclass(frozen=True)
class Block:
    """Stacks that are computed together. `compute` yields the bands of each in order.

    A block that is just some bytes of a file has that file and their offset as its `source`.
    """

    stacks: Sequence[Stack]
    compute: Callable[[], Iterable[Band]]
    source: tuple[SourceFile, int] | None = None

    @staticmethod
    def of_tensors(stacks: Sequence[Stack], compute: Callable[[], Iterable[Array]]) -> Block:
        """A block whose `compute` yields one tensor for each stack."""
        return Block(stacks, lambda: (Band(stack, 0, values) for stack, values in zip(stacks, compute(), strict=True)))

    @staticmethod
    def joined(blocks: Sequence[Block]) -> Block:
        """A block that computes these in turn."""
        stacks = [stack for block in blocks for stack in block.stacks]
        return Block(stacks, lambda: chain.from_iterable(block.compute() for block in blocks))

    @property
    def nbytes(self) -> int:
        """The size of all its stacks."""
        return sum(stack.nbytes for stack in self.stacks)

    def bands(self) -> Iterator[Band]:
        """Compute it, and hold the values against the plan."""
        done: Counter[Stack] = Counter()
        for band in self.compute():
            stack, count = band.stack, math.prod(band.values.shape)
            fits = band.start == done[stack] and band.start + count <= stack.elements
            if not fits or dtype_of(band.values) != stack.info.dtype:
                raise AssertionError(f"{stack.names[0]} was planned as {stack.info}, but got {band.values.shape}")
            done[stack] += count
            yield band
        for stack in self.stacks:
            if done[stack] != stack.elements:
                raise AssertionError(f"{stack.names[0]} was planned as {stack.info}, but got {done[stack]} elements")

    def tensors(self) -> Iterator[tuple[Stack, torch.Tensor]]:
        """Each stack's values, as soon as they are whole. They are in row-major order, in any shape."""
        unfinished: dict[Stack, torch.Tensor] = {}
        for stack, start, array in self.bands():
            values = as_torch(array)
            if values.numel() == stack.elements:
                yield stack, values
                continue
            if start == 0:
                unfinished[stack] = values.new_empty(stack.elements)
            unfinished[stack][start : start + values.numel()].view(values.shape).copy_(values)
            if start + values.numel() == stack.elements:
                yield stack, unfinished.pop(stack)
