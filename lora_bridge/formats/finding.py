"""Finding the adapter that a path stands for: its own files, or those of the run or the step that it is part of."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from ..common.text import listing
from ..conversion.format import Reader
from ..conversion.source import CONFIG_FILE
from ..errors import LoraBridgeError
from .table import FORMATS, TRAINERS, readers
from .trainers.steps import (
    POINTERS,
    STEP_DEPTH,
    STEPS_FOLDER,
    UNFINISHED,
    as_far_as_step,
    is_after_root,
    latest_step,
    read_pointer,
    require_finished,
    step_number,
)

_DEFAULT = "peft"  # for a file that no format claims


class Found(NamedTuple):
    """An adapter's folder or file, its reader, and notes on how it was chosen."""

    reader: Reader
    path: Path
    notes: tuple[str, ...] = ()


def find_adapter(given: Path, is_chosen: bool = False) -> Found:
    """A path that holds an adapter means that one. A run means its latest step, and any other folder its own step.

    An adapter in a run's root yields to a later step, unless the caller has compared the two: then it `is_chosen`.
    """
    path = given.parent if given.name == CONFIG_FILE else given
    for folder in _outwards(path):
        require_finished(folder, is_marked=os.path.isfile(f"{folder}{UNFINISHED}"))
    found = _within(path) or _around(path)
    if found and found.path.is_file() and found.path.parent.resolve() == path.resolve() and not is_chosen:
        found = _later_step(path, found.path) or found
    if found is None and (path.suffix == ".gguf" or any(path.glob("*.gguf"))):
        raise LoraBridgeError(f"{path}: GGUF is written, but not read", "Give the adapter that it was made from.")
    if found is None and not path.is_dir() and (default := FORMATS[_DEFAULT].reader):
        return Found(default, path)
    if found is None:
        raise _nothing_in(path)
    return found


def _within(path: Path, depth: int = 0) -> Found | None:
    if own := _of_a_format(path):
        # Its trainer knows what its files do not say, such as alpha.
        return next((found for folder in _outwards(path) if (found := _of_a_trainer(folder, own.path))), own)
    if found := _of_a_trainer(path):
        return _noted(found, path)
    if not path.is_dir() or depth > STEP_DEPTH:  # a link may lead back to its own run
        return None
    names = [entry.name for entry in path.iterdir() if entry.name.endswith(UNFINISHED) or entry.is_dir()]
    step = latest_step(Path(os.path.abspath(path)), names, read_pointer(path))
    if step is None:
        return _within(path / STEPS_FOLDER, depth + 1) if STEPS_FOLDER in names else None
    if found := _within(path / step.name, depth + 1):
        return found._replace(notes=(step.note, *found.notes)) if step.note else found
    raise LoraBridgeError(
        f"{path / step.name} is the run's latest step, but holds no adapter",
        "If it is still being written, wait, or name an earlier step's folder.",
    )


def _later_step(run: Path, in_root: Path) -> Found | None:
    """The run's latest whole step, if it was saved after the adapter in the root."""
    root = Path(os.path.abspath(run))
    if step_number(root) is not None:  # a folder within a step has the optimizer's state
        return None
    steps = {entry: number for entry in root.iterdir() if (number := step_number(entry)) is not None and entry.is_dir()}
    if steps and (pointer := read_pointer(root)):  # a step that it does not name yet is not whole
        named = {step: number for step, number in steps.items() if pointer.target in (step.name, str(number))}
        steps = named or steps
    for step in sorted(steps, key=steps.__getitem__, reverse=True):
        found = None if os.path.isfile(f"{step}{UNFINISHED}") else _of_a_trainer(step) or _of_a_format(step)
        if found is None:
            continue
        is_later = is_after_root(root, step)
        if is_later or (is_later is None and found.path.stat().st_mtime > in_root.stat().st_mtime):
            note = f"took {step.name}, which is later than the adapter in the run's root. For that, name {in_root}"
            return (_within(run / step.name) or found)._replace(notes=(note,))
        break
    return None


def _around(path: Path) -> Found | None:
    for folder in _outwards(path)[1:] if path.is_dir() else ():
        is_step = step_number(folder) is not None
        if found := _of_a_trainer(folder) or (_of_a_format(folder) if is_step else None):
            return _noted(found, path)
    return None


def _outwards(path: Path) -> list[Path]:
    """The path, and the folders around it as far as its step's."""
    path = Path(os.path.abspath(path))
    return as_far_as_step([path, *path.parents[: STEP_DEPTH + (0 if path.is_dir() else 1)]])


def _of_a_format(path: Path) -> Found | None:
    matches = [Found(reader, found) for reader in readers() if (found := reader.detect(path))]
    if len(matches) > 1:
        one, other = (match.path for match in matches[:2])
        raise LoraBridgeError(
            f"{path} has both {one.name} and {other.name}, which may be from different steps",
            f"Name the one to read: {one} or {other}.",
        )
    return matches[0] if matches else None


def _of_a_trainer(path: Path, wanted: Path | None = None) -> Found | None:
    for trainer in TRAINERS:
        found = trainer.detect(path)
        if found and (wanted is None or os.path.abspath(found) == os.path.abspath(wanted)):
            return Found(trainer, wanted or found)
    return None


def _noted(found: Found, given: Path) -> Found:
    folder = found.path if found.path.is_dir() else found.path.parent
    if os.path.samefile(folder, given if given.is_dir() else given.parent):
        return found
    return found._replace(notes=(f"read {found.reader.description} in {folder}",))


def _nothing_in(path: Path) -> LoraBridgeError:
    signs = (CONFIG_FILE, STEPS_FOLDER, *POINTERS)  # of an adapter, or of a run
    inner = sorted({sign.parent for name in signs for sign in path.glob(f"*/{name}")}, key=lambda p: (len(p.name), p))
    if inner:
        names = listing(folder.name for folder in reversed(inner))
        return LoraBridgeError(f"{path} is no adapter, but holds some: {names}", f"Choose one, such as {inner[-1]}.")
    expected = "; or ".join(reader.description for reader in readers())
    advice = [f"Expected {expected}; or a run: see docs/trainers.md."]
    if any(step_number(folder) is not None for folder in _outwards(path)):
        advice.append("If this step is still being written, wait, or name an earlier one.")
    return LoraBridgeError(f"{path} holds no adapter", *advice)
