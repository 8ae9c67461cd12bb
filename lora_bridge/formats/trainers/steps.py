"""The steps in a run's root, and which of them is the latest. This needs only names, so it serves the Hub too."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ...errors import LoraBridgeError
from ...storage.documents import read_bounded

# A trainer writes one of these once a step is whole. It has the step's number, or its folder's name.
POINTERS = ("latest_checkpointed_iteration.txt", "latest_ckpt_global_step.txt", "LATEST", "LATEST.txt")

_STEP = re.compile(r"(?:iter_|checkpoint-|(?:global_|epoch_\d+_)?step_)(\d{1,18})")


class Pointer(NamedTuple):
    """A file that names the latest step, and what it says."""

    name: str
    target: str


class Step(NamedTuple):
    """A step's folder within its run. `note` says why it was taken, unless there was no other."""

    name: str
    note: str | None


def step_number(name: str) -> int | None:
    """The number in the name of a step's folder.

    >>> step_number("global_step_20"), step_number("checkpoint-500"), step_number("tmp_step_3")
    (20, 500, None)
    """
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


def read_pointer(run: Path) -> Pointer | None:
    """The pointer in a run's root, if there is one."""
    for path in (run / name for name in POINTERS):
        if path.is_symlink() and not path.is_file():
            return Pointer(path.name, path.readlink().name)
        if path.is_file():
            text = read_bounded(path, 4096).decode("utf-8-sig", errors="replace")
            return Pointer(path.name, os.path.basename(text.strip()))
    return None


def latest_step(run: object, folders: Collection[str], pointer: Pointer | None) -> Step | None:
    """The one that the pointer names, or else the one with the highest number. None if the run has no steps."""
    numbers = {name: number for name in sorted(folders) if (number := step_number(name)) is not None}
    if pointer is None and not numbers:
        return None
    if pointer is None:
        name, why = max(numbers, key=numbers.__getitem__), "has the highest number"
    else:
        number = int(pointer.target) if pointer.target.isdecimal() else None
        named = [name for name in sorted(folders) if name == pointer.target or numbers.get(name, -1) == number]
        if len(named) != 1:
            problem = (
                f"{pointer.name} in {run} says {pointer.target!r}, which is {'ambiguous' if named else 'not there'}"
            )
            raise LoraBridgeError(problem, "Name a step's folder.")
        name, why = named[0], f"{pointer.name} names"
    others = numbers.keys() - {name}
    return Step(name, f"of {len(others) + 1} steps, took {name}, which {why}" if others else None)
