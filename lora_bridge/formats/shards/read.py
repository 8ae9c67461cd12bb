"""Reading a shard set at any parallel layout."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...adapter import Adapter
from ...algebra.layout import Layout
from ...spec import Site
from ..peft.coverage import gaps
from ..peft.keys import Pair
from ..peft.pairs import read_pairs
from ..peft.settings import Settings
from ..reading import WRONG_MODEL, Reading
from .files import open_shards
from .joined import JoinedShards


def read_shards(reading: Reading, folder: Path, config: Mapping[str, Any]) -> Adapter:
    settings = Settings(config, reading.alpha(config.get("lora_alpha"), "the config"))
    shards, marker = open_shards(folder, reading.notes)
    tensors = JoinedShards(reading, shards)

    def row_order(site: Site, layout: Layout, pair: Pair) -> Layout:
        rows, key = site.fused.only(layout.parts), next(iter(pair.b.values()))
        cut, sizes = tensors.cut_of(key), tuple(size for _, size in rows.concatenated().runs)
        if cut.ways == 1:
            return rows
        if cut.components and (cut.components != sizes or rows.repeats > 1):
            problem = f"the manifest gives {key} the components {list(cut.components)}, but the model has {list(sizes)}"
            reading.findings.add("components", problem, WRONG_MODEL)
        elif site.split != "parts" or len(sizes) == 1:
            return rows
        elif cut.components is None and not site.experts:
            problem = f"{key} is cut {cut.ways} ways, and with no manifest nothing tells how its parts were dealt"
            reading.findings.add("components", problem, "Restore the adapter_manifest files.")
        elif any(size % cut.ways for size in sizes):
            reading.findings.add("components", f"{cut.ways} ranks cannot share the rows of {key}", WRONG_MODEL)
        elif cut.components or site.experts:
            # ART calls its cut of gate_up_proj uniform, but each rank trained [gate slice; up slice].
            return rows.dealt(cut.ways)
        return rows

    read_pairs(reading, tensors, settings, row_order, {})
    reading.note_copies({file.file: file.data_start for file in tensors.files()})
    if not marker and len(shards) > 1 and not reading.findings.all():
        for name in gaps(reading, settings):
            reading.findings.add(
                "coverage",
                f"no shard has {name}, though the config targets it and other layers have it",
                "A pipeline stage's files are empty or stale. If the gap is on purpose, name it in --exclude.",
            )
    manifests = "their manifests" if shards[0].manifest is not None else "the model's sizes, as there are no manifests"
    reading.evidence["shards"] = (str(len(shards)), f"all present, and joined by {manifests}")
    reading.evidence["row order"] = ("megatron", "shards always have it")
    return reading.finish("art" if marker.get("format") == "art" else "megatron", config)
