"""Reading what mlx-lm saves: its last adapter, or one of its snapshots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...adapter.adapter import Adapter
from ...adapter.extras import ExtraKind, ExtraSetting, Magnitude
from ...adapter.piece import Form, Piece
from ...algebra.lora import Lora, TorchLora
from ...architectures.names import ParsedName
from ...architectures.site import Role
from ...common import dtypes, limits
from ...common.errors import AdapterError, FindingKind, wrong_model
from ...common.messages import option
from ...common.notes import NamedOption
from ...conversion import marker
from ...conversion.options import CheckpointOptions, LayoutOptions, is_alpha
from ...conversion.reading import Reading, Source, finite
from ...storage.documents import read_config
from ...storage.file_kinds import CONFIG_FILE
from ...storage.places import Place
from ...storage.safetensors import SafetensorsFile
from .model_types import MAGNITUDE, MLX_WEIGHTS, A, B, MlxNames, caveats, factor_shapes, require_known

_DORA = {"use_dora": True}


def find_mlx_weights(place: Place) -> Place | None:
    """The weights file of a folder, or a snapshot that is named, unless the config beside it is PEFT's."""
    file = place / MLX_WEIGHTS if place.is_dir() else place
    if not (file.name.endswith(MLX_WEIGHTS) and file.exists()):
        return None
    config = file.parent / CONFIG_FILE
    return None if config.exists() and "peft_type" in read_config(config.fetched()) else file


def read(source: Source) -> Adapter:
    """A weights file, with the config beside it."""
    with source.adapter_config() as config:
        require_lora(config)
        naming = {"base_model_name_or_path": config.get("model"), "revision": config.get("revision")}
        reading, file = source.start_reading(naming), SafetensorsFile(source.path)
    marker.read(file.metadata, source.path)  # it refuses a later version of ours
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
    for name, of_module in by_module.items():
        key, module = next(iter(of_module.values())), names.parse(name)
        if missing := [leaf for leaf in leaves if leaf not in of_module]:
            advice = "The file is incomplete, or its config is another run's. Save it again."
            reading.findings.add(FindingKind.UNPAIRED, f"{key} has no {name}.{missing[0]}", advice)
        elif module is None:
            problem = f"{key} names no module of this {reading.spec.family} model"
            reading.findings.add(FindingKind.MODULE, problem, wrong_model())
        elif _shapes_fit(reading, file, of_module, module, settings.rank):
            _add_pair(reading, file, of_module, module, settings)
            if settings.is_dora:
                _add_magnitude(reading, file, of_module[MAGNITUDE], module)


def _shapes_fit(
    reading: Reading, file: SafetensorsFile, keys: Mapping[str, str], module: ParsedName, rank: int
) -> bool:
    site, rows = module.site, module.rows.rows
    found = file.infos[keys[A]].shape, file.infos[keys[B]].shape
    expected = factor_shapes(site, rows, rank)
    if found == expected:
        return True
    if len(found[0]) > 1 and found == factor_shapes(site, rows, stored_rank := found[0][1]):
        problem = f"{keys[A]} has rank {stored_rank}, but the adapter's config says {rank}"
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

    def load(experts: range) -> TorchLora:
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


PARAMETERS = "lora_parameters"
_RESTORE = "Copy the config from the training run."


class MlxSettings(NamedTuple):
    """What the factors mean. `scale` is the multiplier itself, and no alpha."""

    rank: int
    scale: float
    is_dora: bool


def require_lora(config: Mapping[str, Any]) -> None:
    """Raise if the run trained something else."""
    kind = config.get("fine_tune_type")
    if kind == "full":
        advice = "mlx_lm.fuse makes a whole model of them."
        raise AdapterError(f"{CONFIG_FILE} has the fine_tune_type 'full': these are weights, and no LoRA", advice)
    if kind not in (None, "lora", "dora"):
        raise AdapterError(f"{CONFIG_FILE} has the fine_tune_type {kind!r}, but must have lora or dora", _RESTORE)


def read_settings(reading: Reading, config: Mapping[str, Any]) -> MlxSettings:
    """A missing scale is never taken to be mlx-lm's default."""
    parameters = config.get(PARAMETERS)
    if not isinstance(parameters, Mapping):
        raise AdapterError(f"{CONFIG_FILE} has no {PARAMETERS}, which give the rank and the scale", _RESTORE)
    rank, scale = parameters.get("rank"), parameters.get("scale")
    if not isinstance(rank, int | float) or isinstance(rank, bool) or not 1 <= rank <= limits.RANK or rank % 1:
        problem = f"{CONFIG_FILE} has the rank {rank!r}, but must have a whole number from 1 to {limits.RANK}"
        raise AdapterError(problem, _RESTORE)
    recorded = scale * rank if scale is not None and is_alpha(scale) else None
    alpha = reading.alpha(recorded, "the config's scale times its rank")
    if alpha is None:
        raise AdapterError(
            f"{CONFIG_FILE} has the scale {scale!r}, but must have a number other than 0",
            f"{_RESTORE} Or pass the scale times the rank as {option('source_alpha')}.",
        )
    if parameters.get("alpha") is not None:
        reading.note(f"the alpha in {PARAMETERS} is ignored, as mlx-lm 0.32 ignores it: scale is the multiplier")
    is_dora = config.get("fine_tune_type") == "dora"
    return MlxSettings(int(rank), float(scale if scale and alpha == recorded else alpha / rank), is_dora)
