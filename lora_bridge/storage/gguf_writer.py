"""Writing a GGUF file: the `gguf` package makes the header, and each block's values go to their offsets."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from .blocks import Block, Stack
from .staging import Stage
from .tasks import Progress
from .writing import write_blocks

GGML_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
ARCHITECTURE = "general.architecture"

Metadata = Mapping[str, str | float]


def write_gguf(stage: Stage, name: str, metadata: Metadata, blocks: Sequence[Block], progress: Progress | None) -> None:
    """Write the blocks, whose stacks each have one tensor. `metadata` must give the architecture."""
    offsets = _write_header(stage.create(name), metadata, [stack for block in blocks for stack in block.stacks])
    write_blocks(stage.folder, offsets, blocks, progress)


def _write_header(path: Path, metadata: Metadata, stacks: Sequence[Stack]) -> dict[Stack, int]:
    """Also give the file its full size, since the last tensor is padded too. Returns where each stack starts."""
    import gguf
    import numpy

    writer = gguf.GGUFWriter(path, str(metadata[ARCHITECTURE]))
    for key, value in metadata.items():
        if not isinstance(value, str):
            writer.add_float32(key, value)
        elif key != ARCHITECTURE:
            writer.add_string(key, value)
    for stack in stacks:
        (name,), kind = stack.names, gguf.GGMLQuantizationType[GGML_TYPES[stack.info.dtype]]
        writer.add_tensor_info(name, stack.info.shape, numpy.dtype("void"), stack.nbytes, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    offsets, position = {}, writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    for stack in stacks:
        offsets[stack] = position
        position += writer.ggml_pad(stack.nbytes, writer.data_alignment)
    os.truncate(path, position)
    return offsets
