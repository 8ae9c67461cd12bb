"""What a pushed adapter is called, and where it counts as coming from."""

from __future__ import annotations

import os
import re
import socket
from pathlib import Path

from ..adapter import Adapter
from ..formats.trainers.steps import STEP_DEPTH, step_number

STEP, VERSION = "{step}", "{version}"


def step_of(adapter: Adapter) -> int | None:
    """The number of the run's step that it was read from."""
    return next((number for number in map(step_number, _folders_around(adapter)) if number is not None), None)


def source_of(adapter: Adapter) -> str:
    """The same for every step of a run, and for every model in this machine's memory that has one base."""
    around = _folders_around(adapter)
    if not around:
        return f"{adapter.base} in the memory of {socket.gethostname()}"
    steps = [folder for folder in around if step_number(folder) is not None]
    return str(steps[-1].parent if steps else around[0])


def _folders_around(adapter: Adapter) -> list[Path]:
    folder = adapter.origin.folder and Path(os.path.abspath(adapter.origin.folder))
    return [folder, *folder.parents[:STEP_DEPTH]] if folder else []


def filled_in(name: str, step: int | None, version: str) -> str:
    """The name of one version. An adapter that is no run's step has its version in that place too.

    >>> filled_in("policy-{step}", 40, "step-40-20260314-092653-1f0c")
    'policy-40'
    """
    return name.replace(STEP, version if step is None else str(step)).replace(VERSION, version)


def is_one_of(name: str, pattern: str) -> bool:
    """Whether filling in the pattern can give this name."""
    texts = re.split(f"{re.escape(STEP)}|{re.escape(VERSION)}", pattern)
    return re.fullmatch(r"[\w-]+".join(map(re.escape, texts)), name) is not None
