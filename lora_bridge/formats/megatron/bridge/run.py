"""A run's folder and its run_config.yaml."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....common.text import listing
from ....conversion import marker
from ....errors import LoraBridgeError
from ....storage.documents import read_bounded, read_yaml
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
    def naming(self) -> dict[str, Any]:
        """The base, as an adapter's config would record it."""
        return {
            "base_model_name_or_path": self.model.get("hf_model_id"),
            "revision": self.model.get("hf_model_revision"),
        }


def find_iteration(folder: Path) -> Path | None:
    """The checkpoint that this folder is, or that it holds as the root of a run. A file stands for its checkpoint."""
    if not folder.is_dir():
        is_ours = folder.suffix == ".distcp" or folder.name in (RUN_CONFIG, METADATA)
        return folder.parent if is_ours else None
    if find_weights(folder):  # a trainer's export, beside the checkpoint that it is from
        return None
    if (folder / METADATA).exists() or any(folder.glob("*.distcp")):
        return folder
    if (folder / TRACKER).exists():
        latest = read_bounded(folder / TRACKER, 1000).decode("utf-8-sig", errors="replace").strip()
        name = f"iter_{int(latest):07d}" if latest.isdecimal() else "release"
        if not (latest.isdecimal() or latest == "release") or not (folder / name).is_dir():
            raise LoraBridgeError(f"{folder / TRACKER} says {latest!r}, which is not there", "Name an iter_N folder.")
        return folder / name
    iterations = sorted(path for path in folder.glob("iter_*") if path.is_dir())
    if len(iterations) > 1:
        names = listing(path.name for path in reversed(iterations))
        raise LoraBridgeError(f"{folder} has no {TRACKER}, and holds {names}", f"Choose one, such as {iterations[-1]}.")
    return iterations[0] if iterations else None


def read_run(iteration: Path) -> Run:
    """The config in an iteration's folder."""
    path = iteration / RUN_CONFIG
    if not path.exists():
        return Run()
    document = read_yaml(path)
    model = _section(document, "model")
    model = {**_section(model, "transformer"), **model}  # builder-style configs nest the sizes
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
