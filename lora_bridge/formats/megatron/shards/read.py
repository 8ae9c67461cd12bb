"""Reading a shard set at any parallel layout."""

from __future__ import annotations

from functools import partial

from ....adapter import Adapter
from ....adapter.adapter import Evidence
from ....algebra.layout import Layout
from ....conversion.options import CheckpointOptions, LayoutOptions
from ....conversion.reading import Reading
from ....conversion.source import Source
from ....errors import FindingKind, wrong_model
from ....models.site import Site
from ...peft.coverage import refuse_gaps
from ...peft.names import Pair
from ...peft.read_pairs import read_pairs
from ...peft.settings import PeftSettings
from ..names import Split, split_of
from .files import open_shards
from .joined import JoinedShards
from .names import rows_in_shards


def read(source: Source) -> Adapter:
    """All the shards of a folder, with the config beside them."""
    with source.adapter_config() as config:
        reading = source.start_reading(config, of_one_file=False)
        reading.note_unused("shards", LayoutOptions, CheckpointOptions)
        settings = PeftSettings(config, reading.alpha(config.get("lora_alpha"), "the config"))
        shards, marker = open_shards(source.folder)
        if not marker:  # ours share a tag
            reading.refuse_stale([shard.file.path for shard in shards])
        tensors = JoinedShards(reading, shards)
        read_pairs(reading, tensors, settings, partial(_stored_rows, reading, tensors), {})
        reading.refuse_copies({file.file: file.data_start for file in tensors.files()})
    if not marker:
        refuse_gaps(reading, settings)
    manifests = "their manifests" if shards[0].manifest is not None else "the model's sizes, as there are no manifests"
    reading.stored.kind, reading.stored.row_order = "shards", "megatron"
    reading.evidence["shards"] = Evidence(str(len(shards)), f"all present, and joined by {manifests}")
    reading.evidence["row order"] = Evidence("megatron", "shards always have it")
    return reading.finish(str(marker.get("format", "megatron")), config)


def _stored_rows(reading: Reading, tensors: JoinedShards, site: Site, module_rows: Layout, pair: Pair) -> Layout:
    """The order of B's rows once each rank's slice is put after the last."""
    rows, key = rows_in_shards(site).only(module_rows.parts), next(iter(pair.b.values()))
    ranks, _, components = tensors.slicing_of(key)
    if ranks == 1:
        return rows
    if components and (components != rows.sizes or rows.repeats > 1):
        problem = f"the manifest gives {key} the components {list(components)}, but the model has {list(rows.sizes)}"
        reading.findings.add(FindingKind.COMPONENTS, problem, wrong_model())
    elif len(rows.parts) == 1 or split_of(site) is not Split.PARTS:
        return rows
    elif components is None and not site.experts:
        problem = f"{key} is cut {ranks} ways, and with no manifest nothing tells which rows each rank has"
        reading.findings.add(FindingKind.COMPONENTS, problem, "Restore the adapter_manifest files.")
    elif any(size % ranks for size in rows.sizes):
        reading.findings.add(FindingKind.COMPONENTS, f"{ranks} ranks cannot share the rows of {key}", wrong_model())
    elif components or site.experts:
        # ART calls its cut of an expert's gate and up uniform, but each rank trained [gate slice; up slice].
        return rows.interleaved(ranks)
    return rows
