"""bitsandbytes' NF4, FP4 and 8-bit weights, on which QLoRA trains.

They are only decoded. An update is far finer than their codes, and bitsandbytes quantises a plain model as it loads.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

import msgspec

from ...common import dtypes
from ...common.arrays import bytes_of
from ...common.errors import BaseModelError, LoraBridgeError
from ...common.lazy import torch
from ...storage.tensors import Tensors

_STATE = ".quant_state.bitsandbytes__"
_Size = Annotated[int, msgspec.Meta(gt=0)]


class DecodedWeight(Protocol):
    """A quantised weight that is read as plain values."""

    @property
    def keys(self) -> Sequence[str]:
        """Those of its tensors, the codes first."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the plain weight."""

    def read(self, tensors: Tensors, rows: range) -> torch.Tensor:
        """A run of its first axis."""


class _State(msgspec.Struct, frozen=True):
    """The JSON that lies beside a 4-bit weight, as a tensor of bytes."""

    blocksize: _Size
    dtype: Literal["float32", "bfloat16", "float16"]
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(min_length=2)]
    nested_blocksize: _Size | None = None
    nested_offset: float = 0.0


@dataclass(frozen=True)
class _FourBit:
    """Two codes to a byte, the first in its high bits. Each block of the flat weight has a scale."""

    keys: Sequence[str]
    state: _State

    @property
    def shape(self) -> tuple[int, ...]:
        return self.state.shape

    def read(self, tensors: Tensors, rows: range) -> torch.Tensor:
        key, size, width = self.keys[0], self.state.blocksize, math.prod(self.shape[1:])
        start, stop = rows.start * width, rows.stop * width
        blocks = range(start // size, -(-stop // size))
        per_entry = 2 * dtypes.BYTES[tensors.infos[key].dtype]  # FSDP has the bytes held as a float dtype
        entries = range(
            blocks.start * size // per_entry, min(blocks.stop * size // per_entry, tensors.infos[key].shape[0])
        )
        packed = tensors.read(key, entries).flatten().view(torch.uint8).int()
        codes = torch.stack([packed >> 4, packed & 15], 1).flatten()
        codes = torch.nn.functional.pad(codes, (0, len(blocks) * size - len(codes)))
        values = tensors.read(f"{key}.quant_map").float().index_select(0, codes).view(-1, size)
        values = values.mul_(self._scales(tensors, blocks)[:, None]).flatten()[start % size :][: stop - start]
        return values.view(len(rows), *self.shape[1:]).to(dtypes.to_torch(self.state.dtype))

    def _scales(self, tensors: Tensors, blocks: range) -> torch.Tensor:
        key, nested = self.keys[0], self.state.nested_blocksize
        scales = tensors.read(f"{key}.absmax", blocks)
        if nested is None:
            return scales.float()
        outer = tensors.read(f"{key}.nested_absmax").float()[torch.arange(blocks.start, blocks.stop) // nested]
        return tensors.read(f"{key}.nested_quant_map").float()[scales.long()] * outer + self.state.nested_offset


@dataclass(frozen=True)
class _EightBit:
    """Each row's largest value has the code 127."""

    keys: Sequence[str]
    shape: tuple[int, ...]

    def read(self, tensors: Tensors, rows: range) -> torch.Tensor:
        return tensors.read(self.keys[0], rows) * tensors.read(self.keys[1], rows).float()[:, None] * (1 / 127)


def find_bitsandbytes(tensors: Tensors) -> dict[str, DecodedWeight]:
    """By the key that each has in a plain model, which is that of its codes too."""
    found: dict[str, DecodedWeight] = {}
    for key in tensors.infos:
        if _STATE in key:
            weight = key.partition(_STATE)[0]
            found[weight] = _four_bit(tensors, weight, key)
        elif key.endswith(".SCB"):
            module = key.removesuffix(".SCB")
            found[f"{module}.weight"] = _eight_bit(tensors, module)
    return found


def _four_bit(tensors: Tensors, key: str, state_key: str) -> _FourBit:
    try:
        state = msgspec.json.decode(bytes_of(tensors.read(state_key)), type=_State)
    except (msgspec.DecodeError, UnicodeError):
        raise _damaged(state_key) from None
    elements = math.prod(state.shape)
    blocks = -(-elements // state.blocksize)
    shapes = {f"{key}.absmax": (blocks,), f"{key}.quant_map": (16,)}
    if state.nested_blocksize:
        shapes |= {f"{key}.nested_absmax": (-(-blocks // state.nested_blocksize),), f"{key}.nested_quant_map": (256,)}
    _require_shapes(tensors, shapes)
    codes = tensors.infos.get(key)
    if codes is None or codes.shape[1:] != (1,) or codes.nbytes != (elements + 1) // 2 or state.blocksize % 16:
        raise _damaged(key)
    return _FourBit((key, *shapes, state_key), state)


def _eight_bit(tensors: Tensors, module: str) -> _EightBit:
    key, scales, order = (f"{module}.{name}" for name in ("weight", "SCB", "weight_format"))
    codes = tensors.infos.get(key)
    if codes is None or codes.dtype != "int8" or len(codes.shape) != 2:
        raise _damaged(key)
    _require_shapes(tensors, {scales: codes.shape[:1]})
    if order in tensors.infos and tensors.read(order).any():
        problem = f"the base's {key} has its codes in the order of one GPU's tiles, which cannot be decoded"
        raise BaseModelError(problem, "Quantise and save the base again, with a newer bitsandbytes.")
    return _EightBit((key, scales, *[order] * (order in tensors.infos)), codes.shape)


def _require_shapes(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for key, shape in shapes.items():
        if key not in tensors.infos or tensors.infos[key].shape != shape:
            raise _damaged(key)


def _damaged(key: str) -> LoraBridgeError:
    return BaseModelError(f"the base's {key} is missing, or is not as bitsandbytes saves it", "Save the base again.")
