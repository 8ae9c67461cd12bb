"""miles: rank files in `iter_N/adapter`, beside Bridge's export unless that failed. Only the export records alpha."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from ..adapter.adapter import Adapter
from ..architectures.spec import ModelSpec
from ..common.errors import FindingKind, LoraBridgeError
from ..conversion.reading import Source
from ..megatron.checkpoint import start_reading_run
from ..megatron.layers import LAYOUT_FILE
from ..megatron.rank_files import RankCoordinates, RankState, modules_by_name, read_rank_files, shown_sizes, with_layout
from ..megatron.runs import RunSettings, read_export, run_of_export
from ..megatron.topology import ParallelSizes
from ..pairs.read import WEIGHTS_FILES, find_weights
from ..storage.places import Place
from .tool import Reader, Tool, beside

_BY_RANK = re.compile(r"adapter_megatron_rank(0|[1-9]\d{0,5})\.pt")
_BY_PLACE = re.compile(r"adapter_megatron_tp(\d{1,4})_pp(\d{1,4})(?:_ep(\d{1,4}))?\.pt")  # older runs, and multi-LoRA
_RANK_FILE = re.compile(f"{_BY_RANK.pattern}|{_BY_PLACE.pattern}")
_OF_ANY_RANK = re.compile(r"(?:adapter_megatron|training_state)_rank(\d{1,6})\.pt")
_UNPROVED = (FindingKind.MISSING_SLICE, FindingKind.LAYER_COUNT, FindingKind.LAYER_NUMBERING)


def detect(place: Place) -> Place | None:
    """The folder of the rank files, unless the place is the export or its folder."""
    if place.matching(_RANK_FILE):
        return find_weights(place) or place
    if place.name in WEIGHTS_FILES:
        return place if place.parent.matching(_RANK_FILE) else None
    folder = place.parent if _RANK_FILE.fullmatch(place.name) else place / "adapter"
    return folder if folder.matching(_RANK_FILE) else None


def read(source: Source) -> Adapter:
    """What `detect` has found. The export stands in for rank files that are too few, or do not show their layers."""
    folder = source.place.folder
    run = with_layout(run_of_export(folder.path), folder.path)

    def read_without_export() -> Adapter:
        return _read_rank_files(replace(source, place=folder), run)

    def sizes_of(spec: ModelSpec) -> ParallelSizes:
        return ParallelSizes(
            **shown_sizes(RankState(next(iter(folder.matching(_RANK_FILE))).path, modules_by_name(spec)).slices)
        )

    if source.place != folder:
        return read_export(source, run, sizes_of, read_without_export)
    try:
        return read_without_export()
    except LoraBridgeError as error:
        export = find_weights(folder)
        if export is None or not run.peft_file.exists() or error.findings[0].kind not in _UNPROVED:
            raise
        note = f"read {export.name}, because {error.findings[0].problem}"
    return read_export(replace(source.noting(note), place=export), run, sizes_of, read_without_export)


def _read_rank_files(source: Source, run: RunSettings) -> Adapter:
    folder = source.path
    by_rank = {file.path: RankCoordinates(int(match[1])) for file, match in source.place.matching(_BY_RANK).items()}
    by_place = {
        file.path: RankCoordinates(int(match[1]), int(match[2]), int(match[3]) if match[3] else None)
        for file, match in source.place.matching(_BY_PLACE).items()
    }
    world = max((1 + int(match[1]) for match in source.place.matching(_OF_ANY_RANK).values()), default=0)
    lacking = next(rank for rank in range(world + 1) if folder / f"adapter_megatron_rank{rank}.pt" not in by_rank)

    def file_of(stage: int, rank: int, sizes: ParallelSizes) -> Path:
        if by_rank:  # ranks are there without a gap, so what is missing comes after them
            return folder / f"adapter_megatron_rank{world}.pt"
        ep = f"_ep{rank // sizes.etp % sizes.ep}" if sizes.ep > 1 else ""
        return folder / f"adapter_megatron_tp{rank % sizes.tp}_pp{stage}{ep}.pt"

    if by_rank and lacking < world:
        raise LoraBridgeError(
            f"{folder} has files of {world} ranks, but adapter_megatron_rank{lacking}.pt is missing",
            "Wait for the save to end, or copy every rank's file again.",
            kind=FindingKind.MISSING_SLICE,
        )
    return read_rank_files(start_reading_run(source, run), run, by_rank or by_place, file_of)


TOOL = Tool(runs=[Reader(detect, read, "miles's adapter", beside("adapter_*", LAYOUT_FILE))])
