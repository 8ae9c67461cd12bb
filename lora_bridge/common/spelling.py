"""Advice names an option as its reader would type it: as a keyword in Python, and as a flag in the command."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_in_command = ContextVar("in_command", default=False)
_taken_elsewhere: ContextVar[Mapping[str, str] | None] = ContextVar("taken_elsewhere", default=None)
_FLAGS = {"consumer": "--for", "weights": "--weight"}
_TAKE_LISTS = ("exclude", "include", "allow")


@contextmanager
def as_flags() -> Iterator[None]:
    """Within this, options are spelled as the command's flags."""
    token = _in_command.set(True)
    try:
        yield
    finally:
        _in_command.reset(token)


@contextmanager
def lacking(owners: Mapping[str, str]) -> Iterator[None]:
    """Within this, advice sends its reader to another operation for these options. `owners` names one for each."""
    is_outermost = _taken_elsewhere.get() is None  # the user knows only the call that they made
    token = _taken_elsewhere.set(owners if is_outermost else _taken_elsewhere.get())
    try:
        yield
    finally:
        _taken_elsewhere.reset(token)


def flag(keyword: str) -> str:
    """The command's flag for a keyword."""
    return _FLAGS.get(keyword, "--" + keyword.replace("_", "-"))


def option(keyword: str, value: object = None) -> str:
    """An option, with the value to give it if there is one.

    >>> option("source_alpha", 16), option("lossy", True), option("exclude", "visual")
    ('source_alpha=16', 'lossy=True', 'exclude=["visual"]')
    >>> with as_flags():
    ...     option("source_alpha", 16), option("lossy", True), option("exclude", "visual")
    ('--source-alpha 16', '--lossy', '--exclude visual')
    """
    owner = (_taken_elsewhere.get() or {}).get(keyword)
    if _in_command.get():
        return as_flag(keyword, value) + (f" (to {operation(owner)})" if owner else "")
    if isinstance(value, str):
        value = json.dumps([value] if keyword in _TAKE_LISTS else value)
    if owner:
        return f"{owner}(..., {keyword}={'...' if value is None else value})"
    return f"`{keyword}`" if value is None else f"{keyword}={value}"


def as_flag(keyword: str, value: object) -> str:
    """An option and its value, as the command takes them."""
    return flag(keyword) if value is None or value is True else f"{flag(keyword)} {value}"


def operation(name: str) -> str:
    """A command, or the function of the same name."""
    return f"lora-bridge {name}" if _in_command.get() else f"lora_bridge.{name}"
