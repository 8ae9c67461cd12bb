"""Bytes between files and tensors. `pread` keeps resident memory to what is asked for, which a memory map does not."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..common.arrays import new_tensor
from ..common.errors import FileError, LoraBridgeError
from ..common.lazy import torch
from .buckets import url_of
from .ranges import FileChanged, RemoteFile, Run

_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_BYTES = 1024


class SourceFile:
    """A file that must stay as it was when first seen, here or in remote storage. It is open only during a read."""

    def __init__(self, path: Path) -> None:
        self.path, self._remote = path, None
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{path} is not a regular file")
        self.size, self._identity = status.st_size, _identity(status)
        self.saved_at: float | None = status.st_mtime
        if url := url_of(path):
            if (remote := url.status()) is None:
                raise _changed(path)
            self.size, self.saved_at, self._remote = remote.size, remote.saved_at, RemoteFile(url, remote)
        if len(_LFS_POINTER) < self.size < _LFS_POINTER_BYTES and self.bytes_at(0, len(_LFS_POINTER)) == _LFS_POINTER:
            raise FileError(f"{path} is a Git LFS pointer, and not the file itself", "Run git lfs pull.")

    @property
    def is_local(self) -> bool:
        """Whether it can be opened."""
        return self._remote is None

    @contextmanager
    def open(self) -> Iterator[int]:
        """The descriptor of a local file. Raises afterwards if that has changed."""
        assert self.is_local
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

    def fill(self, *runs: Run) -> None:
        """Fill each buffer from its offset on."""
        if any(offset + len(buffer) > self.size for buffer, offset in runs):
            raise FileError(f"{self.path} is truncated", "Copy or save it again.")
        if self._remote:
            try:
                self._remote.fill(runs)
            except FileChanged:
                raise _changed(self.path) from None
            return
        with self.open() as descriptor:
            for buffer, offset in runs:
                done = 0
                while done < len(buffer):  # one call moves at most 2 GB
                    more = os.preadv(descriptor, [buffer[done:]], offset + done)
                    if not more:
                        raise _changed(self.path)
                    done += more

    def bytes_at(self, offset: int, length: int) -> bytearray:
        """A run of its bytes."""
        data = bytearray(length)
        self.fill((memoryview(data), offset))
        return data

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """For a library that reads it."""
        if self._remote:
            yield io.BufferedReader(_RemoteStream(self))
            return
        with self.open() as descriptor, open(descriptor, "rb", closefd=False) as stream:
            yield stream


class _RemoteStream(io.RawIOBase):
    """A file with a position."""

    def __init__(self, file: SourceFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("a position before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._file.size - self._position, 0)]
        self._file.fill((view, min(self._position, self._file.size)))
        self._position += len(view)
        return len(view)


def have_same_bytes(one: Path, other: Path) -> bool:
    """Whether two files are equal."""
    first, second, step = SourceFile(one), SourceFile(other), 2**22
    runs = ((start, min(step, first.size - start)) for start in range(0, first.size, step))
    return first.size == second.size and all(first.bytes_at(*run) == second.bytes_at(*run) for run in runs)


@contextmanager
def unchanged(*paths: Path) -> Iterator[None]:
    """Raise if a file is replaced, edited, made or removed during the body.

    A config that is the same before and after its weights are opened is theirs, though a writer may be at work.
    """

    def identity(path: Path) -> object:
        try:
            return url.status() if (url := url_of(path)) else _identity(path.stat())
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
    return FileError(f"{path} changed while it was read", "Wait for its writer to end, and try again.")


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
