"""Writing safetensors files block by block: headers first, then each block's values at their offsets."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import TypeVar

from ..base import dtypes, limits
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from .raw import bytes_of, write_at
from .tensors import Info

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[int, int], None]  # bytes done, and bytes in all

WORKERS = 2  # one reads and transposes while the other writes; each holds one block


@dataclass(frozen=True, eq=False)
class Stack:
    """Tensors of one shape that are computed as one and lie side by side in a file, such as a layer's experts."""

    file: str
    names: Sequence[str]
    info: Info
    layer: tuple[int, int] | None = None  # torch_dist only: its index on a leading axis, and that axis's length

    @property
    def nbytes(self) -> int:
        return len(self.names) * self.info.nbytes


@dataclass(frozen=True)
class Block:
    """`compute` yields one tensor per stack, in any shape whose row-major order is the stack's."""

    stacks: Sequence[Stack]
    compute: Callable[[], Iterable[torch.Tensor]]

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self.stacks)

    def values(self) -> Iterator[tuple[Stack, torch.Tensor]]:
        for stack, tensor in zip(self.stacks, self.compute(), strict=True):
            if dtypes.name_of(tensor.dtype) != stack.info.dtype or tensor.nbytes != stack.nbytes:
                raise AssertionError(f"{stack.names[0]} was planned as {stack.info}, but is {tensor.shape}")
            yield stack, tensor


def run_all(
    work: Callable[[T], R], items: Sequence[T], size: Callable[[T], int] = lambda _: 1, progress: Progress | None = None
) -> list[R]:
    """Do the work on a few threads. The first failure, or Ctrl-C, cancels what has not begun."""
    total, done, results = sum(map(size, items)), 0, []
    pool = ThreadPoolExecutor(WORKERS)
    try:
        for item, result in zip(items, pool.map(work, items), strict=True):
            results.append(result)
            done += size(item)
            if progress:
                progress(done, total)
    finally:
        pool.shutdown(cancel_futures=True)
    return results


@contextmanager
def writing(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_safetensors(
    folder: Path, files: Mapping[str, Mapping[str, str]], blocks: Sequence[Block], progress: Progress | None
) -> None:
    """`files` gives each file's metadata."""
    by_file = defaultdict(list)
    for block in blocks:
        for stack in block.stacks:
            by_file[stack.file].append(stack)
    offsets: dict[Stack, int] = {}
    for name, metadata in files.items():
        header, placed = _lay_out(by_file[name], metadata)
        (folder / name).write_bytes(header)
        offsets |= {stack: len(header) + offset for stack, offset in placed.items()}

    def write(block: Block) -> None:
        for stack, tensor in block.values():
            with writing(folder / stack.file) as descriptor:
                write_at(descriptor, bytes_of(tensor), offsets[stack])

    run_all(write, blocks, lambda block: block.nbytes, progress)


def _lay_out(stacks: Sequence[Stack], metadata: Mapping[str, str]) -> tuple[bytes, dict[Stack, int]]:
    entries, offsets, position = [f'"__metadata__":{json.dumps(dict(metadata), sort_keys=True)}'], {}, 0
    # Wider dtypes go first, which keeps every tensor aligned.
    for stack in sorted(stacks, key=lambda stack: -dtypes.BYTES[stack.info.dtype]):
        offsets[stack], size = position, stack.info.nbytes
        kind = f'"dtype":"{dtypes.CODE[stack.info.dtype]}","shape":[{",".join(map(str, stack.info.shape))}]'
        for name in stack.names:
            entries.append(f'{encode_basestring_ascii(name)}:{{{kind},"data_offsets":[{position},{position + size}]}}')
            position += size
    text = f"{{{','.join(entries)}}}".encode()
    if len(text) > limits.HEADER_BYTES - 8:
        raise LoraBridgeError(
            f"{len(entries):,} tensors need a larger header than safetensors allows", "Write shards, with --ep or --pp."
        )
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
