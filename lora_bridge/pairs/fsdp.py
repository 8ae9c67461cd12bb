"""A PeftModel's state dict that a trainer saved to resume from, without PEFT's config and perhaps with the base.

verl and SkyRL save it as a file for each rank, with a copy of the base's config beside them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..adapter.adapter import Adapter
from ..architectures.site import Role
from ..common import limits
from ..common.errors import AdapterError, FileError, LoraBridgeError
from ..common.messages import listing, option
from ..common.notes import NamedOption
from ..conversion.base_model import recorded_base
from ..conversion.options import is_alpha
from ..conversion.reading import Reading, Source
from ..storage.documents import read_config
from ..storage.file_kinds import CONFIG_FILE
from ..storage.fsdp import FsdpShards
from ..storage.places import LocalPlace, Place
from ..storage.tensors import Tensors
from .names import FUSED_GATE_AND_UP, INNER, has_adapter_name, parse_keys
from .read import read_tensors
from .settings import PeftSettings

_OF_THE_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_delta)(\.|$)")


def adapter_keys(keys: Collection[str], config: Mapping[str, Any] | None) -> list[str]:
    """Those that are not the frozen base's. Where PEFT has made the choice, and so dropped `.default`, that is all."""
    trains_biases = (config or {}).get("bias") in ("all", "lora_only")
    adapter_keys = [key for key in keys if _OF_THE_ADAPTER.search(key) or (trains_biases and key.endswith("bias"))]
    is_raw = all(has_adapter_name(key) for key in adapter_keys if ".lora_A." in key)
    return adapter_keys if is_raw else list(keys)


@contextmanager
def peft_config(source: Source, folders: Sequence[Path]) -> Iterator[dict[str, Any] | None]:
    """PEFT's own config, if the user has given one or one of these folders has it. Open the weights within this."""
    folder = next((folder for folder in folders if (folder / CONFIG_FILE).exists()), None)
    if folder is None and source.config is None:
        yield None
        return
    with replace(source, place=LocalPlace(folder) if folder else source.place).adapter_config() as config:
        yield config


def require_lora(tensors: Tensors, folder: Path) -> None:
    """Refuse the checkpoint of a run that trained no adapter."""
    if not tensors.infos:
        raise AdapterError(f"{folder} has no LoRA tensors", "It is a whole model, from training without an adapter.")


def read_with_config(reading: Reading, tensors: Tensors, config: Mapping[str, Any]) -> Adapter:
    """The config may be as the user wrote it, from before PEFT fitted it to the model."""
    reading.stored.kind = "checkpoint"
    settings = PeftSettings(config, reading.alpha(config.get("lora_alpha"), "the config"))
    names_parameter = any(name.endswith(FUSED_GATE_AND_UP) for name in settings.parameters)
    is_doubled = not (settings.patterned or names_parameter) and _ranks(reading, tensors)[1] == {2 * settings.rank}
    return read_tensors(reading, tensors, config, {}, _doubled(settings.rank, settings.alpha) if is_doubled else {})


def read_without_config(
    reading: Reading, tensors: Tensors, recorded: Mapping[str, Any], folder: Path, no_alpha: str
) -> Adapter:
    """Read with one scale for all modules. `recorded` has those of the config's fields that the trainer keeps.

    Alpha is the option's or the trainer's. `no_alpha` says why the trainer may have given none.
    """
    reading.stored.kind = "checkpoint"
    way_out = f"Put the run's {CONFIG_FILE}, which LoraConfig.save_pretrained writes, in {folder}"
    alpha = reading.alpha(None, "the config")
    if not is_alpha(alpha):
        problem = f"nothing in {folder} gives alpha: {no_alpha}"
        raise AdapterError(problem, f"{way_out}, or pass {option('source_alpha')}.")
    plain, fused_gate_up = _ranks(reading, tensors)
    config = {"r": min(plain or fused_gate_up or {1}), **recorded}
    rank = PeftSettings(config, alpha).rank
    is_doubled = fused_gate_up == {2 * rank}
    if others := (plain if is_doubled else plain | fused_gate_up) - {rank}:
        problem = f"modules in {folder} have rank {listing(sorted(others))}, where {rank} was expected of them all"
        raise AdapterError(problem, f"Their scales are in rank_pattern and alpha_pattern. {way_out}.")
    if "r" not in recorded:
        reading.note(f"with no {CONFIG_FILE}, every scale is taken as {alpha:g} / {rank}: no rsLoRA or alpha_pattern")
    return read_tensors(reading, tensors, config, {}, _doubled(rank, alpha) if is_doubled else {})


def _doubled(rank: int, alpha: float) -> dict[str, Any]:
    """Asked for the experts' gate and up, PEFT adapts their one parameter at twice the rank and alpha."""
    pattern = rf"experts\.{FUSED_GATE_AND_UP}"
    return {"rank_pattern": {pattern: 2 * rank}, "alpha_pattern": {pattern: 2 * alpha}}


def _ranks(reading: Reading, tensors: Tensors) -> tuple[set[int], set[int]]:
    """Those of all other modules, and those of the fused experts' gate and up."""
    plain, fused_gate_up = set[int](), set[int]()
    for pair in parse_keys(key for key in tensors.infos if not reading.excluded(key)).pairs:
        sites = reading.spec.names.experts_under(pair.module.removesuffix(INNER))
        for expert in pair.a.keys() & pair.b.keys():
            a, b = tensors.infos[pair.a[expert]].shape, tensors.infos[pair.b[expert]].shape
            if min(len(a), len(b)) < 2:
                continue  # reading names it
            if not sites:
                plain.add(a[0])
            for site in (site for site in sites if sorted((a[1], b[0])) == sorted((site.inputs, site.outputs.rows))):
                (fused_gate_up if site.role is Role.EXPERTS_IN else plain).add(a[0] // site.experts)
    return plain, fused_gate_up


BASE_CONFIG = "huggingface/config.json"


def start_reading_step(source: Source, config: Mapping[str, Any], role: Path, of_one_file: bool) -> Reading:
    """Take the base that is stated or recorded. If there is none to be had, the copy in the `role`'s folder will do."""
    try:
        return source.start_reading(config, of_one_file)
    except LoraBridgeError:
        if source.options.get("model") is not None or not (role / BASE_CONFIG).exists():
            raise
    saved = read_config(role / BASE_CONFIG)
    # That folder cannot be served, so it must not become the base's name. Only older transformers saves the name.
    named = config if recorded_base(config) else {"base_model_name_or_path": saved.get("_name_or_path")}
    reading = replace(source, options=source.options | {"model": saved}).start_reading(named, of_one_file)
    if not recorded_base(named):
        reading.note("the run has its base's config, but not its name: pass ", NamedOption("model"), " to record that")
    return reading


FSDP_EXPORT = "lora_adapter"  # PEFT's folder, which SkyRL and early releases of verl add
FSDP_CONFIG = "fsdp_config.json"
RANK_FILES = "model_world_size_*_rank_*.pt"
FSDP_RANK_FILE = re.compile(r"model_world_size_([1-9]\d{0,8})_rank_\d+\.pt")


def _rank_files(place: Place) -> list[Path]:
    """Those of the world size that the step records. A run that was restarted may have left others."""
    folder, sizes = place.path, {int(match[1]) for match in place.matching(FSDP_RANK_FILE).values()}
    world_size = read_config(folder / FSDP_CONFIG).get("world_size") if (folder / FSDP_CONFIG).exists() else None
    if world_size is None and len(sizes) == 1:
        (world_size,) = sizes
    if type(world_size) is not int or world_size not in sizes or world_size > limits.SHARDS:
        stated = f"{FSDP_CONFIG} says {world_size!r}" if world_size else f"no {FSDP_CONFIG} says which is meant"
        problem = f"the rank files in {folder} are of world size {listing(sorted(sizes))}, but {stated}"
        raise FileError(problem, "They are from different saves. Copy the step again, or name another.")
    files = [folder / f"model_world_size_{world_size}_rank_{rank}.pt" for rank in range(world_size)]
    if missing := [file.name for file in files if not file.exists()]:
        raise FileError(
            f"{folder} lacks {listing(missing, 4)}",
            "If the step is still being written, wait, or name an earlier one. Otherwise copy every node's files here.",
        )
    return files


def open_rank_files(source: Source) -> tuple[Reading, FsdpShards, dict[str, Any] | None]:
    """The adapter's shards, and PEFT's config if the step has one. The base's weights between them are not read."""
    folder = source.folder
    with peft_config(source, [folder, folder / FSDP_EXPORT]) as config:
        files = _rank_files(source.place)
        tensors = FsdpShards(files, partial(adapter_keys, config=config))
    require_lora(tensors, folder)
    reading = start_reading_step(source, config or {}, folder, of_one_file=False)
    if not tensors.is_replicated:
        reading.refuse_stale(files)
    return reading, tensors, config
