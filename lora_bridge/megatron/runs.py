"""What a run records, in the terms of Bridge's run_config.yaml: its settings, its base, and its PEFT export."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..adapter.adapter import Adapter
from ..architectures.spec import ModelSpec
from ..common import limits
from ..common.errors import FileError, FindingKind, LoraBridgeError
from ..common.messages import option
from ..conversion import marker
from ..conversion.options import ModelLike, without
from ..conversion.reading import Source
from ..pairs.read import find_weights, read_file
from ..storage.documents import read_bounded, read_config, read_yaml
from ..storage.file_kinds import CONFIG_FILE, MODEL_CONFIG, is_named
from ..storage.hub import hub_id_of
from ..storage.places import Place
from ..storage.torch_dist import TORCH_DIST_FILES
from .model_types import megatron_model
from .modules import OVERLAP, LoraStyle, fault_of, follows_fc2_fault
from .names import EXPERT_FC2, SHARED_FC2, find_module
from .topology import SIZE_FIELDS, ParallelSizes

RUN_CONFIG = "run_config.yaml"
TRACKER = "latest_checkpointed_iteration.txt"
_SWITCHES = ("use_rslora", "normalize_moe_lora", "share_expert_adapters", OVERLAP)


@dataclass(frozen=True)
class RunSettings:
    """What a run has recorded. Other trainers' settings are translated into this.

    Attributes:
        peft: The fields of Bridge's LoRA, and ms-swift's `use_rslora`.
        model: The fields of Megatron's config, and the base's name.
        marker: Ours, if we wrote the checkpoint.
        peft_file: Where the trainer keeps `peft`, whether or not that file is there.
        model_file: The name of the file where it keeps `model`.
        base_config: The trainer's copy of the base's config.json, if it makes one.
        saves_base: The frozen weights are saved beside the adapter's.
        saves_slices: Each rank saves its parameters as it holds them, and so nothing puts rows back in order.
        is_fsdp: Megatron-FSDP saved it, and so the chunks show data parallelism too.
        pretrained: The checkpoint from which the trainer took the frozen weights.
        style: That of its LoRA modules.
    """

    peft: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    marker: Mapping[str, Any] = field(default_factory=dict)
    peft_file: Path = Path(RUN_CONFIG)
    model_file: str = RUN_CONFIG
    base_config: Path | None = None
    saves_base: bool = False
    saves_slices: bool = False
    is_fsdp: bool = False
    pretrained: str | None = None
    style: LoraStyle = field(default_factory=LoraStyle)

    def __post_init__(self) -> None:
        # The text "false" would count as true, and so change the scale.
        for file, fields in ((self.peft_file, self.peft), (self.model_file, self.model)):
            for name in _SWITCHES:
                if fields.get(name, False) not in (True, False):
                    problem = f"{file} gives {name} as {fields[name]!r}"
                    raise FileError(problem, "Write true or false, with no quotes.")

    @property
    def layers(self) -> Mapping[str, Any]:
        """The settings that tell how layers are numbered. Our marker names only the hybrid way."""
        return {"layer_numbering": "hf", **self.marker} if self.marker else self.model

    @property
    def naming(self) -> dict[str, Any]:
        """The base, as an adapter's config would record it."""
        return {
            "base_model_name_or_path": self.model.get("hf_model_id"),
            "revision": self.model.get("hf_model_revision"),
        }


def find_iteration(place: Place) -> Place | None:
    """The checkpoint that this folder is. A file stands for its checkpoint."""
    if not place.is_dir():
        return place.parent if is_named(place.name, (*TORCH_DIST_FILES, RUN_CONFIG)) else None
    if find_weights(place):  # a trainer's export, beside the checkpoint that it is from
        return None
    return place if place.glob(*TORCH_DIST_FILES) else None


def read_run(iteration: Path) -> RunSettings:
    """The config in an iteration's folder."""
    path = iteration / RUN_CONFIG
    if not path.exists():
        return RunSettings(peft_file=path)
    document = read_yaml(path)
    model = section(document, "model")
    # Builder-style configs nest the sizes, and the base's name.
    model = {**section(model, "transformer"), **section(model, "extra_checkpoint_metadata"), **scalars(model)}
    checkpoint = scalars(section(document, "checkpoint"))
    pretrained = checkpoint.get("pretrained_checkpoint")
    return RunSettings(
        scalars(section(document, "peft")),
        scalars(model),
        marker.read(_marker_only(document), path),
        path,
        is_fsdp=checkpoint.get("ckpt_format") == "fsdp_dtensor",
        pretrained=pretrained if isinstance(pretrained, str) else None,
    )


def section(document: Any, *names: str) -> Mapping[str, Any]:
    """The mapping under these nested names, or an empty one."""
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def scalars(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers, flags and strings. Printing anything else, such as a list of YAML aliases, could take for ever."""
    return {
        key: value for key, value in fields.items() if isinstance(key, str) and isinstance(value, str | int | float)
    }


def _marker_only(document: Mapping[str, Any]) -> Mapping[str, Any]:
    return {marker.KEY: scalars(section(document, marker.KEY))} if marker.KEY in document else {}


def recorded_sizes(run: RunSettings) -> Mapping[str, int]:
    """Those that the run records, by their names in `Sizes`."""
    sizes = {axis: run.model[field] for axis, field in SIZE_FIELDS.items() if field in run.model}
    for axis, size in sizes.items():
        if type(size) is not int or not 1 <= size <= limits.SHARDS:
            problem = f"{run.model_file} gives {SIZE_FIELDS[axis]} as {size!r}"
            raise LoraBridgeError(problem, "Copy that file from the run again.", kind=FindingKind.PARALLELISM)
    return {"etp": sizes["tp"], **sizes} if "tp" in sizes else sizes  # as in Megatron


_ITERATION = re.compile(r"iter_(\d{1,12})")
_IMPORTED = "iter_0000000"  # Bridge saves a model that it imports as step 0


class TrainedOn(NamedTuple):
    """A run that names the right base, or none. `doubt` says why the one that it names may not be that."""

    run: RunSettings
    doubt: str | None = None


def trained_on(run: RunSettings, model: ModelLike | None) -> TrainedOn:
    """It raises if the base is a fine-tuning that only Megatron holds, unless the user names a `model`."""
    if run.pretrained is None or run.pretrained == run.model.get("hf_model_id"):
        return TrainedOn(run)
    folder = Path(run.pretrained)
    if os.path.isfile(folder / MODEL_CONFIG):
        return TrainedOn(_naming(run, hub_id_of(folder) or str(folder)))
    if (step := _step_of(folder)) and model is None:
        raise LoraBridgeError(
            f"the run began from step {step} of {folder}, and not from {run.model.get('hf_model_id')} as published",
            f"Export that checkpoint with Bridge's AutoBridge.export_ckpt, and pass the folder as {option('model')}.",
            kind=FindingKind.BASE,
        )
    if step:
        return TrainedOn(_naming(run, None))
    if step == 0:
        imported = read_run(folder if folder.name == _IMPORTED else folder / _IMPORTED).model
        source = {name: imported.get(name) for name in ("hf_model_id", "hf_model_revision")}
        return TrainedOn(replace(run, model={**run.model, **source}) if source["hf_model_id"] else run)
    doubt = f"the run began from {folder}, which is not here: a merge or a server needs to be told which model that is"
    return TrainedOn(run, doubt if model is None else None)


def _naming(run: RunSettings, name: str | None) -> RunSettings:
    revision = None
    if name and not os.path.isabs(name) and "@" in name:
        name, _, revision = name.partition("@")
    return replace(run, model={**run.model, "hf_model_id": name, "hf_model_revision": revision})


def _step_of(folder: Path) -> int | None:
    if named := _ITERATION.fullmatch(folder.name):
        return int(named[1])
    if not os.path.isfile(folder / TRACKER):
        return None
    text = read_bounded(folder / TRACKER, limits.CONFIG_BYTES).strip()
    return int(text[:12]) if text.isdigit() else 0  # "release" is a model that has not been trained here


def with_base(source: Source, run: RunSettings) -> Source:
    """The source, with the run's copy of the base's config unless the user has named a model."""
    if source.options.get("model") is None and run.base_config and run.base_config.is_file():
        return replace(source, options=source.options | {"model": run.base_config})
    return source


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
    source: Source,
    run: RunSettings,
    sizes_of: Callable[[ModelSpec], ParallelSizes],
    read_without_export: Callable[[], Adapter],
) -> Adapter:
    """The export always holds `B A`. If Bridge may have computed otherwise, the checkpoint is read."""
    source, choice = with_base(source, run), source.options.get("expert_fc2")
    adapter = read_file(replace(source, options=without(source.options, "expert_fc2")), lists_its_layers=False)
    modules = [module for site in adapter.pieces if (module := find_module(adapter.spec, site))]
    for module in modules:
        if fault := fault_of(module):
            advice = fault._replace(module=module.site.leaf).advice  # the export has transformers' names
            raise LoraBridgeError(fault.problem, advice, kind=FindingKind.UNSUPPORTED)
    if second := [module for module in modules if module.name.endswith((EXPERT_FC2, SHARED_FC2))]:
        sizes = sizes_of(adapter.spec)
        overlaps = bool(run.model.get(OVERLAP, megatron_model(adapter.spec).overlaps_shared_experts))
        if any(follows_fc2_fault(module, sizes.of(module.site), overlaps, choice) for module in second):
            return read_without_export()
    return adapter
