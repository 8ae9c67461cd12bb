"""Moving values, in numpy or in torch alike. Files are read into numpy, so that a plain conversion needs no torch.

numpy has no bfloat16, and holds one as its bits in a uint16. So arithmetic always goes through `as_torch`.
"""

from __future__ import annotations

import math
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar

from . import dtypes
from .lazy import numpy, torch


class Array(Protocol):
    """A numpy array or a torch tensor. It has no arithmetic, so that mypy refuses a product of raw bits."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def ndim(self) -> int:
        """How many axes it has."""

    @property
    def nbytes(self) -> int:
        """The size of its values."""

    def reshape(self, *args: Any, **kwargs: Any) -> Self:
        """The same values in another shape."""

    def swapaxes(self, first: int, second: int, /) -> Self:
        """A view with two axes exchanged."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...

    def __getitem__(self, index: Any, /) -> Self: ...

    def __setitem__(self, index: Any, values: Any, /) -> None: ...


SomeArray = TypeVar("SomeArray", bound=Array)

_TILE_ELEMENTS = 2**17  # a tile stays in the L2 cache
_RUN_BYTES = 2**23
_PADDING = 32
_HUGE_PAGES_FROM = 2**22
_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F80 << 16, "float64": 0x7FF0 << 48}


def is_numpy(values: object) -> bool:
    """Whether it is no torch tensor."""
    return not hasattr(values, "is_cuda")


def dtype_of(values: Any) -> str:
    """By torch's name."""
    return dtypes.name_of(values.dtype) if not is_numpy(values) or values.dtype != "uint16" else "bfloat16"


def new(shape: Sequence[int], dtype: str, zeroed: bool = False) -> Any:
    """A numpy array for a dtype that factors may have."""
    return (numpy.zeros if zeroed else numpy.empty)(shape, "uint16" if dtype == "bfloat16" else dtype)


def new_tensor(shape: Sequence[int], dtype: str, zeroed: bool = False) -> torch.Tensor:
    """On the CPU. A large one is numpy's memory, whose huge pages cost a fraction of torch's to touch."""
    size = math.prod(shape) * dtypes.BYTES.get(dtype, 0)
    if size < _HUGE_PAGES_FROM:
        return (torch.zeros if zeroed else torch.empty)(tuple(shape), dtype=dtypes.to_torch(dtype), device="cpu")
    return torch.from_numpy(new([size], "uint8", zeroed)).view(dtypes.to_torch(dtype)).view(tuple(shape))


def copied(values: SomeArray) -> SomeArray:
    """In new memory, in row-major order."""
    result = new_like(values, values.shape)
    result[...] = values
    return result


def new_like(values: SomeArray, shape: Sequence[int], zeroed: bool = False, dtype: str | None = None) -> SomeArray:
    """Of the same kind and device, and by default of the same dtype."""
    dtype = dtype or dtype_of(values)
    if is_numpy(values):
        result = new(shape, dtype, zeroed)
    elif as_torch(values).is_cpu:
        result = new_tensor(shape, dtype, zeroed)
    else:
        result = (as_torch(values).new_zeros if zeroed else as_torch(values).new_empty)(
            tuple(shape), dtype=dtypes.to_torch(dtype)
        )
    return typing.cast(SomeArray, result)


def as_torch(values: Any) -> torch.Tensor:
    """The same memory."""
    if not is_numpy(values):
        tensor: torch.Tensor = values
        return tensor
    is_bits = values.dtype == "uint16"
    return torch.from_numpy(values.view("int16")).view(torch.bfloat16) if is_bits else torch.from_numpy(values)


def cast(values: Array, dtype: str) -> Array:
    """The values themselves, if they have that dtype."""
    if dtype_of(values) == dtype:
        return values
    tensor = as_torch(values)
    if not tensor.is_contiguous():
        return tensor.to(dtypes.to_torch(dtype))
    return new_like(tensor, tensor.shape, dtype=dtype).copy_(tensor)


def alike(arrays: Sequence[Array]) -> list[Array]:
    """The same values in one kind of array, and in a dtype that holds them all."""
    dtype = dtypes.widest(map(dtype_of, arrays))
    widened = [cast(values, dtype) for values in arrays]
    return widened if all(map(is_numpy, widened)) else list(map(as_torch, widened))


def repeated(values: SomeArray, count: int) -> SomeArray:
    """A view with this many entries on the first axis, which has as many or one."""
    if len(values) == count:
        return values
    either: Any = values
    if is_numpy(values):  # broadcast_to would make it read-only, which torch does not take
        view = numpy.lib.stride_tricks.as_strided(either, (count, *values.shape[1:]), (0, *either.strides[1:]))
    else:
        view = either.expand(count, *values.shape[1:])
    return typing.cast(SomeArray, view)


def concatenated(arrays: Sequence[Any], axis: int) -> Array:
    """Of one kind and dtype."""
    library = numpy if is_numpy(arrays[0]) else torch
    return typing.cast(Array, arrays[0] if len(arrays) == 1 else library.concatenate(list(arrays), axis))


def any_nonzero(values: Any, axes: tuple[int, ...]) -> list[bool]:
    """Along the one axis that is left. A negative zero is zero."""
    if is_numpy(values):
        return [bool(bits) for bits in numpy.bitwise_or.reduce(_bits(values, "uint"), axes) << 1]
    # The first element of each usually settles it, and reducing along strides is slow.
    for some in (values[tuple(slice(1 if axis in axes else None) for axis in range(values.ndim))], values):
        found: list[bool] = ((some.amax(axes) != 0) | (some.amin(axes) != 0)).tolist()
        if all(found):
            break
    return found


def same_bits(one: Any, other: Any) -> bool:
    """Whether their shapes, dtypes and bits are equal."""
    if one.shape != other.shape or dtype_of(one) != dtype_of(other):
        return False
    one, other = (_bits(values, "int") for values in alike([one, other]))
    if is_contiguous(one) and is_contiguous(other) and not (one.nbytes % 8 or _address(one) % 8 or _address(other) % 8):
        one, other = (_viewed(values.reshape(-1), "int64") for values in (one, other))  # several times faster
    return bool(numpy.array_equal(one, other) if is_numpy(one) else torch.equal(one, other))


def all_finite(values: Any) -> bool:
    """Whether it has neither NaN nor infinity."""
    if not is_numpy(values):
        # A sum is one fast pass, and is finite unless an element isn't or it overflows.
        return math.isfinite(values.sum()) or bool(values.isfinite().all())
    # As signed numbers the positive values are the largest, and as unsigned ones the negative.
    infinity, sign = _INFINITY[dtype_of(values)], 1 << (8 * values.itemsize - 1)
    return (
        int(_bits(values, "int").max(initial=0)) < infinity
        and int(_bits(values, "uint").max(initial=0)) < sign + infinity
    )


def bytes_of(values: Array) -> memoryview:
    """Its bytes in row-major order: its own memory, if it is contiguous and on the CPU."""
    if not math.prod(values.shape):
        return memoryview(bytearray())
    flat = _viewed(contiguous(values).reshape(-1), "uint8")
    return memoryview(flat if is_numpy(flat) else flat.cpu().numpy())


def runs_of_bytes(values: Array) -> Iterator[memoryview]:
    """As `bytes_of`, but large values that must be reordered are copied a few megabytes at a time."""
    is_whole = values.nbytes <= 2 * _RUN_BYTES or is_contiguous(values) or has_experts_last(values)
    step = max(len(values) * _RUN_BYTES // values.nbytes, 1) if not is_whole else 0
    return (
        iter([bytes_of(values)]) if is_whole else (bytes_of(values[i : i + step]) for i in range(0, len(values), step))
    )


def contiguous(values: SomeArray) -> SomeArray:
    """In row-major order. That is several times as fast as usual where the expert axis moves between first and last."""
    if is_contiguous(values):
        return values
    if values.ndim == 3 and (is_numpy(values) or as_torch(values).device.type == "cpu"):
        experts_first, experts_last = values.swapaxes(0, 1).swapaxes(1, 2), values.swapaxes(1, 2).swapaxes(0, 1)
        for stored, rows in ((experts_first, math.prod(values.shape[1:])), (experts_last, values.shape[2])):
            if is_contiguous(stored[0]) and (stored is experts_first or is_contiguous(stored[:2])):
                return _transposed(stored.reshape(rows, -1)).reshape(values.shape)
    return copied(values)


def _transposed(matrix: SomeArray) -> SomeArray:
    """Each tile goes through a buffer with padded rows: at a power-of-two stride, rows evict each other from cache."""
    rows, columns = matrix.shape
    height, width = (rows, _TILE_ELEMENTS // rows) if columns > rows else (_TILE_ELEMENTS // columns, columns)
    height, width = min(max(height, 1), rows), min(max(width, 1), columns)
    result, buffer = new_like(matrix, (columns, rows)), new_like(matrix, (height, width + _PADDING))
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            tile = matrix[top : top + height, left : left + width]
            padded = buffer[: tile.shape[0], : tile.shape[1]]
            padded[...] = tile
            result[left : left + width, top : top + height] = padded.swapaxes(0, 1)
    return result


def is_contiguous(values: Any) -> bool:
    """Whether its memory is in row-major order."""
    return bool(values.flags.c_contiguous if is_numpy(values) else values.is_contiguous())


def has_experts_last(values: Any) -> bool:
    """Whether its first axis is the fastest in memory."""
    return len(values) > 1 and bool(values.strides[0] == values.itemsize if is_numpy(values) else values.stride(0) == 1)


def _address(values: Any) -> int:
    return int(values.ctypes.data if is_numpy(values) else values.storage_offset() * values.element_size())


def _viewed(values: Any, dtype: str) -> Any:
    return values.view(dtype if is_numpy(values) else dtypes.to_torch(dtype))


def _bits(values: Any, kind: str) -> Any:
    return _viewed(values, f"{kind}{8 * values.itemsize}")
