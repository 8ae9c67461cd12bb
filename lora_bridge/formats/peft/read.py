"""One file or state dict of PEFT-like keys: PEFT's own, another trainer's, or a serving export."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...adapter import Adapter
from ...adapter.adapter import Evidence
from ...algebra.layout import Layout
from ...common.spelling import option
from ...common.text import listing
from ...conversion import marker as markers
from ...conversion.options import CheckpointOptions
from ...conversion.reading import Reading
from ...conversion.source import CONFIG_FILE, WEIGHTS_FILE, Source
from ...errors import FindingKind
from ...models.names import is_expert_list
from ...models.site import Site
from ...storage.safetensors import SafetensorsFile
from ...storage.tensors import Tensors, read_pickled
from ..megatron import names as megatron
from .coverage import refuse_gaps, strays
from .names import PREFIX, Pair, is_megatron_trainers_key
from .old_writers import undo_old_embedding_scale, undo_torchtunes_row_order
from .read_pairs import read_pairs
from .settings import PeftSettings

WEIGHTS_FILES = (WEIGHTS_FILE, "adapter_model.bin")  # PEFT reads the first of these that a folder has


def find_weights(path: Path) -> Path | None:
    """The weights file of a folder."""
    return next((path / name for name in WEIGHTS_FILES if (path / name).exists()), None)


def read(source: Source, lists_its_layers: bool = True) -> Adapter:
    """A weights file, with the config beside it. Unless that `lists_its_layers`, it cannot show that some are lost."""
    with source.adapter_config() as config:
        reading, (tensors, marker) = source.start_reading(config), open_weights(source.found, config)
        return read_tensors(reading, tensors, config, marker, lists_its_layers=lists_its_layers)


def open_weights(path: Path, config: Mapping[str, Any]) -> tuple[Tensors, Mapping[str, Any]]:
    """A weights file, and its marker if we wrote it."""
    in_config = markers.read(config, CONFIG_FILE)  # a conversion in memory puts it there
    if path.suffix != ".safetensors":
        return read_pickled(path), in_config
    file = SafetensorsFile(path)
    return file, markers.read(file.metadata, path) or in_config


def read_tensors(
    reading: Reading,
    tensors: Tensors,
    config: Mapping[str, Any],
    marker: Mapping[str, Any],
    implied: Mapping[str, Any] | None = None,
    lists_its_layers: bool = True,
) -> Adapter:
    """Read PEFT-like tensors as an adapter. Its format is the one that the marker names, if it has one.

    `implied` has fields that held in training, but that the config lacks, and that no consumer will therefore see.
    """
    reading.note_unused("a file of whole tensors", CheckpointOptions)
    settings = PeftSettings({**config, **(implied or {})}, reading.alpha(config.get("lora_alpha"), "the config"))
    stated = reading.stated_choice(FindingKind.ROW_ORDER, "row_order", marker.get("row_order"), markers.NAME)
    # Whoever merged a Megatron trainer's shards may not have reordered the rows.
    from_megatron = any(map(is_megatron_trainers_key, tensors.infos))

    def stored_rows(site: Site, rows: Layout, pair: Pair) -> Layout:
        in_megatron = megatron.row_order(site).only(rows.parts)
        # Trainers that have keys of their own for experts run transformers' weights as they are.
        if (
            in_megatron == rows
            or is_expert_list(pair.module)
            or (site.experts and reading.stored.expert_keys == "native")
        ):
            return rows
        if stated:
            reading.stored.row_order = stated.value
            reading.evidence["row order"] = Evidence(str(stated.value), stated.evidence)
        elif site.experts or from_megatron:
            reading.findings.add(
                FindingKind.ROW_ORDER,
                f"nothing settles the row order of {next(iter(pair.b.values()))}: the file is not in PEFT's own form",
                f"Pass {option('row_order', 'hf')} if its rows are as transformers holds them, or "
                f"{option('row_order', 'megatron')} if gate rows are in a block of their own, as Megatron and SGLang "
                "have them.",
            )
        return in_megatron if reading.stored.row_order == "megatron" else rows

    read_pairs(reading, tensors, settings, stored_rows, marker)
    reading.undo(markers.permutation_in(marker, reading.spec.family))
    is_pefts = marker.get("format") == "peft" if marker else settings.is_pefts_own
    reading.stored.saved_by_peft = is_pefts and _has_pefts_modules(reading)
    if lists_its_layers and not marker:
        refuse_gaps(reading, settings)
    if not marker:
        undo_old_embedding_scale(reading, settings)
        undo_torchtunes_row_order(reading, settings)
    if not marker and (unlisted := list(strays(reading, settings))):
        reading.note(f"the config does not target {listing(unlisted, 2)}: PEFT skips these, and we keep them")
    return reading.finish(str(marker.get("format", "peft")), config)


def _has_pefts_modules(reading: Reading) -> bool:
    """Other trainers borrow its config too, but have modules and forms of their own."""
    return all(
        piece.name.startswith(PREFIX)
        and (
            piece.form == "fused"
            or (piece.form == "per-expert" and reading.spec.storage.separate_in_v4)
            or (piece.form == "plain" and piece.leaf in site.modules)
        )
        for site, pieces in reading.pieces.items()
        for piece in pieces
    )
