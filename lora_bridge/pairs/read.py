"""One file or state dict of PEFT-like keys: PEFT's own, another trainer's, or a serving export."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..adapter.adapter import Adapter, Evidence, Origin
from ..algebra.layout import Layout
from ..architectures.names import is_expert_list
from ..architectures.site import Site
from ..common.errors import FindingKind, UsageError
from ..common.lazy import torch
from ..common.messages import listing, option
from ..conversion import marker as markers
from ..conversion.base_model import as_dict, find_base
from ..conversion.options import CheckpointOptions, ConfigLike, ReadOptions
from ..conversion.reading import Reading, Source
from ..storage.file_kinds import CONFIG_FILE, WEIGHTS_FILE
from ..storage.places import Place
from ..storage.safetensors import SafetensorsFile
from ..storage.tensors import MemoryTensors, Tensors, read_pickled
from .names import PREFIX, Pair, in_model, is_megatron_trainers_key
from .old_writers import undo_old_embedding_scale, undo_torchtunes_row_order
from .read_pairs import read_pairs
from .settings import PeftSettings

WEIGHTS_FILES = (WEIGHTS_FILE, "adapter_model.bin")  # PEFT reads the first of these that a folder has


def find_weights(folder: Place) -> Place | None:
    """The weights file of a folder."""
    return next((folder / name for name in WEIGHTS_FILES if (folder / name).exists()), None)


def read_file(source: Source, lists_its_layers: bool = True) -> Adapter:
    """A weights file, with the config beside it. Unless that `lists_its_layers`, it cannot show that some are lost."""
    with source.adapter_config() as config:
        reading = source.start_reading(config)
        tensors, marker = open_weights(source.path, config)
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
        in_megatron = site.grouped_rows.only(rows.parts)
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


def read_state_dict(
    tensors: Mapping[str, torch.Tensor],
    config: ConfigLike | None,
    options: ReadOptions,
    one_of_several: bool = False,
    read: Callable[[Reading, Tensors, Mapping[str, Any], Mapping[str, Any]], Adapter] = read_tensors,
    live_config: Mapping[str, Any] | None = None,
) -> Adapter:
    """Read tensors in memory as an adapter, without copying them. Another writer's have their own `read`."""
    if config is None:
        advice = "Give open_adapter the state dict and a LoraConfig, or a dict with r and lora_alpha."
        raise UsageError("a state dict needs its adapter config", advice)
    fields, in_memory = as_dict(config), MemoryTensors(tensors)
    base = find_base(options.get("model"), fields)
    device = next((value.device for value in tensors.values()), None)
    origin = Origin(model_folder=base.folder, device=device, live_config=live_config)
    reading = Reading(base, options, origin, one_of_several)
    return read(reading, in_memory, fields, markers.read(fields, "the config"))


def refuse_gaps(reading: Reading, settings: PeftSettings) -> None:
    """Refuse targeted modules with no tensors, though other layers have them: the mark of a lost pipeline stage."""
    if not reading.findings.all() and (lost := list(_gaps(reading, settings))):
        reading.refuse_unless(
            "missing-layers",
            FindingKind.COVERAGE,
            f"the adapter lacks {listing(lost, 2)}, though its config targets them and other layers have them",
            "A pipeline stage was probably not saved. Save the adapter again, from all ranks.",
        )


def _gaps(reading: Reading, settings: PeftSettings) -> Iterator[str]:
    adapted = {
        site: {part for piece in pieces for part in piece.layout.parts} for site, pieces in reading.pieces.items()
    }
    somewhere = {(site.tower, site.role, part) for site, parts in adapted.items() for part in parts}
    for site in reading.spec.sites:
        for leaf, rows in site.separate.items():
            is_gap = (site.tower, site.role, rows.parts[0]) in somewhere and rows.parts[0] not in adapted.get(site, ())
            if is_gap and _is_targeted(reading, settings, site, leaf):
                name = reading.spec.names.name(site, leaf)
                if not reading.selection.leaves_out(reading.spec, site, rows):
                    yield name


def strays(reading: Reading, settings: PeftSettings) -> Iterator[str]:
    """Modules with tensors that the config does not target. PEFT skips them, and vLLM applies them."""
    for site, pieces in reading.pieces.items() if settings.modules else ():
        for piece in pieces:
            if site.experts or piece.leaf not in site.modules:
                continue
            names = (in_model(piece.name), reading.spec.names.name(site, piece.leaf))
            if not any(settings.targets_module(name) or settings.targets_parameter(f"{name}.weight") for name in names):
                yield piece.name


def _is_targeted(reading: Reading, settings: PeftSettings, site: Site, leaf: str) -> bool:
    names = reading.spec.names
    if not site.experts:
        return settings.targets_module(names.name(site, leaf))
    parameter = names.name(site, site.leaf)
    modules = names.name(site, leaf, expert=0), parameter.rpartition(".")[0]
    return settings.targets_parameter(parameter) or any(map(settings.targets_module, modules))
