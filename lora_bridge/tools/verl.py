"""verl: its runs with FSDP and with Megatron, and the checkpoint and overrides that start its Megatron engine.

With Megatron, a role's folder, such as `global_step_N/actor`, has one of three layouts. 0.9 has `model/dist_ckpt` and
`model/huggingface`, 0.8 has both without `model`, and 0.7 has rank files in `adapter_checkpoint`. Only Bridge's export,
in `huggingface/adapter`, records alpha and the base's name.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..adapter.adapter import Adapter, Evidence
from ..common.errors import FileError, FindingKind, LoraBridgeError
from ..common.messages import shell_word
from ..common.versions import installed_version
from ..conversion.options import ParallelOptions, WriteOptions, is_alpha, pick
from ..conversion.plan import Plan
from ..conversion.reading import Source
from ..conversion.steps import ROLES
from ..megatron.bridge.predict import predict
from ..megatron.bridge.recipe import Recipe, recipe_for, trainer
from ..megatron.bridge.releases import OLDER_RELEASES, PACKAGE, release_of
from ..megatron.bridge.write import CHECKPOINT_KEYWORDS, ITERATION, plan_checkpoint, trainer_of_checkpoint
from ..megatron.checkpoint import read_torch_dist, start_reading_run
from ..megatron.layers import LAYOUT_FILE, split_settings
from ..megatron.model_types import megatron_support
from ..megatron.rank_files import RankCoordinates, read_rank_files, with_layout
from ..megatron.runs import RUN_CONFIG, RunSettings, read_export, recorded_sizes, run_of_export, section
from ..megatron.topology import SIZE_FIELDS, ParallelSizes
from ..pairs.fsdp import (
    BASE_CONFIG,
    FSDP_CONFIG,
    FSDP_EXPORT,
    FSDP_RANK_FILE,
    RANK_FILES,
    open_rank_files,
    read_with_config,
    read_without_config,
)
from ..pairs.read import find_weights
from ..storage.documents import read_config
from ..storage.file_kinds import CONFIG_FILE, VERL_OVERRIDES
from ..storage.places import Place
from .tool import Format, Reader, Tool, beside

_LORA_CONFIG = "lora_train_meta.json"
_STEP = re.compile(r"global_step_\d+")
_ROLES = (".", *ROLES)  # supervised training has no folder for the role


def _find_fsdp_files(place: Place) -> Place | None:
    """The folder of the rank files."""
    if not place.is_dir():
        is_ours = FSDP_RANK_FILE.fullmatch(place.name) or place.name in (FSDP_CONFIG, _LORA_CONFIG)
        return _find_fsdp_files(place.parent) if is_ours and place.parent.is_dir() else None
    return next((place / role for role in _ROLES if (place / role).matching(FSDP_RANK_FILE)), None)


def _read_fsdp_files(source: Source) -> Adapter:
    """With PEFT's config if the step has one, and otherwise with what verl records."""
    folder = source.folder
    reading, tensors, config = open_rank_files(source)
    if config is not None:
        return read_with_config(reading, tensors, config)
    no_alpha = f"it has no {_LORA_CONFIG}, as when the step is still being written"
    recorded = {}
    if (folder / _LORA_CONFIG).exists():
        fields = read_config(folder / _LORA_CONFIG)
        recorded = {name: fields[name] for name in ("r", "task_type") if fields.get(name)}
        is_supervised = _STEP.fullmatch(source.place.name) or source.place.glob("data_[0-9]*.pt")
        if is_alpha(fields.get("lora_alpha")) and not is_supervised:
            reading.by_trainer["source_alpha"] = fields["lora_alpha"], _LORA_CONFIG
        no_alpha = f"{_LORA_CONFIG} says {fields.get('lora_alpha')!r}, and verl cuts alpha to an integer there"
        if is_supervised:
            no_alpha = (
                f"verl's SFT trainer writes its setting model.lora_alpha into {_LORA_CONFIG}, here "
                f"{fields.get('lora_alpha')!r}, even if the run began from an adapter with another"
            )
        # verl sets neither itself, so they matter only to a run that began from another tool's adapter.
        why = "verl's own. It records no rsLoRA, and no fraction of alpha, for an adapter from lora_adapter_path"
        reading.evidence["scale"] = Evidence("alpha / r", why)
    return read_without_config(reading, tensors, recorded, folder, no_alpha)


_FSDP_FILES = (RANK_FILES, FSDP_CONFIG, _LORA_CONFIG, BASE_CONFIG, f"{FSDP_EXPORT}/{CONFIG_FILE}")
_FSDP_READER = Reader(_find_fsdp_files, _read_fsdp_files, "FSDP's rank files", beside(*_FSDP_FILES))


_CHECKPOINT, _RANK_FOLDER, _EXPORT = "dist_ckpt", "adapter_checkpoint", "huggingface/adapter"
_SETTINGS, _MANIFEST = "transformer_config.json", "ckpt_contents.json"
_PARTS = ("model", "optimizer", "extra")
_WITHIN = re.compile(
    rf"(?:(?:{'|'.join(_PARTS)})/)?(?:(?:{_CHECKPOINT}|{_RANK_FOLDER})/(?:[^/]+\.\w+/|\.metadata/)?|huggingface/"
    rf"(?:adapter/(?:adapter_model\.\w+/)?)?)?|{_SETTINGS}/|{_MANIFEST}/"
)
_RANK_FILE = re.compile(r"mp_rank_(\d{2,4})(?:_(\d{3,4}))?(?:_(\d{3,4}))?_adapter\.pt")


def _find_megatron_step(place: Place) -> Place | None:
    """Megatron's own tensors, unless the place is the export or there is nothing else."""
    role = _role_of(place)
    if role is None or (place / RUN_CONFIG).exists():
        return None
    if place.name == _CHECKPOINT:  # Bridge's reader would claim it, though it be the optimizer's
        return place
    tensors, export = _megatrons_tensors(role), find_weights(_model_folder(role) / _EXPORT)
    return export if export and (place in (export, export.parent) or not tensors.is_dir()) else tensors


def _read_megatron_step(source: Source) -> Adapter:
    """What `detect` has found."""
    role = _role_of(source.place)
    assert role
    run, tensors = _read_run(role), _megatrons_tensors(role)
    if _model_folder(role) != role and not (role / _MANIFEST).exists():
        source = source.noting(f"{role} has no {_MANIFEST}, which verl writes last: is this step still being written?")

    def read_without_export() -> Adapter:
        if tensors.name == _CHECKPOINT:
            return read_torch_dist(replace(source, place=tensors), run)
        return _read_rank_files(replace(source, place=tensors), with_layout(run, tensors.path))

    if source.place.is_file():
        return read_export(source, run, lambda _: ParallelSizes(**recorded_sizes(run)), read_without_export)
    return read_without_export()


def _files_for(found: Place) -> list[Place]:
    role = _role_of(found)
    assert role
    settings = [*role.glob(_SETTINGS, _MANIFEST), *_model_folder(role).glob(f"{_EXPORT}/{CONFIG_FILE}", BASE_CONFIG)]
    return [*settings, *_megatrons_tensors(role).glob("*")]


def _role_of(place: Place) -> Place | None:
    for folder in (place / "actor", *place.outwards(4)):
        inside = "".join(f"{part}/" for part in place.location.parts[len(folder.location.parts) :])
        if _WITHIN.fullmatch(inside) and folder.name not in _PARTS and _is_role(folder):
            return folder
    return None


def _is_role(folder: Place) -> bool:
    exported = (folder / _SETTINGS).exists() and (_model_folder(folder) / _EXPORT).is_dir()
    return exported or _megatrons_tensors(folder).is_dir()


def _model_folder(role: Place) -> Place:
    return role / "model" if (role / "model").is_dir() else role


def _megatrons_tensors(role: Place) -> Place:
    return role / _RANK_FOLDER if (role / _RANK_FOLDER).is_dir() else _model_folder(role) / _CHECKPOINT


def _read_run(role: Place) -> RunSettings:
    settings, manifest = (
        read_config(role.path / name) if (role / name).exists() else {} for name in (_SETTINGS, _MANIFEST)
    )
    run, backend = run_of_export(_model_folder(role).path / _EXPORT), section(manifest, "backend")
    return replace(
        run,
        model={**split_settings(settings), **run.model},
        model_file=_SETTINGS,
        base_config=_model_folder(role).path / BASE_CONFIG,
        saves_base=bool(backend.get("peft") and backend.get("use_dist_checkpointing")),
    )


def _read_rank_files(source: Source, run: RunSettings) -> Adapter:
    """A name has the tensor rank, then the pipeline's and the experts', each only if there are several."""
    places, pp = {}, recorded_sizes(run).get("pp")
    for file, match in source.place.matching(_RANK_FILE).items():
        tp, *others = (int(number) for number in match.groups() if number)
        if len(others) == 1 and pp is None:
            raise LoraBridgeError(
                f"with no {_SETTINGS}, nothing says whether {file.name} is of a pipeline stage or of an expert rank",
                f"Copy that file from the run, or write {LAYOUT_FILE} in {source.path} with the run's "
                f"{SIZE_FIELDS['pp']}.",
                kind=FindingKind.PARALLELISM,
            )
        stage, ep = (0, *others) if len(others) == 1 and pp == 1 else (*others, 0, 0)[:2]
        places[file.path] = RankCoordinates(tp, stage, ep)
    if not places:
        raise FileError(f"{source.path} has no mp_rank_*_adapter.pt", "Is this step still being written?")

    def file_of(stage: int, rank: int, sizes: ParallelSizes) -> Path:
        numbers = [f"{rank % sizes.tp:02}", *[f"{stage:03}"] * (sizes.pp > 1 or stage > 0)]
        numbers += [f"{rank // sizes.etp % sizes.ep:03}"] * (sizes.ep > 1)
        return source.path / f"mp_rank_{'_'.join(numbers)}_adapter.pt"

    return read_rank_files(start_reading_run(source, run), run, places, file_of)


_MEGATRON_READER = Reader(_find_megatron_step, _read_megatron_step, "verl's Megatron checkpoint", _files_for)


PINNED_BRIDGE = "0.5.2"  # by verl 0.9
_MODEL, _ENGINE = "actor_rollout_ref.model", "actor_rollout_ref.actor.megatron"


def with_its_bridge(options: WriteOptions) -> WriteOptions:
    """The options, naming the release that the user does, or the one beside an installed verl, or the pinned one."""
    installed = installed_version(PACKAGE) if installed_version("verl") else None
    return options | {"bridge_version": options.get("bridge_version") or installed or PINNED_BRIDGE}


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """The checkpoint, and the words to add to verl's command."""
    options = with_its_bridge(options)
    recipe = recipe_for(adapter, options, trainer(options).holds(adapter))
    overrides = partial(_overrides, recipe, options)
    return replace(plan_checkpoint(recipe, options), next_step=overrides, next_step_file=VERL_OVERRIDES)


def _overrides(recipe: Recipe, options: WriteOptions, path: str) -> str:
    """verl's loader asks only for the modules that these build, and passes over the rest in silence."""
    lora = {"type": recipe.choice.type, "rank": recipe.choice.dim, **recipe.lora, "adapter_path": f"{path}/{ITERATION}"}
    del lora["dim"]
    settings: dict[str, Any] = {f"{_MODEL}.path": recipe.new_base} if recipe.new_base else {}
    settings |= {f"{_MODEL}.lora.{name}": value for name, value in lora.items()}
    model = {SIZE_FIELDS[keyword]: size for keyword, size in pick(ParallelOptions, options).items()}
    if recipe.mixing_module:  # verl has sequence parallelism on
        model[SIZE_FIELDS["tp"]] = 1
    for name, value in (model | dict(recipe.model)).items():
        settings[
            f"{_ENGINE}.{name}" if name in SIZE_FIELDS.values() else f"{_ENGINE}.override_transformer_config.{name}"
        ] = value
    # With ++, Hydra takes a key whether or not the config has it.
    return " \\\n".join(shell_word(f"++{name}={_for_hydra(value)}") for name, value in settings.items())


def _for_hydra(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_for_hydra, value))}]"
    if not isinstance(value, str):
        return repr(value)
    text = re.sub(r"(\\*)(\$\{)", r"\1\1\\\2", value)  # or OmegaConf would fill it in
    return '"' + re.sub(r'(\\*)("|\Z)', lambda end: 2 * end[1] + ('\\"' if end[2] else ""), text) + '"'


TOOL = Tool(
    format=Format(
        plan=plan,
        write_options=CHECKPOINT_KEYWORDS,
        predict=lambda adapter, options: predict(adapter, with_its_bridge(options), in_verl=True),
        for_training=True,
        carries_mtp=True,
        trainer=lambda options: trainer_of_checkpoint(with_its_bridge(options)),
        needs_router_biases=lambda options: release_of(with_its_bridge(options)).saves_router_biases,
        support=partial(megatron_support, release=OLDER_RELEASES[0].name),
    ),
    runs=[_FSDP_READER, _MEGATRON_READER],
)
