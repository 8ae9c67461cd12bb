"""Advice names an option as its reader would type it: as a keyword in Python, and as a flag in the command."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_in_command = ContextVar("in_command", default=False)
_only_in_open_adapter: ContextVar[Collection[str]] = ContextVar("only_in_open_adapter", default=())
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
def through_open_adapter(keywords: Collection[str]) -> Iterator[None]:
    """Within this, these options are spelled as a call of `open_adapter`, for a function that lacks them."""
    token = _only_in_open_adapter.set(keywords)
    try:
        yield
    finally:
        _only_in_open_adapter.reset(token)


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
    if _in_command.get():
        return flag(keyword) if value is None or value is True else f"{flag(keyword)} {value}"
    if isinstance(value, str):
        value = json.dumps([value] if keyword in _TAKE_LISTS else value)
    if keyword in _only_in_open_adapter.get():
        return f"open_adapter(..., {keyword}={'...' if value is None else value})"
    return f"`{keyword}`" if value is None else f"{keyword}={value}"


def operation(name: str) -> str:
    """A command, or the function of the same name."""
    return f"lora-bridge {name}" if _in_command.get() else f"lora_bridge.{name}"
