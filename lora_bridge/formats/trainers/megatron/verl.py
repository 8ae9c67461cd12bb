"""verl's Megatron engine, in its three layouts of a role's folder, such as `global_step_N/actor`.

0.9 has `model/dist_ckpt` and `model/huggingface`, 0.8 has both without `model`, and 0.7 has rank files in
`adapter_checkpoint`. Only Bridge's export, in `huggingface/adapter`, records alpha and the base's name.
"""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from ....adapter import Adapter
from ....conversion.format import Reader
from ....conversion.source import Source
from ....errors import FindingKind, LoraBridgeError
from ....storage.documents import read_config
from ...megatron.bridge.read import read_torch_dist, start_reading
from ...megatron.bridge.run import RUN_CONFIG, RunSettings, section
from ...peft.read import find_weights
from .exports import read_export, run_of_export
from .folders import matching
from .rank_files import RankCoordinates, read_rank_files, with_layout
from .sizes import SIZE_FIELDS, ParallelSizes, recorded_sizes
from .stages import LAYOUT_FILE, split_settings

_CHECKPOINT, _RANK_FILES, _EXPORT = "dist_ckpt", "adapter_checkpoint", "huggingface/adapter"
_SETTINGS, _MANIFEST = "transformer_config.json", "ckpt_contents.json"
_PARTS = ("model", "optimizer", "extra")
_WITHIN = re.compile(
    rf"(?:(?:{'|'.join(_PARTS)})/)?(?:(?:{_CHECKPOINT}|{_RANK_FILES})/(?:[^/]+\.\w+/|\.metadata/)?|huggingface/"
    rf"(?:adapter/(?:adapter_model\.\w+/)?)?)?|{_SETTINGS}/|{_MANIFEST}/"
)
_RANK_FILE = re.compile(r"mp_rank_(\d{2,4})(?:_(\d{3,4}))?(?:_(\d{3,4}))?_adapter\.pt")


def detect(path: Path) -> Path | None:
    """Megatron's own tensors, unless the path is the export or there is nothing else."""
    path = Path(os.path.abspath(path))
    role = _role_of(path)
    if role is None or os.path.exists(path / RUN_CONFIG):
        return None
    if path.name == _CHECKPOINT:  # Bridge's reader would claim it, though it be the optimizer's
        return path
    own, export = _own_tensors(role), find_weights(_model_folder(role) / _EXPORT)
    return export if export and (path in (export, export.parent) or not os.path.isdir(own)) else own


def read(source: Source) -> Adapter:
    """What `detect` has found."""
    role = _role_of(Path(os.path.abspath(source.found)))
    assert role
    run, own = _read_run(role), _own_tensors(role)
    if _model_folder(role) != role and not (role / _MANIFEST).exists():
        note = f"{role} has no {_MANIFEST}, which verl writes last: is this step still being written?"
        source = replace(source, notes=(*source.notes, note))

    def read_own() -> Adapter:
        if own.name == _CHECKPOINT:
            return read_torch_dist(replace(source, found=own), run)
        return _read_rank_files(replace(source, found=own), with_layout(run, own))

    if source.found.is_file():
        return read_export(source, run, lambda _: ParallelSizes(**recorded_sizes(run)), read_own)
    return read_own()


def _role_of(path: Path) -> Path | None:
    for folder in (path / "actor", path, *path.parents[:4]):
        inside = "".join(f"{part}/" for part in path.parts[len(folder.parts) :])
        if _WITHIN.fullmatch(inside) and folder.name not in _PARTS and _is_role(folder):
            return folder
    return None


def _is_role(folder: Path) -> bool:
    exported = os.path.exists(folder / _SETTINGS) and os.path.isdir(_model_folder(folder) / _EXPORT)
    return exported or os.path.isdir(_own_tensors(folder))


def _model_folder(role: Path) -> Path:
    return role / "model" if os.path.isdir(role / "model") else role


def _own_tensors(role: Path) -> Path:
    return role / _RANK_FILES if os.path.isdir(role / _RANK_FILES) else _model_folder(role) / _CHECKPOINT


def _read_run(role: Path) -> RunSettings:
    settings, manifest = (read_config(role / name) if (role / name).exists() else {} for name in (_SETTINGS, _MANIFEST))
    run, backend = run_of_export(_model_folder(role) / _EXPORT), section(manifest, "backend")
    return replace(
        run,
        model={**split_settings(settings), **run.model},
        model_file=_SETTINGS,
        base_config=_model_folder(role) / "huggingface" / "config.json",
        saves_base=bool(backend.get("peft") and backend.get("use_dist_checkpointing")),
    )


def _read_rank_files(source: Source, run: RunSettings) -> Adapter:
    """A name has the tensor rank, then the pipeline's and the experts', each only if there are several."""
    places, pp = {}, recorded_sizes(run).get("pp")
    for path, match in matching(source.found, _RANK_FILE).items():
        tp, *others = (int(number) for number in match.groups() if number)
        if len(others) == 1 and pp is None:
            raise LoraBridgeError(
                f"with no {_SETTINGS}, nothing says whether {path.name} is of a pipeline stage or of an expert rank",
                f"Copy that file from the run, or write {LAYOUT_FILE} in {source.found} with the run's "
                f"{SIZE_FIELDS['pp']}.",
                kind=FindingKind.PARALLELISM,
            )
        stage, ep = (0, *others) if len(others) == 1 and pp == 1 else (*others, 0, 0)[:2]
        places[path] = RankCoordinates(tp, stage, ep)
    if not places:
        raise LoraBridgeError(f"{source.found} has no mp_rank_*_adapter.pt", "Is this step still being written?")

    def file_of(stage: int, rank: int, sizes: ParallelSizes) -> Path:
        numbers = [f"{rank % sizes.tp:02}", *[f"{stage:03}"] * (sizes.pp > 1 or stage > 0)]
        numbers += [f"{rank // sizes.etp % sizes.ep:03}"] * (sizes.ep > 1)
        return source.found / f"mp_rank_{'_'.join(numbers)}_adapter.pt"

    return read_rank_files(start_reading(source, run), run, places, file_of)


_OF_THE_MODEL = (f"{_CHECKPOINT}/*", f"{_EXPORT}/adapter_*", "huggingface/config.json")
_HUB_FILES = (_SETTINGS, _MANIFEST, f"{_RANK_FILES}/*", *_OF_THE_MODEL, *(f"model/{name}" for name in _OF_THE_MODEL))
READER = Reader(detect, read, "verl's Megatron checkpoint", _HUB_FILES)
