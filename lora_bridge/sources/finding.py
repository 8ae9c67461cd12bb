"""Finding the adapter that a place stands for: its own files, or those of the run or the step that it is part of.

The walk is the same on a disk and on the Hub. Only what it ends at is fetched.
"""

import os
from typing import NamedTuple

from ..common.errors import FileError, LoraBridgeError
from ..common.messages import listing
from ..conversion.side_files import side_folders
from ..conversion.steps import (
    POINTERS,
    STEP_DEPTH,
    STEPS_FOLDER,
    as_far_as_step,
    is_after_root,
    is_marked_unfinished,
    latest_step,
    read_pointer,
    require_finished,
    step_number,
)
from ..storage.file_kinds import CARD, CONFIG_FILE, MODEL_CONFIG, SIDE_FILES, TENSOR_FILES, is_named
from ..storage.places import Place
from ..tools.table import default_reader, format_readers, run_readers
from ..tools.tool import Reader
from .beside import may_be_trained


class Found(NamedTuple):
    """An adapter's folder or file, its reader, and notes on how it was chosen."""

    reader: Reader
    place: Place
    notes: tuple[str, ...] = ()


def find_adapter(given: Place) -> Found:
    """A place that holds an adapter means that one. A run means its latest step, and any other folder its own step.

    An adapter in a run's root yields to a later step.
    """
    place = given.parent if given.name == CONFIG_FILE else given
    for folder in as_far_as_step(place):
        require_finished(folder)
    found = _within(place) or _around(place)
    if found and found.place.is_file() and found.place.parent == place:
        found = _later_step(place, found.place) or found
    if found:
        return found
    if place.name.endswith(".gguf") or place.glob("*.gguf"):
        raise FileError(f"{place}: GGUF is written, but not read", "Give the adapter that it was made from.")
    if place.is_dir():
        raise _nothing_in(place)
    return Found(default_reader(), place)


def fetch_adapter(found: Found) -> None:
    """Bring here what its reader opens, and what lies beside that and belongs to it."""
    if not found.place.is_remote:
        return
    folder = found.place.folder
    wanted = {found.place, folder / CONFIG_FILE, folder / CARD, *found.reader.files(found.place)}
    wanted.update(folder / name for name in folder.names() if may_be_trained(name))
    for side in side_folders(folder, is_checkpoint=found.place.is_dir()):
        wanted.update(side.glob(*SIDE_FILES, MODEL_CONFIG))
    # Settings come first, so that a download that was cut short cannot pass for an adapter that has none.
    folder.fetch(file for file in wanted if not is_named(file.name, TENSOR_FILES))
    folder.fetch(wanted)


def _within(place: Place, depth: int = 0) -> Found | None:
    if plain := _of_a_format(place):
        # Its trainer knows what its files do not say, such as alpha.
        by_trainers = (_of_a_trainer(folder, plain.place) for folder in as_far_as_step(place))
        return next(filter(None, by_trainers), plain)
    if found := _of_a_trainer(place):
        return _noted(found, place)
    if not place.is_dir() or depth > STEP_DEPTH:  # a link may lead back to its own run
        return None
    step = latest_step(place)
    if step is None:
        return _within(place / STEPS_FOLDER, depth + 1) if (place / STEPS_FOLDER).is_dir() else None
    found = _within(place / step.name, depth + 1)
    if found is None:
        raise FileError(
            f"{place / step.name} is the run's latest step, but holds no adapter",
            "If it is still being written, wait, or name an earlier step's folder.",
        )
    notes = [step.note] if step.note else []
    if not place.is_listed_whole():
        notes.append(f"you work offline, so took {step.name} from the cache: the run may have a later step")
    return found._replace(notes=(*notes, *found.notes))


def _later_step(run: Place, in_root: Place) -> Found | None:
    """The run's latest whole step, if it was saved after the adapter in the root."""
    if step_number(run) is not None:  # a folder within a step has the optimizer's state
        return None
    folders = (run / name for name in run.names())
    steps = {step: number for step in folders if (number := step_number(step)) is not None and step.is_dir()}
    if steps and (pointer := read_pointer(run)):  # a step that it does not name yet is not whole
        named = {step: number for step, number in steps.items() if pointer.target in (step.name, str(number))}
        steps = named or steps
    for step in sorted(steps, key=steps.__getitem__, reverse=True):
        found = None if is_marked_unfinished(step) else _of_a_trainer(step) or _of_a_format(step)
        if found is None:
            continue
        if not is_after_root(step, found.place, in_root):
            return None
        note = f"took {step.name}, which is later than the adapter in the run's root. For that, name {in_root}"
        return (_within(step) or found)._replace(notes=(note,))
    return None


def _around(place: Place) -> Found | None:
    for folder in as_far_as_step(place)[1:] if place.is_dir() else ():
        is_step = step_number(folder) is not None
        if found := _of_a_trainer(folder) or (_of_a_format(folder) if is_step else None):
            return _noted(found, place)
    return None


def _of_a_format(place: Place) -> Found | None:
    matches = [Found(reader, found) for reader in format_readers() if (found := reader.detect(place))]
    if len(matches) > 1:
        one, other = (match.place for match in matches[:2])
        raise FileError(
            f"{place} has both {one.name} and {other.name}, which may be from different steps",
            f"Name the one to read: {one} or {other}.",
        )
    return matches[0] if matches else None


def _of_a_trainer(place: Place, wanted: Place | None = None) -> Found | None:
    for reader in run_readers():
        found = reader.detect(place)
        if found and wanted in (None, found):
            return Found(reader, wanted or found)
    return None


def _noted(found: Found, given: Place) -> Found:
    if found.place.folder == given.folder:
        return found
    return found._replace(notes=(f"read {found.reader.description} in {found.place.folder}",))


def _nothing_in(place: Place) -> LoraBridgeError:
    if not place.is_remote:
        os.listdir(place.path)  # a folder that may not be read only seems empty
    signs = (CONFIG_FILE, STEPS_FOLDER, *POINTERS)  # of an adapter, or of a run
    holders = {sign.parent for sign in place.glob(*(f"*/{name}" for name in signs))}
    if inner := sorted(holders, key=lambda folder: (len(folder.name), folder.name)):
        names = listing(folder.name for folder in reversed(inner))
        return FileError(f"{place} is no adapter, but holds some: {names}", f"Choose one, such as {inner[-1]}.")
    expected = "; or ".join(reader.description for reader in format_readers())
    advice = [f"Expected {expected}; or a run: see docs/trainers.md."]
    if any(step_number(folder) is not None for folder in as_far_as_step(place)):
        advice.append("If this step is still being written, wait, or name an earlier one.")
    return FileError(f"{place} holds no adapter", *advice)
