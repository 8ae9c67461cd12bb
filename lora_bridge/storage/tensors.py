"""Named tensors whose shapes are known before any value is read."""

from __future__ import annotations

import math
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from ..common import dtypes, limits
from ..common.arrays import Array, new_like
from ..common.errors import FileError, LoraBridgeError, UsageError
from ..common.lazy import torch
from .files import SourceFile


class Info(NamedTuple):
    """A tensor's dtype, by torch's name, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The size of its values."""
        return math.prod(self.shape) * dtypes.BYTES[self.dtype]


def checked_sizes(values: Any) -> tuple[int, ...]:
    """A shape, strides or offsets out of a pickle, or a ValueError."""
    if len(values) > limits.DIMENSIONS or any(type(value) is not int or not 0 <= value < 2**62 for value in values):
        raise ValueError("not a shape")
    return tuple(values)


class Tensors(Protocol):
    """A set of named tensors, in files or in memory."""

    @property
    def infos(self) -> Mapping[str, Info]:
        """The shape and dtype of every tensor."""

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""


class ArrayTensors(Protocol):
    """Tensors in files, which can be read with no torch."""

    def arrays(self, keys: Sequence[str], rows: range | None = None) -> Array:
        """Factors of one shape and dtype along a new first axis, in numpy: whole, or a run of the rows of each."""


def factors(tensors: Tensors, keys: Sequence[str], rows: range | None = None) -> Array:
    """As `ArrayTensors.arrays`, in whichever kind of array is cheaper. `rows` goes with one key."""
    if hasattr(tensors, "arrays"):
        return cast(ArrayTensors, tensors).arrays(keys, rows)
    return tensors.stack(keys) if len(keys) > 1 else tensors.read(keys[0], rows)[None]


class MemoryTensors:
    """A state dict. Tensors stay on their device, and are not copied unless stacked."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors, self.infos = dict(tensors), dict[str, Info]()
        checked: dict[tuple[object, ...], Info] = {}  # thousands of experts are of a handful of kinds
        for key, value in self._tensors.items():
            if not isinstance(key, str) or not isinstance(value, torch.Tensor):
                raise UsageError(f"{key!r} holds a {type(value).__name__}", "Pass a flat dict of named tensors.")
            kind = type(value), value.layout, value.is_meta, value.dtype, value.is_nested or value.shape
            self.infos[key] = checked.get(kind) or checked.setdefault(kind, _info_of(key, value))

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        first = self.read(keys[0])
        if len(keys) == 1:
            return first[None]
        with torch.no_grad():
            return torch.stack([self._tensors[key] for key in keys], out=new_like(first, (len(keys), *first.shape)))

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        tensor = self._tensors[key].detach()
        return tensor if rows is None else tensor[rows.start : rows.stop]


def _info_of(key: str, value: torch.Tensor) -> Info:
    dense = value.layout == torch.strided and not (value.is_nested or hasattr(value, "placements"))
    if value.is_meta or not dense or dtypes.name_of(value.dtype) not in dtypes.BYTES:
        raise UsageError(f"{key} is not a plain tensor with values", "Gather it, load it or make it dense first.")
    return Info(dtypes.name_of(value.dtype), tuple(value.shape))


def read_pickled(path: Path) -> MemoryTensors:
    """A `torch.save` file, of which only tensors are unpickled."""
    file = SourceFile(path)
    try:
        with file.stream() as stream:
            loaded = torch.load(stream, map_location="cpu", weights_only=True)
    except LoraBridgeError:
        raise
    except pickle.UnpicklingError:
        raise FileError(
            f"{path} is damaged, or holds Python objects besides tensors, which are never unpickled",
            "Save the adapter again as safetensors.",
        ) from None
    except Exception as error:  # torch raises whatever its parser stumbles into
        raise FileError(f"{path} is damaged or truncated: {error}", "Copy or save it again.") from None
    if not isinstance(loaded, dict):
        raise FileError(f"{path} holds a {type(loaded).__name__}, not a state dict")
    return MemoryTensors(loaded)
