"""miles: rank files in `iter_N/adapter`, beside Bridge's export unless that failed. Only the export records alpha."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from ....adapter import Adapter
from ....conversion.format import Reader
from ....conversion.source import Source
from ....errors import FindingKind, LoraBridgeError
from ....models.spec import ModelSpec
from ...megatron.bridge.read import start_reading
from ...megatron.bridge.run import RunSettings
from ...peft.read import WEIGHTS_FILES, find_weights
from .exports import read_export, run_of_export
from .folders import matching
from .rank_files import RankCoordinates, read_rank_files, with_layout
from .rank_state import RankState, shown_sizes, sites_by_module
from .sizes import ParallelSizes
from .stages import LAYOUT_FILE

_BY_RANK = re.compile(r"adapter_megatron_rank(0|[1-9]\d{0,5})\.pt")
_BY_PLACE = re.compile(r"adapter_megatron_tp(\d{1,4})_pp(\d{1,4})(?:_ep(\d{1,4}))?\.pt")  # older runs, and multi-LoRA
_RANK_FILE = re.compile(f"{_BY_RANK.pattern}|{_BY_PLACE.pattern}")
_OF_ANY_RANK = re.compile(r"(?:adapter_megatron|training_state)_rank(\d{1,6})\.pt")
_UNPROVED = (FindingKind.MISSING_SLICE, FindingKind.LAYER_COUNT, FindingKind.LAYER_NUMBERING)


def detect(path: Path) -> Path | None:
    """The folder of the rank files, unless the path is the export or its folder."""
    if matching(path, _RANK_FILE):
        return find_weights(path) or path
    if path.name in WEIGHTS_FILES:
        return path if matching(path.parent, _RANK_FILE) else None
    folder = path.parent if _RANK_FILE.fullmatch(path.name) else path / "adapter"
    return folder if matching(folder, _RANK_FILE) else None


def read(source: Source) -> Adapter:
    """What `detect` has found. The export stands in for rank files that are too few, or do not show their layers."""
    folder = source.folder
    run = with_layout(run_of_export(folder), folder)

    def read_own() -> Adapter:
        return _read_rank_files(replace(source, found=folder), run)

    def sizes_of(spec: ModelSpec) -> ParallelSizes:
        return ParallelSizes(
            **shown_sizes(RankState(next(iter(matching(folder, _RANK_FILE))), sites_by_module(spec)).slices)
        )

    if source.found != folder:
        return read_export(source, run, sizes_of, read_own)
    try:
        return read_own()
    except LoraBridgeError as error:
        export = find_weights(folder)
        if export is None or not run.peft_file.exists() or error.findings[0].kind not in _UNPROVED:
            raise
        note = f"read {export.name}, because {error.findings[0].problem}"
    return read_export(replace(source, found=export, notes=(*source.notes, note)), run, sizes_of, read_own)


def _read_rank_files(source: Source, run: RunSettings) -> Adapter:
    folder = source.found
    by_rank = {path: RankCoordinates(int(match[1])) for path, match in matching(folder, _BY_RANK).items()}
    by_place = {
        path: RankCoordinates(int(match[1]), int(match[2]), int(match[3]) if match[3] else None)
        for path, match in matching(folder, _BY_PLACE).items()
    }
    world = max((1 + int(match[1]) for match in matching(folder, _OF_ANY_RANK).values()), default=0)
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
    return read_rank_files(start_reading(source, run), run, by_rank or by_place, file_of)


READER = Reader(detect, read, "miles's adapter", hub_files=("adapter/adapter_*", f"adapter/{LAYOUT_FILE}", LAYOUT_FILE))
