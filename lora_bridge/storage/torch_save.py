"""Reading a `torch.save` file as data: its structure at once, and each tensor's values only when they are asked for."""

from __future__ import annotations

import io
import math
import struct
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..common import dtypes, limits
from ..common.arrays import Array, as_torch, bytes_of
from ..common.errors import FileError, LoraBridgeError
from ..common.lazy import torch
from . import inert_pickle
from .files import SourceFile, empty
from .inert_pickle import Record
from .slices import Box, Slice
from .tensors import Info, checked_sizes

_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
_ALLOWED = {
    *(f"torch.{name}" for name in (*_STORAGE_DTYPES, *dtypes.BYTES, "Tensor", "device")),
    *(f"torch._utils._rebuild_{name}" for name in ("wrapper_subclass", "meta_tensor_no_storage")),
    "torch.nn.parameter.Parameter",
    "torch.serialization._get_layout",
    "torch.storage.UntypedStorage",
    "__builtin__.set",
    "_codecs.encode",
}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # of a zip entry: its signature, and the lengths of its name and padding
_RESAVE = "Wait for the save to end, or copy it again."


class _Member(NamedTuple):
    """An entry of the zip archive."""

    file: SourceFile
    header_offset: int
    size: int

    def start(self) -> int:
        """Where its bytes begin in the file."""
        signature, *lengths = _LOCAL_HEADER.unpack(self.file.bytes_at(self.header_offset, _LOCAL_HEADER.size))
        start: int = self.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if signature != b"PK\x03\x04" or start + self.size > self.file.size:
            raise FileError(f"{self.file.path} is damaged: an entry is not where its index says", _RESAVE)
        return start

    def read(self) -> bytes:
        """All of it."""
        return bytes(self.file.bytes_at(self.start(), self.size))


class _Storage(NamedTuple):
    """The values that tensors are views of. An untyped one has no dtype."""

    member: _Member
    dtype: str | None


class StoredTensor(NamedTuple):
    """A tensor whose values are still in its file.

    Attributes:
        info: Its dtype and shape.
        attributes: Those that were set on it in Python, such as Megatron's `partition_dim`.
        member, offset, strides: Where its elements lie.
    """

    info: Info
    attributes: Mapping[str, Any]
    member: _Member
    offset: int
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """How many elements of its storage lie from its first to its last."""
        steps = zip(self.info.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if all(self.info.shape) else 0

    @property
    def is_row_major(self) -> bool:
        """Whether its values follow one another in the file, in order."""
        shape = self.info.shape
        return all(size == 1 or self.strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))

    def start(self) -> int:
        """Where its first element lies in the file."""
        return self.member.start() + self.offset * dtypes.BYTES[self.info.dtype]

    def rows(self, rows: range) -> StoredTensor:
        """A run of its first axis."""
        info = Info(self.info.dtype, (len(rows), *self.info.shape[1:]))
        return self._replace(info=info, offset=self.offset + rows.start * self.strides[0])

    def read(self) -> torch.Tensor:
        """Its values. Of a storage that it shares with others, only its own span is read."""
        values = empty([self.span], self.info.dtype)
        self.member.file.fill((bytes_of(values), self.start()))
        return values.as_strided(self.info.shape, self.strides).contiguous()

    def as_slice(self, offsets: tuple[int, ...], sizes: tuple[int, ...] | None = None) -> Slice:
        """It, as a box of a larger tensor. With `sizes`, it stands for each entry of a first axis that it lacks."""

        def fill(target: Array, box: Box) -> None:
            box = box[len(box) - len(self.info.shape) :]
            rows = self.rows(range(box[0].start, box[0].stop)) if box else self
            as_torch(target).copy_(rows.read()[(slice(None), *box[1:]) if box else ...])

        return Slice(offsets, sizes or self.info.shape, self.member.file.path, fill)


class TorchSaveFile:
    """A file that `torch.save` wrote. Nothing in it is run.

    Attributes:
        contents: What was saved, with a `StoredTensor` for each tensor or parameter. An object of an allowed class
            is an `inert_pickle.Record`, and so is a tensor with no values of its own, such as a DTensor.
    """

    def __init__(self, path: Path, allowed: Collection[str] = ()) -> None:
        """`allowed` has the full names of the classes to accept besides those that any tensor needs."""
        self.path, self.file = path, SourceFile(path)
        with self.file.stream() as stream:
            members = _members(self.file, range(self.file.size), stream)
        self.contents: Any = _contents(self.file, members, allowed)


def embedded_contents(file: SourceFile, span: range) -> Any:
    """What `torch.save` wrote into this span of a larger file, as `TorchSaveFile.contents` has it."""
    return _contents(file, _members(file, span, io.BytesIO(file.bytes_at(span.start, len(span)))), ())


def _members(file: SourceFile, span: range, archive: IO[bytes]) -> dict[str, _Member]:
    """By their names within the archive's one folder. `span` is where the archive lies in the file."""
    try:
        entries = zipfile.ZipFile(archive).infolist()
    except LoraBridgeError:
        raise
    except Exception:  # zipfile raises whatever its parser stumbles into
        raise _damaged(file, "it is truncated, or is no zip archive") from None
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        raise _damaged(file, "it is compressed")
    if any(not 0 <= entry.header_offset < len(span) - entry.file_size for entry in entries):
        raise _damaged(file, "an entry lies outside it")
    return {e.filename.partition("/")[2]: _Member(file, span[e.header_offset], e.file_size) for e in entries}


def _contents(file: SourceFile, members: Mapping[str, _Member], allowed: Collection[str]) -> Any:
    if "data.pkl" not in members or members["data.pkl"].size > limits.DOCUMENT_BYTES:
        raise _damaged(file, f"it has no data.pkl of at most {limits.DOCUMENT_BYTES:,} bytes")
    if (order := members.get("byteorder")) and (order.size != len(b"little") or order.read() != b"little"):
        raise _damaged(file, "it is not little-endian")

    def storage(identifier: tuple[Any, ...]) -> _Storage:
        _, kind, name, *_ = identifier
        return _Storage(members[f"data/{name}"], _STORAGE_DTYPES.get(kind.name))

    return inert_pickle.load(members["data.pkl"].read(), {*_ALLOWED, *allowed}, file.path, _STAND_INS, storage)


def _damaged(file: SourceFile, why: str) -> LoraBridgeError:
    return FileError(f"{file.path} is not a whole torch.save file: {why}", _RESAVE)


class _OrderedDict(dict[Any, Any]):
    """A state dict. The versions of its modules, which come as its state, are dropped."""

    def __setstate__(self, state: Any) -> None:
        pass


def _view(storage: _Storage, dtype: str | None, offset: int, shape: Any, strides: Any, flags: Any) -> StoredTensor:
    if not isinstance(storage, _Storage) or dtype not in dtypes.BYTES or (flags and any(flags.values())):
        raise ValueError("a tensor has an unknown dtype, or is a negated or conjugated view")
    info = Info(dtype, checked_sizes(shape))
    tensor = StoredTensor(info, {}, storage.member, checked_sizes([offset])[0], checked_sizes(strides))
    if tensor.span and (offset + tensor.span) * dtypes.BYTES[dtype] > storage.member.size:
        raise ValueError("a tensor reaches past the end of its storage")
    return tensor


def _tensor_v2(
    storage: _Storage, offset: int, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None
) -> StoredTensor:
    return _view(storage, storage.dtype, offset, shape, strides, flags)


def _tensor_v3(
    storage: _Storage, offset: int, shape: Any, strides: Any, _grad: Any, _hooks: Any, dtype: Record, flags: Any = None
) -> StoredTensor:
    return _view(storage, dtype.name, offset, shape, strides, flags)


def _parameter(tensor: Any, _grad: Any, _hooks: Any, state: Any = None) -> Any:
    return _with_attributes(tensor, state) if isinstance(tensor, StoredTensor) else tensor


def _subclass(rebuild: Callable[..., Any], kind: type[Record], arguments: tuple[Any, ...], state: Any) -> Any:
    """A tensor with attributes, or of a subclass. `rebuild` can only be a stand-in or a record's class."""
    tensor = rebuild(*arguments)
    if isinstance(tensor, StoredTensor):
        return _with_attributes(tensor, state)
    record = kind(*arguments)
    record.state = state
    return record


def _with_attributes(tensor: StoredTensor, state: Any) -> StoredTensor:
    return tensor._replace(attributes={**tensor.attributes, **inert_pickle.attributes(state)})


_STAND_INS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _OrderedDict,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "__builtin__.getattr": lambda _, name: inert_pickle.record_class(name),  # how a pickle names a nested class
}
