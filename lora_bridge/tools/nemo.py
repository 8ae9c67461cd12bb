"""NVIDIA's trainers: NeMo Automodel, NeMo-RL and NeMo 2.

Automodel saves a PEFT folder whose config does not tell all, on its own or as NeMo-RL's policy. NeMo-RL's Megatron
policy has Bridge's checkpoint in `step_N/policy/weights`, and NeMo 2 has its own in a step's `weights`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..adapter.adapter import Adapter
from ..architectures.config import Config
from ..architectures.site import Role
from ..common.errors import FileError, FindingKind, LoraBridgeError
from ..common.lazy import torch
from ..common.messages import option
from ..conversion.reading import Reading, Source
from ..megatron.checkpoint import read_torch_dist
from ..megatron.modules import OVERLAP
from ..megatron.names import module_of
from ..megatron.runs import RUN_CONFIG, RunSettings, read_run, scalars, section
from ..pairs.names import FUSED_GATE_AND_UP
from ..pairs.read import open_weights, read_tensors
from ..pairs.settings import PeftSettings
from ..storage.documents import read_config, read_yaml
from ..storage.file_kinds import WEIGHTS_FILE
from ..storage.places import Place
from ..storage.tensors import Info, Tensors
from ..storage.torch_dist import TORCH_DIST_FILES
from .tool import Reader, Tool, beside

EXPERTS_PATTERN = r"experts\..+"  # for a config's rank_pattern

_AUTOMODEL_KEY = re.compile(r"(.+?)(?:\.moe)?\.experts\.lora_(gate_and_up|down)_([AB])")  # `moe` is its Gemma 4's
_AUTOMODEL_LEAVES = {"gate_and_up": FUSED_GATE_AND_UP, "down": "down_proj"}


def from_automodel(key: str) -> str | None:
    """PEFT's key for one of Automodel's own parameters for experts. None for any other key."""
    match = _AUTOMODEL_KEY.fullmatch(key)
    return f"{match[1]}.experts.{_AUTOMODEL_LEAVES[match[2]]}.lora_{match[3]}.weight" if match else None


_AUTOMODEL_CONFIG = "automodel_peft_config.json"
_INCOMPLETE = ".incomplete"  # in a step's folder, until it is whole
_FOLDERS = (".", "model", "weights/model", "policy/weights/model")  # the longer ones are NeMo-RL's
_ORIENTATIONS = {"peft-0.19.1": "standard", "peft-0.18": "transposed"}


class _StackedExperts:
    """A file in which Automodel's own parameters for experts appear under PEFT's names. It is a `Tensors`.

    For some families it saves them as it holds them: A as `[E, in, r]`, and B as `[E, r, out]`.
    """

    def __init__(self, file: Tensors) -> None:
        self._file, self.infos, self.native = file, dict(file.infos), dict[str, str]()
        for key, (dtype, shape) in file.infos.items():
            if len(shape) == 3 and (name := from_automodel(key)) and name not in self.infos:
                del self.infos[key]
                self.infos[name], self.native[name] = Info(dtype, (shape[0], shape[2], shape[1])), key

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        return torch.stack([self.read(key) for key in keys]) if keys[0] in self.native else self._file.stack(keys)

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        return self._file.read(self.native[key], rows).mT if key in self.native else self._file.read(key, rows)


def _find_automodel(place: Place) -> Place | None:
    """The weights file, which is written last and so may not be there."""
    if not place.is_dir():
        is_ours = place.name in (WEIGHTS_FILE, _AUTOMODEL_CONFIG) and (place.parent / _AUTOMODEL_CONFIG).exists()
        return place.parent / WEIGHTS_FILE if is_ours else None
    return next(
        (place / inner / WEIGHTS_FILE for inner in _FOLDERS if (place / inner / _AUTOMODEL_CONFIG).exists()), None
    )


def _read_automodel(source: Source) -> Adapter:
    """The weights, with the orientation and the experts' rank that Automodel's own config gives."""
    if (source.place.parent.parent / _INCOMPLETE).exists() or not source.path.exists():
        problem = f"Automodel has not finished writing {source.folder}"
        raise FileError(problem, "Wait for the save to end, or name an earlier step.")
    with source.adapter_config() as config:
        automodel_config, (file, marker) = (
            read_config(source.folder / _AUTOMODEL_CONFIG),
            open_weights(source.path, config),
        )
    reading, tensors = source.start_reading(config), _StackedExperts(file)
    if (layout := automodel_config.get("paramwrapper_layout")) is not None:
        reading.by_trainer["orientation"] = _ORIENTATIONS.get(str(layout), str(layout)), _AUTOMODEL_CONFIG
    if tensors.native:
        reading.stored.expert_keys = "native"
    implied = _expert_rank(reading, config) if automodel_config.get("moe_rank_scaling") and not marker else {}
    return read_tensors(reading, tensors, config, marker, implied)


def _expert_rank(reading: Reading, config: dict[str, Any]) -> dict[str, Any]:
    """The rank is shared out among the experts that a token goes to, and alpha stays."""
    if not reading.spec.experts:
        return {}
    active = Config(reading.spec.config).integer("num_experts_per_tok", "experts_per_token", "top_k_experts")
    rank = max(PeftSettings(config, reading.options.get("source_alpha")).rank // active, 1)
    return {"rank_pattern": {EXPERTS_PATTERN: rank}}


_AUTOMODEL_READER = Reader(_find_automodel, _read_automodel, "Automodel's adapter", beside(_AUTOMODEL_CONFIG))


_CONFIG = "config.yaml"
_ITERATION = re.compile(r"iter_\d+")


def _find_nemo_rl(step: Place) -> Place | None:
    """NeMo-RL's Megatron policy: a step's one iteration. Its number is not the step's."""
    iterations = list((step / "policy" / "weights").matching(_ITERATION))
    return iterations[0] if len(iterations) == 1 else None


def _read_nemo_rl(source: Source) -> Adapter:
    """Bridge's own record is of what ran, so the step's config only fills its gaps."""
    run, path = read_run(source.path), source.place.outwards(3)[-1].path / _CONFIG
    policy = section(read_yaml(path), "policy") if path.exists() else {}
    megatron = section(policy, "megatron_cfg")
    if policy and not run.peft:
        run = replace(run, peft=scalars(section(megatron, "peft")), peft_file=path)
    if policy.get("model_name") and not policy.get("pretrained_checkpoint"):  # it has imported that model itself
        run = replace(run, pretrained=None)
    if not run.model:
        run = replace(run, model=scalars(megatron), model_file=_CONFIG)
    # Bridge's name for the base is from when its weights were imported, perhaps on another machine.
    return read_torch_dist(
        source, replace(run, model={**run.model, **scalars({"hf_model_id": policy.get("model_name")})})
    )


_NEMO_RL_FILES = (*TORCH_DIST_FILES, RUN_CONFIG, f"../../../{_CONFIG}")
_NEMO_RL_READER = Reader(_find_nemo_rl, _read_nemo_rl, "NeMo-RL's Megatron checkpoint", beside(*_NEMO_RL_FILES))


_BASE_FILE, _SETTINGS = "adapter_metadata.json", "context/model.yaml"
_IMPORTED = re.compile(r".*/nemo/models/([\w.-]+/[\w.-]+)/?")  # where NeMo puts a model that it imports from the Hub


def _find_nemo2(step: Place) -> Place | None:
    """NeMo 2: the checkpoint of a step that was trained with an adapter."""
    return step / "weights" if (step / "weights" / _BASE_FILE).is_file() else None


def _read_nemo2(source: Source) -> Adapter:
    """The settings of the model and its LoRA are beside the checkpoint, in `context`."""
    path = source.place.parent.path / _SETTINGS
    model = read_yaml(path) if path.exists() else {}
    base = _IMPORTED.fullmatch(str(read_config(source.path / _BASE_FILE).get("model_ckpt_path")))
    if base and source.options.get("model") is None:
        source = source.noting(f"took {base[1]} as the base, from the path in {_BASE_FILE}")
    # The parallel sizes there are not those that ran, which the trainer's strategy sets later. The chunks show them.
    settings = {OVERLAP: section(model, "config").get(OVERLAP), "hf_model_id": base and base[1]}
    run = RunSettings(
        scalars(section(model, "model_transform")), scalars(settings), peft_file=path, model_file=path.name
    )
    adapter = read_torch_dist(source, run)
    for site, pieces in adapter.pieces.items():
        if site.role is Role.QKV and site.groups > 1 and any(piece.layout.rows < site.outputs.rows for piece in pieces):
            module = module_of(adapter.spec, site).name.rpartition(".")[2]
            raise LoraBridgeError(
                f"NeMo 2's CanonicalLoRA adds the outputs for q, k and v to the wrong rows of {module}, so no LoRA of "
                "q, k and v computes what it trained",
                f"Train with LoRA. {option('exclude', module)} keeps the rest, but loses what these have learnt.",
                kind=FindingKind.UNSUPPORTED,
            )
    return adapter


_NEMO2_READER = Reader(
    _find_nemo2, _read_nemo2, "NeMo 2's checkpoint", beside(*TORCH_DIST_FILES, _BASE_FILE, f"../{_SETTINGS}")
)


TOOL = Tool(runs=[_AUTOMODEL_READER, _NEMO_RL_READER, _NEMO2_READER])
