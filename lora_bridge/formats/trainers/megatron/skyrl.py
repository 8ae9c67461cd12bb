"""SkyRL's Megatron backend: rank files in `global_step_N/policy`, and the run's config in `trainer_state.pt`."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....adapter import Adapter
from ....common.spelling import option
from ....conversion.format import Reader
from ....conversion.source import Source
from ....errors import LoraBridgeError
from ....storage.torch_save import TorchSaveFile
from ...megatron.bridge.modules import OVERLAP, overlaps_by_default
from ...megatron.bridge.read import start_reading
from ...megatron.bridge.run import RunSettings, scalars, section
from .folders import matching
from .rank_files import RankCoordinates, read_rank_files, with_layout
from .sizes import ParallelSizes
from .stages import LAYOUT_FILE, split_settings

_STATE, _BASE_CONFIG = "trainer_state.pt", "huggingface/config.json"
_STATE_CLASSES = ("skyrl.train.config.sft_config.TrainOnWhat",)
_RANK_FILE = re.compile(r"adapter_tp(\d{1,4})_pp(\d{1,4})_cp\d+_dp\d+_ep(\d{1,4})_etp(\d{1,4})\.pt")


def detect(path: Path) -> Path | None:
    """The folder of the rank files."""
    folders = [path.parent] if _RANK_FILE.fullmatch(path.name) else [path, path / "policy"]
    return next((folder for folder in folders if matching(folder, _RANK_FILE)), None)


def read(source: Source) -> Adapter:
    """What `detect` has found."""
    folder, state = source.found, Path(os.path.abspath(source.found)).parent / _STATE
    try:
        config = section(TorchSaveFile(state, _STATE_CLASSES).contents, "config") if state.exists() else {}
    except LoraBridgeError as error:
        if source.options.get("source_alpha") is None:
            advice = f"To do without it, pass {option('source_alpha')}."
            raise LoraBridgeError(error.findings[0].problem, *error.findings[0].advice, advice) from None
        config, source = {}, replace(source, notes=(*source.notes, f"not used: {error.findings[0].problem}"))
    run = with_layout(_translate(config, state, folder), folder)
    reading = start_reading(source, run)
    if config:  # then what it does not set was left to Bridge
        run = replace(run, model={OVERLAP: overlaps_by_default(reading.spec), **run.model})

    def file_of(stage: int, rank: int, sizes: ParallelSizes) -> Path:
        tp, cp, dp = rank % sizes.tp, rank // sizes.tp % sizes.cp, rank // (sizes.tp * sizes.cp)
        ep, etp = rank // sizes.etp % sizes.ep, rank % sizes.etp
        return folder / f"adapter_tp{tp}_pp{stage}_cp{cp}_dp{dp}_ep{ep}_etp{etp}.pt"

    places = {path: RankCoordinates(*map(int, match.groups())) for path, match in matching(folder, _RANK_FILE).items()}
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
    base_config = folder / _BASE_CONFIG
    return RunSettings(
        scalars(peft), split_settings(model), peft_file=state, model_file=_STATE, base_config=base_config
    )


READER = Reader(detect, read, "SkyRL's rank files", ("adapter_tp*.pt", _STATE, _BASE_CONFIG, LAYOUT_FILE))
