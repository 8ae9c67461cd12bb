"""Unpickling that runs nothing: each allowed class becomes a record of its arguments and state."""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from ..common import limits
from ..common.errors import FileError, LoraBridgeError

# Opcodes that can ask for any amount of memory in a few bytes, or that find classes behind our back.
_FORBIDDEN = ("PUT", "LONG_BINPUT", "EXT1", "EXT2", "EXT4", "STOP")
# Those that make an object of about a hundred bytes out of one.
_COSTLY = (pickle.EMPTY_DICT, pickle.EMPTY_LIST, pickle.EMPTY_SET, pickle.FROZENSET, pickle.NEWOBJ, pickle.TUPLE1)


class Record:
    """Stands for an object of an allowed class."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any) -> Record:
        """It keeps the arguments, and runs nothing."""
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


def record_class(name: str) -> type[Record]:
    """What stands for the class, or the function, of this name."""
    return type(name, (Record,), {"name": name})


def attributes(state: Any) -> dict[str, Any]:
    """An object's attributes, given its pickled state. One with slots has two tables of them.

    >>> attributes((None, {"dim": 0}))
    {'dim': 0}
    """
    tables = state if isinstance(state, tuple) else (state,)
    return {name: value for table in tables for name, value in (table or {}).items()}


@cache
def _opcodes() -> re.Pattern[bytes]:
    """Matches a run of harmless opcodes. Stepping through them in Python would take seconds."""
    by_length = b"|".join(re.escape(bytes([n])) + b".{%d}" % n for n in range(256))
    arguments = {pickletools.TAKEN_FROM_ARGUMENT1: b"(?:%b)" % by_length}
    codes: dict[bytes, bytes] = {}
    for opcode in pickletools.opcodes:
        size = opcode.arg.n if opcode.arg else 0
        argument = b".{%d}" % size if size >= 0 else arguments.get(size)
        if argument and opcode.name not in _FORBIDDEN:
            codes[argument] = codes.get(argument, b"") + re.escape(opcode.code.encode("latin-1"))
    choices = [b"[%b]%b" % (first, argument) for argument, first in sorted(codes.items())]
    return re.compile(b"(?:%b|r...\x00|c[^\n]*\n[^\n]*\n)*+" % b"|".join(choices), re.DOTALL)


def _check_opcodes(data: bytes) -> None:
    if sum(map(data.count, _COSTLY)) > 2 * limits.CONTAINERS:
        raise pickle.UnpicklingError(f"it has more than the limit of {2 * limits.CONTAINERS:,} objects")
    position = 0
    while (run := _opcodes().match(data, position)) and data[run.end() : run.end() + 1] == pickle.BINUNICODE:
        position = run.end() + 5 + int.from_bytes(data[run.end() + 1 : run.end() + 5], "little")
    if not run or data[run.end() :] != pickle.STOP:
        raise pickle.UnpicklingError("it is truncated, or uses an opcode that no checkpoint needs")


def load(
    data: bytes,
    allowed: Collection[str],
    origin: object,
    stand_ins: Mapping[str, Callable[..., Any]] | None = None,
    persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
    """Unpickle without running any code. `allowed` has the full names of the classes to accept.

    `stand_ins` are our own functions, by the full name of what each replaces. `persistent_load` is as in `pickle`.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("torch", "Size"):
                return tuple
            if stand_in := (stand_ins or {}).get(f"{module}.{name}"):
                return lambda *arguments: stand_in(*arguments)  # a pickle can set attributes on what it is given
            if f"{module}.{name}" not in allowed:
                problem = f"{origin} asks to unpickle {module}.{name}, which no checkpoint needs"
                raise FileError(problem, "Nothing in it was run. Do not trust this file.")
            return record_class(name)

        def persistent_load(self, identifier: Any) -> Any:
            if persistent_load is None:
                raise pickle.UnpicklingError("it refers to data outside itself")
            return persistent_load(identifier)

    try:
        _check_opcodes(data)
        return Unpickler(io.BytesIO(data)).load()
    except LoraBridgeError:
        raise
    except Exception as error:  # a damaged pickle raises anything
        raise FileError(f"{origin} is damaged: {error}", "Copy or save it again.") from None
