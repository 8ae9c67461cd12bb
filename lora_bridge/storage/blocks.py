"""The one plan of output tensors, and writing it. Names and shapes are known first, and values come a block at a time.

Adapters, merged checkpoints and weight streams are all planned as blocks.
"""

from __future__ import annotations

import errno
import math
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..common import dtypes
from ..common.arrays import Array, as_torch, bytes_of, dtype_of, runs_of_bytes
from ..common.lazy import torch
from .files import SourceFile, empty, write_at
from .tasks import Progress, Task, run_all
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


_COPY_BYTES = 2**24
_CANNOT_COPY = (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)


def write_blocks(
    folder: Path, offsets: Mapping[Stack, int], blocks: Sequence[Block], progress: Progress | None, threads: int = 2
) -> None:
    """The files must exist. A stack that has no offset is another writer's, and is passed over."""

    def write(block: Block) -> Task:
        if block.source and block.stacks[0] in offsets:
            stack = block.stacks[0]
            if (yield from _copy_in_kernel(*block.source, folder / stack.file, offsets[stack], stack.nbytes)):
                return
        for stack, start, values in block.bands():
            if stack in offsets:
                with writing(folder / stack.file) as descriptor:
                    offset = offsets[stack] + start * dtypes.BYTES[stack.info.dtype]
                    for data in runs_of_bytes(values):
                        write_at(descriptor, data, offset)
                        offset += len(data)
            yield values.nbytes

    run_all(map(write, blocks), sum(block.nbytes for block in blocks), progress, threads=threads)


def copy_of(source: SourceFile, offset: int, stack: Stack) -> Block:
    """A block that takes the stack's bytes from a file as they are, a few megabytes at a time."""
    size = dtypes.BYTES[stack.info.dtype]

    def compute() -> Iterator[Band]:
        for start in range(0, stack.elements or 1, _COPY_BYTES // size):
            values = empty([min(_COPY_BYTES // size, stack.elements - start)], stack.info.dtype)
            source.fill((bytes_of(values), offset + start * size))
            yield Band(stack, start, values)

    return Block([stack], compute, (source, offset))


def whole_file(source: SourceFile, name: str) -> Block:
    """A block that makes the file of this name a copy of the source."""
    return copy_of(source, 0, Stack([name], Info("uint8", (source.size,)), name))


def _copy_in_kernel(source: SourceFile, start: int, target: Path, offset: int, size: int) -> Generator[int, None, bool]:
    """A file system that can will share the blocks. Returns False if the kernel does not copy between these files."""
    done = 0
    while done < size and source.is_local and hasattr(os, "copy_file_range"):
        with source.open() as reading, writing(target) as descriptor:
            try:
                count = os.copy_file_range(
                    reading, descriptor, min(_COPY_BYTES, size - done), start + done, offset + done
                )
            except OSError as error:
                if error.errno not in _CANNOT_COPY:
                    raise
                count = 0
        if not count:
            break
        done += count
        yield count
    return done == size


@contextmanager
def writing(path: Path) -> Iterator[int]:
    """A descriptor of a file that exists. Making it again here would hide that it was removed."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def copy_file(source: Path, folder: Path, name: str) -> None:
    """Fill a file of the folder, which must exist, with the source's bytes."""
    block = whole_file(SourceFile(source), name)
    write_blocks(folder, {block.stacks[0]: 0}, [block], None, threads=1)
