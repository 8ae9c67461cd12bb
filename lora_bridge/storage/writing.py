"""Writing blocks into files whose layout is known, each band at its own offset."""

from __future__ import annotations

import errno
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..common import dtypes
from ..common.arrays import bytes_of
from .blocks import Band, Block, Stack
from .raw import SourceFile, empty, write_at
from .tasks import Progress, Task, run_all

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
                    write_at(descriptor, bytes_of(values), offsets[stack] + start * dtypes.BYTES[stack.info.dtype])
            yield values.nbytes

    run_all(map(write, blocks), sum(block.nbytes for block in blocks), progress, threads=threads)


def copy_of(source: SourceFile, offset: int, stack: Stack) -> Block:
    """A block that takes the stack's bytes from a file as they are, a few megabytes at a time."""
    size = dtypes.BYTES[stack.info.dtype]

    def compute() -> Iterator[Band]:
        for start in range(0, stack.elements or 1, _COPY_BYTES // size):
            values = empty([min(_COPY_BYTES // size, stack.elements - start)], stack.info.dtype)
            with source.open() as descriptor:
                source.read_into(descriptor, bytes_of(values), offset + start * size)
            yield Band(stack, start, values)

    return Block([stack], compute, (source, offset))


def _copy_in_kernel(source: SourceFile, start: int, target: Path, offset: int, size: int) -> Generator[int, None, bool]:
    """A file system that can will share the blocks. Returns False if the kernel does not copy between these files."""
    done = 0
    while done < size and hasattr(os, "copy_file_range"):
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
