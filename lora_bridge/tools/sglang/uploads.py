"""The body of SGLang's route for tensors: JSON, with a pickle in base64 for each of its ranks."""

from __future__ import annotations

import base64
import hashlib
import json
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from ...common.arrays import bytes_of
from ...common.lazy import torch
from ...pairs.outputs import once_if_shared
from ...servers.connection import Body

_CHUNK_BYTES = 3 * 2**18  # a multiple of 3, so that the chunks' base64 can be joined


def body_of(fields: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], ranks: int) -> Body:
    """Each rank checks every tensor against its SHA-256."""
    compact = {key: _compact(tensor) for key, tensor in tensors.items()}
    checksums = {key: _sha256(tensor) for key, tensor in compact.items()}
    payload = memoryview(pickle.dumps(compact))
    start = f'{json.dumps({**fields, "expected_checksums": checksums})[:-1]}, "serialized_named_tensors": ['.encode()

    def chunks() -> Iterator[bytes]:
        yield start
        for rank in range(ranks):
            yield b',"' if rank else b' "'
            for offset in range(0, len(payload), _CHUNK_BYTES):
                yield base64.b64encode(payload[offset : offset + _CHUNK_BYTES])
            yield b'"'
        yield b"]}"

    encoded = 4 * -(-len(payload) // 3)
    return Body(len(start) + ranks * (encoded + 3) + 2, chunks(), "application/json")


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A pickle holds a tensor's whole storage and its strides, so a factor that all experts share goes once."""
    once = once_if_shared(tensor)
    if not (once.is_cpu and once.is_contiguous() and once.untyped_storage().nbytes() == once.nbytes):
        once = torch.empty(once.shape, dtype=once.dtype, device="cpu").copy_(once)
    return once.expand(tensor.shape)


def _sha256(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256()
    for part in tensor if tensor.ndim == 3 else [tensor]:
        digest.update(bytes_of(part))
    return digest.hexdigest()
