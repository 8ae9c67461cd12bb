"""Fetching from the Hub the files that `finding` and the readers would open in a copy of the whole repository."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from ..common.text import listing
from ..conversion.source import CONFIG_FILE
from ..errors import LoraBridgeError
from ..storage.file_kinds import MODEL_CONFIG, SIDE_FILES
from ..storage.hub import HubPath
from .beside import may_be_trained
from .table import TRAINERS, readers
from .trainers.fsdp import skyrl
from .trainers.steps import (
    POINTERS,
    ROLES,
    STEP_DEPTH,
    STEPS_FOLDER,
    TRAINER_RECORD,
    UNFINISHED,
    as_far_as_step,
    is_after_root,
    latest_step,
    read_pointer,
    require_finished,
    step_number,
)

_SETTINGS = (".json", ".yaml", ".txt", "")  # the suffixes of the files that hold no tensors

Files = Collection[PurePosixPath]


def fetch_adapter(place: HubPath) -> tuple[Path, list[str]]:
    """The place in the cache, and notes on how its step was chosen."""
    files, from_cache = place.listing()
    if place.inner in files:
        target, folder, notes = place.inner, place.inner.parent, list[str]()
    else:
        target, notes = _latest_step(place, files)
        if from_cache and target != place.inner:
            notes.append(f"you work offline, so took {target} from the cache: the run may have a later step")
        folder = target = _folder_with_adapter(place, target, files)
    for outer in _outwards(folder):
        require_finished(place.repository / outer, is_marked=PurePosixPath(f"{outer}{UNFINISHED}") in files)
    wanted = _files_for(folder, files) | ({target} & {*files})
    # Settings come first, so that a download that was cut short cannot pass for an adapter that has none.
    if settings := [file for file in wanted if file.suffix in _SETTINGS]:
        place.fetch(settings)
    return place.fetch(wanted - skyrl.superseded(wanted, target, place)) / target, notes


def _latest_step(place: HubPath, files: Files) -> tuple[PurePosixPath, list[str]]:
    """The folder itself, unless it is a run."""
    folder, notes = place.inner, []
    while not _own_files(folder, files):
        within = [file.relative_to(folder).parts for file in files if file.is_relative_to(folder)]
        names = {parts[0] for parts in within if len(parts) > 1 or parts[0].endswith(UNFINISHED)}
        pointers = [folder / name for name in POINTERS if (name,) in within]
        pointer = read_pointer(place.fetch(pointers) / folder) if pointers else None
        step = latest_step(place.repository / folder, names, pointer)
        if step is None and STEPS_FOLDER not in names:
            break
        folder /= step.name if step else STEPS_FOLDER
        notes += [step.note] if step and step.note else []
    if later := _step_after_root(place, folder, files):
        return later, [f"took {later.name}, which is later than the adapter in the run's root"]
    return folder, notes


def _step_after_root(place: HubPath, run: PurePosixPath, files: Files) -> PurePosixPath | None:
    """The Hub keeps no times, and Trainer uploads its root at each save. So only its record can speak for a step."""
    folders = {file.parent for file in files if file.parent.parent == run and file.parent != run}
    steps = [step for step in folders if step_number(step) is not None and _own_files(step, files)]
    if not steps or step_number(run) is not None or run / TRAINER_RECORD not in files:
        return None
    latest, root = max(steps, key=lambda step: step_number(step) or 0), place.fetch([run / TRAINER_RECORD])
    return latest if is_after_root(root / run, root / latest) else None


def _folder_with_adapter(place: HubPath, folder: PurePosixPath, files: Files) -> PurePosixPath:
    """Within a step, a folder that has nothing for a reader stands for the one around it."""
    outwards = _outwards(folder)
    for outer in outwards if step_number(outwards[-1]) is not None else [folder]:
        if any(file.is_relative_to(outer) for file in _files_for(outer, files)):
            return outer
    signs = (file for file in files if file.name in (CONFIG_FILE, *POINTERS) and file.is_relative_to(folder))
    inner = sorted({str(place.repository / sign.parent) for sign in signs})
    advice = f"Choose one of {listing(inner)}." if inner else "If this step is still being uploaded, name another."
    raise LoraBridgeError(f"{place.repository / folder} on the Hub holds no adapter", advice)


def _files_for(folder: PurePosixPath, files: Files) -> set[PurePosixPath]:
    """A format's own files there, and what any trainer keeps in the step that the folder is or is part of."""
    own, outwards = _own_files(folder, files), _outwards(folder)
    if not own and step_number(outwards[-1]) is not None:
        own = _own_files(outwards[-1], files)
    anchors = outwards if own else [*outwards, *(folder / role for role in ROLES)]
    wanted = own | _matching(files, anchors, [pattern for trainer in TRAINERS for pattern in trainer.hub_files])
    if own:  # a trainer's checkpoint below an adapter is for resuming
        home = next(iter(own)).parent
        wanted = {file for file in wanted if home not in file.parent.parents or file.suffix in _SETTINGS}
    homes = {file.parent for file in wanted if file.suffix not in _SETTINGS}
    beside = {file for file in files if file.parent in homes and may_be_trained(file.name)}
    configs = _matching(files, [*outwards, outwards[-1].parent], [CONFIG_FILE])  # Trainer's may be in the run's root
    return wanted | configs | _matching(files, [folder], (*SIDE_FILES, MODEL_CONFIG)) | beside if wanted else wanted


def _own_files(folder: PurePosixPath, files: Files) -> set[PurePosixPath]:
    """Those of the first format that has any in the folder. A checkpoint beside an adapter is the optimizer's."""
    found = (_matching(files, [folder], reader.hub_files) - {folder / CONFIG_FILE} for reader in readers())
    return next(filter(None, found), set())


def _matching(files: Files, folders: Sequence[PurePosixPath], patterns: Iterable[str]) -> set[PurePosixPath]:
    """A pattern is for the whole path from one of the folders, and its `*` stays within a name."""
    whole = [f"/{pattern}" for pattern in patterns]
    return {
        file
        for folder in folders
        for file in files
        if file.is_relative_to(folder) and any(map(("/" / file.relative_to(folder)).match, whole))
    }


def _outwards(folder: PurePosixPath) -> list[PurePosixPath]:
    """The folder, and those around it as far as its step's."""
    return as_far_as_step([folder, *folder.parents[:STEP_DEPTH]])
