"""Bytes between files and tensors. `pread` keeps resident memory to what is asked for, which a memory map does not."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..common.arrays import new_tensor
from ..common.errors import LoraBridgeError
from ..common.lazy import torch


class SourceFile:
    """A file that must stay as it was when first seen. It is open only during a read."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise LoraBridgeError(f"{path} is not a regular file")
        self.path, self.size, self._identity = path, status.st_size, _identity(status)

    @contextmanager
    def open(self) -> Iterator[int]:
        """A descriptor. Raises afterwards if the file has changed."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise _changed(self.path) from None
        try:
            yield descriptor
            if _identity(os.fstat(descriptor)) != self._identity:
                raise _changed(self.path)
        finally:
            os.close(descriptor)

    def read_into(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        """Fill the buffer from this offset on."""
        done = os.preadv(descriptor, [buffer], offset)
        while done < len(buffer):  # one call moves at most 2 GB
            more = os.preadv(descriptor, [buffer[done:]], offset + done)
            if not more:
                raise _changed(self.path)
            done += more

    def bytes_at(self, offset: int, length: int) -> bytearray:
        """A run of its bytes."""
        data = bytearray(length)
        with self.open() as descriptor:
            self.read_into(descriptor, memoryview(data), offset)
        return data


@contextmanager
def unchanged(*paths: Path) -> Iterator[None]:
    """Raise if a file is replaced, edited, made or removed during the body.

    A config that is the same before and after its weights are opened is theirs, though a writer may be at work.
    """

    def identity(path: Path) -> tuple[int, ...] | None:
        try:
            return _identity(path.stat())
        except OSError:
            return None

    def compare() -> None:
        for path, first in before.items():
            if identity(path) != first:
                raise _changed(path)

    before = {path: identity(path) for path in paths}
    try:
        yield
    except (OSError, LoraBridgeError):
        compare()  # what seemed wrong may be a mix of two saves
        raise
    compare()


def _changed(path: Path) -> LoraBridgeError:
    return LoraBridgeError(f"{path} changed while it was read", "Wait for its writer to end, and try again.")


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def empty(shape: Sequence[int], dtype: str) -> torch.Tensor:
    """A new tensor on the CPU."""
    return new_tensor(shape, dtype)


def write_at(descriptor: int, data: memoryview | bytes | bytearray, offset: int) -> None:
    """Write all of the data at this offset."""
    view, done = memoryview(data), 0
    while done < len(view):
        done += os.pwrite(descriptor, view[done:], offset + done)
