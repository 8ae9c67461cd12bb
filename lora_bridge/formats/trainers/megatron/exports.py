"""Bridge's PEFT export, which verl and miles save beside Megatron's own tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ....adapter import Adapter
from ....conversion.options import without
from ....conversion.source import CONFIG_FILE, Source
from ....models.spec import ModelSpec
from ....storage.documents import read_config
from ...megatron.bridge.modules import FC2_ROLES, OVERLAP, follows_fc2_fault, overlaps_by_default
from ...megatron.bridge.read import with_base
from ...megatron.bridge.run import RunSettings, scalars
from ...peft.read import read as read_peft
from .sizes import ParallelSizes


def run_of_export(folder: Path) -> RunSettings:
    """What the export's config records of the run. It is empty if there is none."""
    path = folder / CONFIG_FILE
    config = read_config(path) if path.exists() else {}
    lora = {
        "_target_": "DoRA" if config.get("use_dora") else "LoRA",
        "alpha": config.get("lora_alpha"),
        "dim": None if config.get("rank_pattern") else config.get("r"),
    }
    return RunSettings(scalars(lora), scalars({"hf_model_id": config.get("base_model_name_or_path")}), peft_file=path)


def read_export(
    source: Source, run: RunSettings, sizes_of: Callable[[ModelSpec], ParallelSizes], read_own: Callable[[], Adapter]
) -> Adapter:
    """The export always holds `B A`. Where Bridge may have computed something else, `read_own` can give that."""
    source, choice = with_base(source, run), source.options.get("expert_fc2")
    adapter = read_peft(replace(source, options=without(source.options, "expert_fc2")), lists_its_layers=False)
    if sites := [site for site in adapter.pieces if site.role in FC2_ROLES]:
        sizes, overlaps = sizes_of(adapter.spec), run.model.get(OVERLAP, overlaps_by_default(adapter.spec))
        if any(follows_fc2_fault(site, sizes.of(site), bool(overlaps), choice) for site in sites):
            return read_own()
    return adapter
