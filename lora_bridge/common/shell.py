"""Command lines for people to paste."""

import os
import shlex
from collections.abc import Iterable

from .text import is_printable


def shell_word(word: str) -> str:
    """One word for the shell. What a terminal must not be sent is spelled as bytes, which bash and zsh read."""
    if is_printable(word):
        return shlex.quote(word)
    spelled = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(spelled)}'"


def shell_line(words: Iterable[str]) -> str:
    """A command in which each word stays one."""
    return " ".join(map(shell_word, words))
