"""Writing blocks into files whose layout is known, each band at its own offset."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..common import dtypes
from .blocks import Band, Block, Stack
from .raw import SourceFile, bytes_of, empty, write_at
from .tasks import Progress, Task, run_all

_COPY_BYTES = 2**24


def write_blocks(
    folder: Path, offsets: Mapping[Stack, int], blocks: Sequence[Block], progress: Progress | None
) -> None:
    """The files must exist. A stack that has no offset is another writer's, and is passed over."""

    def write(block: Block) -> Task:
        for stack, start, values in block.bands():
            if stack in offsets:
                with writing(folder / stack.file) as descriptor:
                    write_at(descriptor, bytes_of(values), offsets[stack] + start * dtypes.BYTES[stack.info.dtype])
            yield values.nbytes

    run_all(map(write, blocks), sum(block.nbytes for block in blocks), progress)


def copy_of(source: SourceFile, offset: int, stack: Stack) -> Block:
    """A block that takes the stack's bytes from a file as they are, a few megabytes at a time."""
    size = dtypes.BYTES[stack.info.dtype]

    def compute() -> Iterator[Band]:
        for start in range(0, stack.elements or 1, _COPY_BYTES // size):
            values = empty([min(_COPY_BYTES // size, stack.elements - start)], stack.info.dtype)
            with source.open() as descriptor:
                source.read_into(descriptor, bytes_of(values), offset + start * size)
            yield Band(stack, start, values)

    return Block([stack], compute)


@contextmanager
def writing(path: Path) -> Iterator[int]:
    """A descriptor of a file that exists. Making it again here would hide that it was removed."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
