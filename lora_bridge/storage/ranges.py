"""Reading a file in remote storage: only the ranges that are asked for, several at a time, and each of them once."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile

from .buckets import Status, Url
from .tasks import Task, run_all

_BLOCK = 2**16
# In blocks.
_CACHE = 2**16
_REQUEST = 2**7
_GAP = 4  # a request costs more than this many needless blocks do
_READ_AHEAD = 2**10
_AT_ONCE = 2**12

_REQUESTS_AT_ONCE = 8

Run = tuple[memoryview, int]  # a buffer to fill, and the offset in the file to fill it from


class _BlockCache:
    """A ring of blocks in a temporary file that has no name, and so goes with the process however that ends."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked process must not write into its parent's file."""
        vars(self).pop("_descriptor", None)
        self._slots: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._next_slot = 0
        self._lock = threading.Lock()

    @cached_property
    def _descriptor(self) -> int:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slots

    def put(self, key: Hashable, data: memoryview) -> None:
        with self._lock:
            if key not in self._slots:
                slot = self._next_slot
                self._next_slot = (slot + 1) % _CACHE
                self._slots.pop(self._keys.get(slot), None)
                done = 0
                while done < len(data):  # a full disk first shows as a short write
                    done += os.pwrite(self._descriptor, data[done:], slot * _BLOCK + done)
                self._slots[key], self._keys[slot] = slot, key

    def read_into(self, key: Hashable, buffer: memoryview, start: int) -> bool:
        """Fill the buffer from this place in the block on. False if the block is not here."""
        with self._lock:
            slot = self._slots.get(key)
            return slot is not None and os.preadv(self._descriptor, [buffer], slot * _BLOCK + start) > 0


_cache = _BlockCache()
os.register_at_fork(after_in_child=_cache.forget)


class FileChanged(Exception):
    """The storage has another version than the one that was opened."""


class RemoteFile:
    """One version of a file."""

    def __init__(self, url: Url, status: Status) -> None:
        self._url, self._status, self._reading = url, status, threading.Lock()
        self._token = object()  # stands for it in the cache

    def fill(self, runs: Sequence[Run]) -> None:
        """Every run must lie within the file."""
        pieces = [piece for run in runs for piece in _by_block(*run)]
        with self._reading:  # no thread may take a block before its version is confirmed
            for index, (block, buffer, start) in enumerate(pieces):
                while not _cache.read_into((self._token, block), buffer, start):
                    self._download(sorted({block for block, _, _ in pieces[index : index + _AT_ONCE]}))

    def _has(self, block: int) -> bool:
        return (self._token, block) in _cache

    def _download(self, blocks: Sequence[int]) -> None:
        spans: list[range] = []
        for block in (block for block in blocks if not self._has(block)):
            start = spans.pop().start if spans and block - spans[-1].stop <= _GAP else block
            spans.append(range(start, block + 1))
        spans[-1] = range(spans[-1].start, spans[-1].stop + self._blocks_ahead(spans[-1]))
        requests = [span[start : start + _REQUEST] for span in spans for start in range(0, len(span), _REQUEST)]
        try:
            run_all(map(self._request, requests), threads=min(len(requests), _REQUESTS_AT_ONCE))
            if self._url.status() != self._status:
                raise FileChanged
        except BaseException:
            self._token = object()  # some of its blocks may be another version's
            raise

    def _blocks_ahead(self, span: range) -> int:
        """Where reading goes straight on, as many as it has come so far. So at most half is fetched in vain."""
        behind = len(list(takewhile(self._has, range(span.start - 1, span.start - 1 - _READ_AHEAD, -1))))
        ahead = range(span.stop, min(span.stop + behind, -(-self._status.size // _BLOCK)))
        return len(list(takewhile(lambda block: not self._has(block), ahead)))

    def _request(self, blocks: range) -> Task:
        start, stop, file_system = (
            blocks.start * _BLOCK,
            min(blocks.stop * _BLOCK, self._status.size),
            self._url.file_system,
        )
        unbuffered = {} if file_system.async_impl else {"cache_type": "none"}
        with self._url.explaining_failures():
            data = memoryview(file_system.cat_file(str(self._url), start=start, end=stop, **unbuffered))
        if len(data) != stop - start:
            raise FileChanged
        for index, block in enumerate(blocks):
            _cache.put((self._token, block), data[index * _BLOCK : (index + 1) * _BLOCK])
        yield len(data)


def _by_block(buffer: memoryview, offset: int) -> Iterator[tuple[int, memoryview, int]]:
    """Each block that a run touches, the part of the buffer that it fills, and where in the block that starts."""
    while buffer:
        block, start = divmod(offset, _BLOCK)
        yield block, buffer[: _BLOCK - start], start
        buffer, offset = buffer[_BLOCK - start :], offset + _BLOCK - start
