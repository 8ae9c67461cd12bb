"""SkyRL with FSDP: a PEFT folder beside the rank files."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ....adapter import Adapter
from ....conversion.format import Reader
from ....conversion.source import WEIGHTS_FILE, Source
from ....storage.hub import HubPath
from ....storage.safetensors import SafetensorsFile
from ...peft.read import open_weights, read_tensors
from . import verl
from .saved_base import BASE_CONFIG, start_reading
from .verl import EXPORT, FSDP_CONFIG, RANK_FILES


def detect(path: Path) -> Path | None:
    """The weights file of the export."""
    files = (
        [path / inner / WEIGHTS_FILE for inner in (".", EXPORT, f"policy/{EXPORT}")] if os.path.isdir(path) else [path]
    )
    for file in files:
        folder = Path(os.path.abspath(file)).parent
        is_export = (folder.name, file.name) == (EXPORT, WEIGHTS_FILE) and os.path.exists(folder.parent / FSDP_CONFIG)
        if is_export and os.path.exists(file):
            return file
    return None


def read(source: Source) -> Adapter:
    """As PEFT's own, but the step has the base's config too, in case the base is on another machine."""
    role = Path(os.path.abspath(source.folder)).parent
    with source.adapter_config() as config:
        tensors, marker = open_weights(source.found, config)
    if not tensors.infos and verl.detect(role):  # SkyRL 0.5 picks out no tensors with the PEFT that it pins
        note = f"{source.found} has no tensors, so read the rank files in {role}"
        return verl.read(replace(source, found=role, notes=(*source.notes, note)))
    return read_tensors(start_reading(source, config, role, of_one_file=True), tensors, config, marker)


def superseded(files: Collection[PurePosixPath], named: PurePosixPath, place: HubPath) -> set[PurePosixPath]:
    """Among a step's files on the Hub, the rank files that `read` will not need. They have the whole base too."""
    export = next((file for file in files if file.match(f"{EXPORT}/{WEIGHTS_FILE}")), None)
    if export is None or export.parent.with_name(FSDP_CONFIG) not in files:
        return set()
    if named not in (export, *export.parents) or not SafetensorsFile(place.fetch([export]) / export).infos:
        return set()
    return {file for file in files if file.match(RANK_FILES)}


READER = Reader(detect, read, "the trainer's PEFT export", hub_files=(f"{EXPORT}/*", FSDP_CONFIG, BASE_CONFIG))
