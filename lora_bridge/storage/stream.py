"""Writing safetensors files block by block: headers first, then each block's values at their offsets."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from pathlib import Path

from ..base import dtypes, limits
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from .raw import bytes_of, write_at
from .staging import Stage
from .tasks import Progress, Task, run_all
from .tensors import Info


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


@contextmanager
def writing(path: Path) -> Iterator[int]:
    """A descriptor of a file that the stage has made. Making it again here would hide that it was removed."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_safetensors(
    stage: Stage, files: Mapping[str, Mapping[str, str]], blocks: Sequence[Block], progress: Progress | None
) -> None:
    """`files` gives each file's metadata."""
    by_file = defaultdict(list)
    for block in blocks:
        for stack in block.stacks:
            by_file[stack.file].append(stack)
    offsets: dict[Stack, int] = {}
    for name, metadata in files.items():
        header, placed = _lay_out(by_file[name], metadata)
        stage.create(name, header)
        offsets |= {stack: len(header) + offset for stack, offset in placed.items()}

    def write(block: Block) -> Task:
        for stack, tensor in block.values():
            with writing(stage.folder / stack.file) as descriptor:
                write_at(descriptor, bytes_of(tensor), offsets[stack])
            yield stack.nbytes

    run_all(map(write, blocks), sum(block.nbytes for block in blocks), progress)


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
    if len(text) > limits.HEADER_BYTES - 8 or len(entries) >= limits.TENSORS:
        raise LoraBridgeError(
            f"{len(entries):,} tensors need a larger header than safetensors allows", "Write shards, with --ep or --pp."
        )
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
