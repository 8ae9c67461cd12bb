"""The copy of the base's config that verl and SkyRL keep beside a step's weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....common.notes import NamedOption
from ....conversion.base_model import recorded_base
from ....conversion.reading import Reading
from ....conversion.source import Source
from ....errors import LoraBridgeError
from ....storage.documents import read_config

BASE_CONFIG = "huggingface/config.json"


def start_reading(source: Source, config: Mapping[str, Any], role: Path, of_one_file: bool) -> Reading:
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
