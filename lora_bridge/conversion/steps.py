"""The steps in a run's root, and which of them is the latest."""

from __future__ import annotations

import re
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ..common.errors import FileError, LoraBridgeError
from ..storage.documents import read_bounded, read_table
from ..storage.files import have_same_bytes
from ..storage.places import Place

# A trainer writes one of these once a step is whole. It has the step's number, or its folder's name.
POINTERS = (
    "latest_checkpointed_iteration.txt",
    "latest_ckpt_global_step.txt",
    "LATEST",
    "LATEST.txt",
    "last-checkpoint",
)

# NeMo 2 puts this after a step's name, for a file that lies beside the step until that is whole.
UNFINISHED = "-unfinished"

STEPS_FOLDER = "checkpoints"  # some trainers keep their steps in this, and not in the run's root
TRAINER_RECORD = "trainer_state.json"
ROLES = ("actor", "policy")  # the folders in a step that have the model that is trained
STEP_DEPTH = 4  # the deepest folder in any trainer's step is verl's actor/model/huggingface/adapter

_BARE_STEP = re.compile(r"(\d{4,18})")  # ART's. Outside the folder of steps, that may be a year or a seed.
_STEP = re.compile(r"(?:iter_|checkpoint[-_]|epoch_|(?:global_|epoch_\d+_)?step_)(\d{1,18})")
_TEMPORARY = re.compile(r"_?tmp_step_\d+")  # NeMo-RL and miles rename it when it is whole
# NeMo 2 lists metrics in the name. Either of these counts up, and the first is the better.
_COUNTERS = tuple(re.compile(rf"-{name}=(\d{{1,18}})(?:\.0)?(?:-|$)") for name in ("step", "consumed_samples"))


class Pointer(NamedTuple):
    """A file that names the latest step, and what it says."""

    name: str
    target: str


class Step(NamedTuple):
    """A step's folder within its run. `note` says why it was taken, unless there was no other."""

    name: str
    note: str | None


def step_number(folder: PurePath | Place) -> int | None:
    """The number in the name of a step's folder.

    >>> [step_number(PurePath(name)) for name in ("global_step_20", "checkpoints/0040", "seeds/0040", "tmp_step_3")]
    [20, 40, None, None]
    >>> step_number(PurePath("llama--val_loss=1.25-step=99-consumed_samples=800.0-last"))
    99
    """
    name = folder.name
    match = _STEP.fullmatch(name) or (_BARE_STEP.fullmatch(name) if folder.parent.name == STEPS_FOLDER else None)
    match = match or next(filter(None, (counter.search(name) for counter in _COUNTERS)), None)
    return int(match[1]) if match and not name.endswith(UNFINISHED) else None


def as_far_as_step(place: Place) -> list[Place]:
    """The place, and the folders around it up to the outermost step. With no step among them, all that could be one."""
    outwards = place.outwards(STEP_DEPTH + (0 if place.is_dir() else 1))
    steps = [depth for depth, folder in enumerate(outwards) if step_number(folder) is not None]
    return outwards[: steps[-1] + 1] if steps else outwards


def is_marked_unfinished(step: Place) -> bool:
    """Whether a file beside the step says that it is not whole yet."""
    return (step.parent / f"{step.name}{UNFINISHED}").is_file()


def require_finished(folder: Place) -> None:
    """Refuse a step whose name says that it is not whole yet, or that has the marker of that beside it."""
    if _TEMPORARY.fullmatch(folder.name):
        raise _unfinished(folder, "The trainer renames it when it is whole.")
    if is_marked_unfinished(folder):
        raise _unfinished(folder, f"The trainer removes {folder.name}{UNFINISHED} when it is whole.")


def read_pointer(run: Place) -> Pointer | None:
    """The pointer in a run's root, if there is one."""
    for pointer in (run / name for name in POINTERS):
        if target := pointer.link_target():
            return Pointer(pointer.name, target)
        if pointer.is_file():
            text = read_bounded(pointer.fetched(), 4096).decode("utf-8-sig", errors="replace")
            return Pointer(pointer.name, Path(text.strip()).name)
    return None


def latest_step(run: Place) -> Step | None:
    """The one that the pointer names, or else the whole one with the highest number. None if the run has no steps."""
    folders = [name for name in run.names() if name.endswith(UNFINISHED) or (run / name).is_dir()]
    pointer = read_pointer(run)
    marked = {name.removesuffix(UNFINISHED) for name in folders if name.endswith(UNFINISHED)}
    unfinished = sorted(name for name in folders if name in marked or _TEMPORARY.fullmatch(name))
    whole = sorted(set(folders) - marked)
    numbers = {name: number for name in whole if (number := step_number(run / name)) is not None}
    if pointer is None and not numbers:
        if unfinished:
            raise _unfinished(f"{unfinished[-1]} in {run}", "The run has no other step.")
        return None
    if pointer is None:
        name, why = max(numbers, key=lambda name: (numbers[name], name)), "has the highest number"
    else:
        number = int(pointer.target) if re.fullmatch(r"\d{1,18}", pointer.target) else None
        named = [name for name in sorted(folders) if name == pointer.target or numbers.get(name, -1) == number]
        if len(named) != 1:
            problem = (
                f"{pointer.name} in {run} says {pointer.target!r}, which is {'ambiguous' if named else 'not there'}"
            )
            raise FileError(problem, "Name a step's folder.")
        name, why = named[0], f"{pointer.name} names"
    others = numbers.keys() - {name}
    if unfinished:
        return Step(name, f"took {name}, which {why}; {unfinished[-1]} is still being written")
    return Step(name, f"of {len(others) + 1} steps, took {name}, which {why}" if others else None)


def is_after_root(step: Place, in_step: Place, in_root: Place) -> bool:
    """Whether a step's adapter was trained after the one in its run's root.

    Trainer's records come first, since they outlast a copy, which the files' times do not. Where there are no times, as
    on the Hub, only those records can speak for the step.
    """
    run = step.parent
    if type(root_step := _record_in(run).get("global_step")) is int:
        return (step_number(step) or 0) > root_step
    step_time, root_time = in_step.saved_at(), in_root.saved_at()
    if step_time is None or root_time is None:
        return False
    record = _record_in(step)
    has_ended = record.get("global_step", 0) == record.get("max_steps")
    best = run / Path(str(record.get("best_model_checkpoint"))).name / in_root.name
    if has_ended and best.is_file() and have_same_bytes(best.fetched(), in_root.fetched()):
        return False  # load_best_model_at_end
    return step_time > root_time


def _record_in(folder: Place) -> dict[str, Any]:
    return read_table((folder / TRAINER_RECORD).fetched()) if (folder / TRAINER_RECORD).is_file() else {}


def _unfinished(step: object, sign: str) -> LoraBridgeError:
    advice = f"{sign} Wait, or name an earlier step's folder."
    return FileError(f"{step} is still being written, or its save was cut short", advice)
