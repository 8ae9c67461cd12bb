"""NeMo-RL's Megatron policy: Bridge's checkpoint in `step_N/policy/weights`, and the run's `step_N/config.yaml`."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from ....adapter import Adapter
from ....conversion.format import Reader
from ....conversion.source import Source
from ....storage.documents import read_yaml
from ....storage.torch_dist import METADATA
from ...megatron.bridge.read import read_torch_dist
from ...megatron.bridge.run import RUN_CONFIG, read_run, scalars, section
from .folders import matching

_CONFIG = "config.yaml"
_ITERATION = re.compile(r"iter_\d+")


def detect(path: Path) -> Path | None:
    """A step's one iteration. Its number is not the step's."""
    iterations = list(matching(path / "policy" / "weights", _ITERATION))
    return iterations[0] if len(iterations) == 1 else None


def read(source: Source) -> Adapter:
    """Bridge's own record is of what ran, so the step's config only fills its gaps."""
    run, path = read_run(source.found), Path(os.path.abspath(source.found)).parents[2] / _CONFIG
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


_HUB_FILES = (_CONFIG, *(f"policy/weights/iter_*/{name}" for name in (RUN_CONFIG, METADATA, "*.distcp")))
READER = Reader(detect, read, "NeMo-RL's Megatron checkpoint", _HUB_FILES)
