"""Reading what mlx-lm saves: its last adapter, or one of its snapshots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from ...adapter import Adapter, ExtraKind, Piece
from ...adapter.edits import Magnitude
from ...adapter.extras import ExtraSetting
from ...adapter.piece import Form
from ...algebra.lora import Lora
from ...common import dtypes
from ...common.notes import NamedOption
from ...common.spelling import option
from ...conversion import marker
from ...conversion.options import CheckpointOptions, LayoutOptions
from ...conversion.reading import Reading, finite
from ...conversion.source import CONFIG_FILE, Source
from ...errors import FindingKind, wrong_model
from ...models.names import ParsedName
from ...models.site import Role
from ...storage.documents import read_config
from ...storage.safetensors import SafetensorsFile
from .model_types import caveats, require_known
from .names import MAGNITUDE, WEIGHTS_FILE, A, B, MlxNames, factor_shapes
from .settings import MlxSettings, read_settings, require_lora

_DORA = {"use_dora": True}


def find_weights(path: Path) -> Path | None:
    """The weights file of a folder, or a snapshot that is named, unless the config beside it is PEFT's."""
    file = path / WEIGHTS_FILE if path.is_dir() else path
    if not (file.name.endswith(WEIGHTS_FILE) and file.exists()):
        return None
    config = file.with_name(CONFIG_FILE)
    return None if config.exists() and "peft_type" in read_config(config) else file


def read(source: Source) -> Adapter:
    """A weights file, with the config beside it."""
    with source.adapter_config() as config:
        require_lora(config)
        naming = {"base_model_name_or_path": config.get("model"), "revision": config.get("revision")}
        reading, file = source.start_reading(naming), SafetensorsFile(source.found)
    marker.read(file.metadata, source.found)  # it refuses a later version of ours
    require_known(reading.spec, f"Check {option('model')}. mlx_lm.fuse merges the adapter into its base.")
    settings = read_settings(reading, config)
    reading.stored.like_peft = False
    reading.note_unused("mlx-lm's files", LayoutOptions, CheckpointOptions)
    for note in caveats(reading.spec):
        reading.note(note)
    if "quantization" in reading.spec.config:
        reading.note("the base is quantised for MLX: for another tool, pass its original as ", NamedOption("model"))
    if settings.is_dora:
        reading.extras.append(ExtraSetting(name="the setting fine_tune_type", kind=ExtraKind.DORA, settings=_DORA))
    reading.read_keys(file.infos, partial(_read_keys, file, settings))
    return reading.finish("mlx", naming)


def _read_keys(file: SafetensorsFile, settings: MlxSettings, reading: Reading, keys: Collection[str]) -> None:
    leaves = (A, B, MAGNITUDE) if settings.is_dora else (A, B)
    by_module: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        name, _, leaf = key.rpartition(".")
        if leaf in leaves:
            by_module[name][leaf] = key
        else:
            advice = f"Check fine_tune_type in {CONFIG_FILE}. To drop it on purpose, name it in {option('exclude')}."
            reading.findings.add(FindingKind.UNKNOWN_KEY, f"{key} is no LoRA factor", advice)
    names = MlxNames(reading.spec)
    for name, own in by_module.items():
        key, module = next(iter(own.values())), names.parse(name)
        if missing := [leaf for leaf in leaves if leaf not in own]:
            advice = "The file is incomplete, or its config is another run's. Save it again."
            reading.findings.add(FindingKind.UNPAIRED, f"{key} has no {name}.{missing[0]}", advice)
        elif module is None:
            problem = f"{key} names no module of this {reading.spec.family} model"
            reading.findings.add(FindingKind.MODULE, problem, wrong_model())
        elif _shapes_fit(reading, file, own, module, settings.rank):
            _add_pair(reading, file, own, module, settings)
            if settings.is_dora:
                _add_magnitude(reading, file, own[MAGNITUDE], module)


def _shapes_fit(
    reading: Reading, file: SafetensorsFile, keys: Mapping[str, str], module: ParsedName, rank: int
) -> bool:
    site, rows = module.site, module.rows.rows
    found = file.infos[keys[A]].shape, file.infos[keys[B]].shape
    expected = factor_shapes(site, rows, rank)
    if found == expected:
        return True
    if len(found[0]) > 1 and found == factor_shapes(site, rows, own_rank := found[0][1]):
        problem = f"{keys[A]} has rank {own_rank}, but the adapter's config says {rank}"
        reading.findings.add(FindingKind.RANK, problem, "The config is another run's, so its scale may be too.")
    else:
        key, shape, needed = next(c for c in zip((keys[A], keys[B]), found, expected, strict=True) if c[1] != c[2])
        problem = f"{key} has shape {list(shape)}, but this model needs {list(needed)}"
        reading.findings.add(FindingKind.SHAPE, problem, wrong_model())
    return False


def _add_pair(
    reading: Reading, file: SafetensorsFile, keys: Mapping[str, str], module: ParsedName, settings: MlxSettings
) -> None:
    site, factors, (rank, scale, _) = module.site, (keys[A], keys[B]), settings
    dtype = reading.dtype_of({key: file.infos[key].dtype for key in factors})
    if dtype is None:
        return

    def load(experts: range) -> Lora:
        a, b = (finite(file.read(key, experts) if site.experts else file.stack([key]).mT, [key]) for key in factors)
        return Lora(a, b, scale).to(dtypes.to_torch(dtype))

    def load_transposed(experts: range) -> Lora:
        lora = load(experts)
        return Lora(lora.b.mT, lora.a.mT, scale)

    form: Form = "stacked" if site.experts else "plain"
    reading.add(site, Piece(keys[A].rpartition(".")[0], module.rows, rank, scale, dtype, load, form, keys[A]))
    if site.role is Role.EMBEDDING and reading.spec.tied:  # mlx-lm's embedding is its head too, adapter and all
        for head in (other for other in reading.spec.sites if other.role is Role.HEAD):
            name = head.name(head.leaf)
            reading.add(head, Piece(name, head.outputs, rank, scale, dtype, load_transposed, form, keys[B]))


def _add_magnitude(reading: Reading, file: SafetensorsFile, key: str, module: ParsedName) -> None:
    site, info = module.site, file.infos[key]
    if site.is_embedding or site.experts:
        problem = f"{key} is a DoRA magnitude along another axis than PEFT's"
        reading.findings.add(FindingKind.UNSUPPORTED, problem, "mlx_lm.fuse merges it into the base.")
    elif info.shape != (module.rows.rows,):
        problem = f"{key} has shape {list(info.shape)}, but this model needs {[module.rows.rows]}"
        reading.findings.add(FindingKind.SHAPE, problem, wrong_model())
    else:
        name = reading.spec.names.name(site, site.leaves(module.rows)[0])
        magnitude = Magnitude(
            name=f"{name}.lora_magnitude_vector",
            kind=ExtraKind.DORA_MAGNITUDE,
            settings=_DORA,
            tensor=f"{name}.weight",
            module=module,
            info=info,
            load=lambda rows: finite(file.read(key, rows), [key]),
        )
        reading.extras.append(magnitude)
