"""Safetensors files: read from the header alone until values are asked for, and written with all headers first."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Annotated

import msgspec

from ..common import arrays, dtypes, limits
from ..common.arrays import Array, bytes_of
from ..common.errors import FileError, LimitError, LoraBridgeError
from ..common.lazy import torch
from ..common.messages import option
from .blocks import Block, Stack, write_blocks
from .documents import split_entries
from .files import SourceFile, empty
from .staging import Stage
from .tasks import Progress
from .tensors import Info

_DTYPES = {code: name for name, code in dtypes.CODE.items()}


class _HeaderEntry(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """One tensor's entry in a header. Another field might change what its bytes mean, and a merge would copy it."""

    dtype: str
    shape: Annotated[
        tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**40)], ...], msgspec.Meta(max_length=limits.DIMENSIONS)
    ]
    data_offsets: tuple[int, int]


class Header:
    """The checked header of `size` bytes of safetensors. `bytes_at` reads them, given an offset and a length."""

    def __init__(self, name: object, size: int, bytes_at: Callable[[int, int], bytearray]) -> None:
        self._name, self._size, self._bytes_at = name, size, bytes_at
        self.infos: dict[str, Info] = {}
        self.offsets: dict[str, int] = {}
        header, self.data_start = self._header()
        try:
            metadata = msgspec.json.decode(header.pop("__metadata__", b"null"), type=dict[str, str] | None)
        except (msgspec.DecodeError, UnicodeError):
            raise self._damaged("its metadata is not a table of strings") from None
        self.metadata: dict[str, str] = metadata or {}
        self._index(header)

    def _header(self) -> tuple[dict[str, msgspec.Raw], int]:
        start = self._bytes_at(0, min(self._size, 8))
        length = int.from_bytes(start, "little")
        if length > limits.HEADER_BYTES:
            raise self._damaged(f"its header claims {length:,} bytes, above the limit of {limits.HEADER_BYTES:,}")
        if 8 + length > self._size:
            raise self._damaged("it is truncated within its header")
        return split_entries(self._bytes_at(8, length), f"the header of {self._name}", fields=3), 8 + length

    def _index(self, header: dict[str, msgspec.Raw]) -> None:
        kinds: dict[tuple[str, tuple[int, ...]], tuple[Info, int]] = {}  # thousands of experts have a handful of shapes
        spans, decode = [], msgspec.json.Decoder(_HeaderEntry).decode
        for key, text in header.items():
            try:
                entry = decode(text)
                kind = entry.dtype, entry.shape
                info, size = kinds.get(kind) or kinds.setdefault(kind, _describe(entry))
                begin, end = entry.data_offsets
                valid = end - begin == size
            except (KeyError, msgspec.DecodeError, UnicodeError, RecursionError):
                valid = False
            if not valid:
                raise self._damaged(f"the header's entry for {key} is malformed, or has an unknown dtype")
            self.infos[key], self.offsets[key] = info, self.data_start + begin
            spans.append((begin, end, key))
        position, available = 0, self._size - self.data_start
        for begin, end, key in sorted(spans):
            if begin != position:
                raise self._damaged(f"{key} overlaps another tensor or follows a gap")
            if end > available:
                raise self._damaged(f"it is truncated: {key} ends {end - available:,} bytes past the end of the file")
            position = end
        if position != available:
            raise self._damaged(f"{available - position:,} bytes follow its last tensor")

    def _damaged(self, why: str) -> LoraBridgeError:
        return FileError(f"{self._name} is not a whole safetensors file: {why}", "Copy or save it again.")


class SafetensorsFile(Header):
    """A file whose header has been checked. It is a `Tensors`."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, SourceFile(path)
        super().__init__(path, self.file.size, self.file.bytes_at)

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        info = self.infos[keys[0]]
        result = empty((len(keys), *info.shape), info.dtype)
        self.fill(bytes_of(result), keys)
        return result

    def arrays(self, keys: Sequence[str], rows: range | None = None) -> Array:
        """As `stack` and `read`, in numpy."""
        dtype, shape = self.infos[keys[0]]
        result: Array = arrays.new((len(keys), *(shape if rows is None else (len(rows), *shape[1:]))), dtype)
        if rows is None:
            self.fill(bytes_of(result), keys)
        else:
            self._fill_rows(bytes_of(result), keys[0], rows)
        return result

    def fill(self, buffer: memoryview, keys: Sequence[str]) -> None:
        """Read tensors of one size one after the other, with one call for each run that is adjacent in the file."""
        size, offsets, first = self.infos[keys[0]].nbytes, [self.offsets[key] for key in keys], 0
        runs = []
        for end in range(1, len(keys) + 1):
            if end == len(keys) or offsets[end] != offsets[end - 1] + size:
                runs.append((buffer[first * size : end * size], offsets[first]))
                first = end
        self.file.fill(*runs)

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        if rows is None:
            return self.stack([key])[0]
        dtype, shape = self.infos[key]
        result = empty((len(rows), *shape[1:]), dtype)
        self._fill_rows(bytes_of(result), key, rows)
        return result

    def _fill_rows(self, buffer: memoryview, key: str, rows: range) -> None:
        dtype, shape = self.infos[key]
        self.file.fill((buffer, self.offsets[key] + rows.start * Info(dtype, shape[1:]).nbytes))


def _describe(entry: _HeaderEntry) -> tuple[Info, int]:
    info = Info(_DTYPES[entry.dtype], entry.shape)
    return info, info.nbytes


def write_safetensors(
    stage: Stage, files: Mapping[str, Mapping[str, str]], blocks: Sequence[Block], progress: Progress | None
) -> None:
    """Write the blocks into `files`, which has each one's metadata. Output past our limits on input is refused."""
    by_file = defaultdict(list)
    for block in blocks:
        for stack in block.stacks:
            by_file[stack.file].append(stack)
    tensors = sum(len(stack.names) for stacks in by_file.values() for stack in stacks)
    if tensors > limits.TENSORS_IN_ALL:
        problem = f"{tensors:,} tensors are more than the limit of {limits.TENSORS_IN_ALL:,}"
        raise LimitError(problem, f"Choose a smaller {option('etp')}.")
    offsets: dict[Stack, int] = {}
    for name, metadata in files.items():
        header, placed = lay_out(by_file[name], metadata)
        stage.create(name, header)
        offsets |= {stack: len(header) + offset for stack, offset in placed.items()}
    write_blocks(stage.folder, offsets, blocks, progress)


def lay_out(stacks: Sequence[Stack], metadata: Mapping[str, str]) -> tuple[bytes, dict[Stack, int]]:
    """A file's header, and how far after it each stack starts."""
    entries, offsets, position = [f'"__metadata__":{json.dumps(dict(metadata), sort_keys=True)}'], {}, 0
    # Wider dtypes go first, which keeps every tensor aligned.
    for stack in sorted(stacks, key=lambda stack: -dtypes.BYTES[stack.info.dtype]):
        offsets[stack], size = position, stack.info.nbytes
        kind = f'"dtype":"{dtypes.CODE[stack.info.dtype]}","shape":[{",".join(map(str, stack.info.shape))}]'
        for name in stack.names:
            entries.append(f'{encode_basestring_ascii(name)}:{{{kind},"data_offsets":[{position},{position + size}]}}')
            position += size
    text = f"{{{','.join(entries)}}}".encode()
    if len(text) > limits.HEADER_BYTES - 8 or len(entries) >= limits.TENSORS:
        raise LimitError(
            f"{len(entries):,} tensors need a larger header than safetensors allows",
            f"Write shards, with {option('ep')} or {option('pp')}.",
        )
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
