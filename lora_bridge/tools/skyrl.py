"""SkyRL's runs. With FSDP a step has a PEFT folder, and with Megatron rank files in `global_step_N/policy`."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..adapter.adapter import Adapter
from ..common.errors import BaseModelError, LoraBridgeError
from ..common.messages import option
from ..conversion.reading import Source
from ..megatron.checkpoint import start_reading_run
from ..megatron.layers import LAYOUT_FILE, split_settings
from ..megatron.model_types import megatron_model
from ..megatron.modules import OVERLAP
from ..megatron.rank_files import RankCoordinates, read_rank_files, with_layout
from ..megatron.runs import RunSettings, scalars, section
from ..megatron.topology import ParallelSizes
from ..pairs.fsdp import (
    BASE_CONFIG,
    FSDP_CONFIG,
    FSDP_EXPORT,
    RANK_FILES,
    open_rank_files,
    read_with_config,
    start_reading_step,
)
from ..pairs.read import open_weights, read_tensors
from ..storage.file_kinds import WEIGHTS_FILE
from ..storage.places import Place
from ..storage.safetensors import SafetensorsFile
from ..storage.torch_save import TorchSaveFile
from .tool import Reader, Tool, beside


def _find_export(place: Place) -> Place | None:
    """With FSDP: the weights file of the PEFT folder beside the rank files."""
    folders = (".", FSDP_EXPORT, f"policy/{FSDP_EXPORT}")
    for file in [place / inner / WEIGHTS_FILE for inner in folders] if place.is_dir() else [place]:
        is_export = (file.parent.name, file.name) == (FSDP_EXPORT, WEIGHTS_FILE)
        if is_export and file.exists() and (file.parent.parent / FSDP_CONFIG).exists():
            return file
    return None


def _rank_files_for(export: Place) -> list[Place]:
    """SkyRL 0.5 exports no tensors with the PEFT that it pins. Only then are these needed: they have the base too."""
    files = export.parent.parent.glob(RANK_FILES)
    return files if files and not SafetensorsFile(export.fetched()).infos else []


def _files_for_export(export: Place) -> list[Place]:
    return [*export.parent.parent.glob(FSDP_CONFIG, BASE_CONFIG), *_rank_files_for(export)]


def _read_export(source: Source) -> Adapter:
    """As PEFT's own, but the step has the base's config too, in case the base is on another machine."""
    role = source.place.parent.parent
    with source.adapter_config() as config:
        tensors, marker = open_weights(source.path, config)
    if not tensors.infos and role.glob(RANK_FILES):
        note = f"{source.place} has no tensors, so read the rank files in {role}"
        reading, shards, _ = open_rank_files(replace(source.noting(note), place=role, config=config))
        return read_with_config(reading, shards, config)
    return read_tensors(start_reading_step(source, config, role.path, of_one_file=True), tensors, config, marker)


_EXPORT_READER = Reader(_find_export, _read_export, "the trainer's PEFT export", _files_for_export)


_STATE = "trainer_state.pt"
_STATE_CLASSES = ("skyrl.train.config.sft_config.TrainOnWhat",)
_RANK_FILE = re.compile(r"adapter_tp(\d{1,4})_pp(\d{1,4})_cp\d+_dp\d+_ep(\d{1,4})_etp(\d{1,4})\.pt")


def _find_rank_files(place: Place) -> Place | None:
    """With Megatron: the folder of the rank files."""
    folders = [place.parent] if _RANK_FILE.fullmatch(place.name) else [place, place / "policy"]
    return next((folder for folder in folders if folder.matching(_RANK_FILE)), None)


def _read_rank_files(source: Source) -> Adapter:
    """The run's config is in the step's folder, as part of the trainer's state."""
    folder, state = source.path, source.place.parent.path / _STATE
    try:
        config = section(TorchSaveFile(state, _STATE_CLASSES).contents, "config") if state.exists() else {}
    except LoraBridgeError as error:
        if source.options.get("source_alpha") is None:
            advice = f"To do without it, pass {option('source_alpha')}."
            raise BaseModelError(error.findings[0].problem, *error.findings[0].advice, advice) from None
        config, source = {}, source.noting(f"not used: {error.findings[0].problem}")
    run = with_layout(_translate(config, state, folder), folder)
    reading = start_reading_run(source, run)
    if config:  # then what it does not set was left to Bridge
        run = replace(run, model={OVERLAP: megatron_model(reading.spec).overlaps_shared_experts, **run.model})

    def file_of(stage: int, rank: int, sizes: ParallelSizes) -> Path:
        tp, cp, dp = rank % sizes.tp, rank // sizes.tp % sizes.cp, rank // (sizes.tp * sizes.cp)
        ep, etp = rank // sizes.etp % sizes.ep, rank % sizes.etp
        return folder / f"adapter_tp{tp}_pp{stage}_cp{cp}_dp{dp}_ep{ep}_etp{etp}.pt"

    places = {
        file.path: RankCoordinates(*map(int, match.groups()))
        for file, match in source.place.matching(_RANK_FILE).items()
    }
    return read_rank_files(reading, run, places, file_of)


def _translate(config: Any, state: Path, folder: Path) -> RunSettings:
    policy = section(config, "trainer", "policy") or config  # supervised training has the same fields at the top
    lora, megatron = section(policy, "model", "lora"), section(policy, "megatron_config")
    peft = {
        "alpha": lora.get("alpha"),
        "dim": None if lora.get("init_adapter_path") else lora.get("rank"),  # that adapter sets each module's rank
        "normalize_moe_lora": section(megatron, "lora_config").get("normalize_moe_lora"),
        "share_expert_adapters": lora.get("share_expert_adapters"),
    }
    model = {**megatron, **section(megatron, "transformer_config_kwargs")}
    model["hf_model_id"] = section(policy, "model").get("path")
    base_config = folder / BASE_CONFIG
    return RunSettings(
        scalars(peft), split_settings(model), peft_file=state, model_file=_STATE, base_config=base_config
    )


_MEGATRON_FILES = ("adapter_tp*.pt", f"../{_STATE}", BASE_CONFIG, LAYOUT_FILE)
TOOL = Tool(
    runs=[_EXPORT_READER, Reader(_find_rank_files, _read_rank_files, "SkyRL's rank files", beside(*_MEGATRON_FILES))]
)
