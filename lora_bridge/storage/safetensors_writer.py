"""Writing safetensors files: all headers first, then each block's values at their offsets."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii

from ..common import dtypes, limits
from ..common.spelling import option
from ..errors import LoraBridgeError
from .blocks import Block, Stack
from .staging import Stage
from .tasks import Progress
from .writing import write_blocks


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
        raise LoraBridgeError(problem, f"Choose a smaller {option('etp')}.")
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
        raise LoraBridgeError(
            f"{len(entries):,} tensors need a larger header than safetensors allows",
            f"Write shards, with {option('ep')} or {option('pp')}.",
        )
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
