"""NeMo 2: a step has the checkpoint in `weights`, and the settings of the model and its LoRA in `context`."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from ....adapter import Adapter
from ....common.spelling import option
from ....conversion.format import Reader
from ....conversion.source import Source
from ....errors import FindingKind, LoraBridgeError
from ....models.site import Role
from ....storage.documents import read_config, read_yaml
from ....storage.torch_dist import METADATA
from ...megatron.bridge.modules import OVERLAP
from ...megatron.bridge.read import read_torch_dist
from ...megatron.bridge.run import RunSettings, scalars, section
from ...megatron.names import module_name

_BASE_FILE, _SETTINGS = "adapter_metadata.json", "context/model.yaml"
_IMPORTED = re.compile(r".*/nemo/models/([\w.-]+/[\w.-]+)/?")  # where NeMo puts a model that it imports from the Hub


def detect(path: Path) -> Path | None:
    """The checkpoint of a step that was trained with an adapter."""
    return path / "weights" if os.path.isfile(path / "weights" / _BASE_FILE) else None


def read(source: Source) -> Adapter:
    """What `detect` has found."""
    path = Path(os.path.abspath(source.found)).parent / _SETTINGS
    model = read_yaml(path) if path.exists() else {}
    base = _IMPORTED.fullmatch(str(read_config(source.found / _BASE_FILE).get("model_ckpt_path")))
    if base and source.options.get("model") is None:
        source = replace(source, notes=(*source.notes, f"took {base[1]} as the base, from the path in {_BASE_FILE}"))
    # The parallel sizes there are not those that ran, which the trainer's strategy sets later. The chunks show them.
    settings = {OVERLAP: section(model, "config").get(OVERLAP), "hf_model_id": base and base[1]}
    run = RunSettings(
        scalars(section(model, "model_transform")), scalars(settings), peft_file=path, model_file=path.name
    )
    adapter = read_torch_dist(source, run)
    for site, pieces in adapter.pieces.items():
        if site.role is Role.QKV and site.groups > 1 and any(piece.layout.rows < site.outputs.rows for piece in pieces):
            module = module_name(site).rpartition(".")[2]
            raise LoraBridgeError(
                f"NeMo 2's CanonicalLoRA adds the outputs for q, k and v to the wrong rows of {module}, so no LoRA of "
                "q, k and v computes what it trained",
                f"Train with LoRA. {option('exclude', module)} keeps the rest, but loses what these have learnt.",
                kind=FindingKind.UNSUPPORTED,
            )
    return adapter


_HUB_FILES = (_SETTINGS, *(f"weights/{name}" for name in (_BASE_FILE, METADATA, "*.distcp")))
READER = Reader(detect, read, "NeMo 2's checkpoint", _HUB_FILES)
