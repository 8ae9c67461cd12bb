"""A run's folder and its run_config.yaml."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....conversion import marker
from ....storage.documents import read_yaml
from ....storage.torch_dist import METADATA
from ...peft.read import find_weights

RUN_CONFIG = "run_config.yaml"
TRACKER = "latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Run:
    """The sections of a run_config.yaml that we need. verl saves none, and then all of these are empty."""

    peft: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    marker: Mapping[str, Any] = field(default_factory=dict)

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


def find_iteration(folder: Path) -> Path | None:
    """The checkpoint that this folder is. A file stands for its checkpoint."""
    if not folder.is_dir():
        is_ours = folder.suffix == ".distcp" or folder.name in (RUN_CONFIG, METADATA)
        return folder.parent if is_ours else None
    if find_weights(folder):  # a trainer's export, beside the checkpoint that it is from
        return None
    return folder if (folder / METADATA).exists() or any(folder.glob("*.distcp")) else None


def read_run(iteration: Path) -> Run:
    """The config in an iteration's folder."""
    path = iteration / RUN_CONFIG
    if not path.exists():
        return Run()
    document = read_yaml(path)
    model = _section(document, "model")
    # Builder-style configs nest the sizes, and the base's name.
    model = {**_section(model, "transformer"), **_section(model, "extra_checkpoint_metadata"), **_scalars(model)}
    return Run(_scalars(_section(document, "peft")), _scalars(model), marker.read(_marker_only(document), path))


def _section(document: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = document.get(name)
    return section if isinstance(section, dict) else {}


def _scalars(section: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing else is needed, and printing a list of YAML aliases could take for ever."""
    return {
        key: value for key, value in section.items() if isinstance(key, str) and isinstance(value, str | int | float)
    }


def _marker_only(document: Mapping[str, Any]) -> Mapping[str, Any]:
    return {marker.KEY: _scalars(_section(document, marker.KEY))} if marker.KEY in document else {}
