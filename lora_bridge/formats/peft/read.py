"""One file or state dict of PEFT-like keys: PEFT's own, another trainer's, or a serving export."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...adapter import Adapter, Piece
from ...algebra.layout import Layout
from ...algebra.lora import Lora
from ...base.errors import listing
from ...spec import Site
from ...storage.tensors import Tensors
from ..reading import Reading
from ..rotary import is_reordered, pair_rotary_rows
from .coverage import gaps, strays
from .keys import Pair
from .pairs import read_pairs
from .settings import Settings

_EXPORTS = ("peft", "vllm", "sglang", "megatron", "art")


def read_peft(reading: Reading, tensors: Tensors, config: Mapping[str, Any], marker: Mapping[str, Any]) -> Adapter:
    settings = Settings(config, reading.alpha(config.get("lora_alpha"), "the config"))
    format = marker["format"] if marker.get("format") in _EXPORTS else "peft"
    stated = reading.stated("row_order", marker.get("row_order"), "the lora_bridge marker")
    # Only Megatron trainers give each expert a gate_up_proj, and merging their shards may not have reordered rows.
    from_megatron = any(key.endswith(".experts.0.gate_up_proj.lora_A.weight") for key in tensors.infos)

    def row_order(site: Site, layout: Layout, pair: Pair) -> Layout:
        megatron = site.fused.only(layout.parts)
        if megatron == layout:
            return layout
        if stated:
            reading.evidence["row order"] = (str(stated[0]), stated[1])
        elif site.experts or from_megatron:
            reading.findings.add(
                "row order",
                f"nothing settles the row order of {next(iter(pair.b.values()))}: the file is not in PEFT's own form",
                "Pass --row-order hf if its rows are as transformers holds them, or --row-order megatron if gate rows "
                "are in a block of their own, as Megatron and SGLang have them.",
            )
        return megatron if stated and stated[0] == "megatron" else layout

    read_pairs(reading, tensors, settings, row_order, marker)
    if not marker and (lost := list(gaps(reading, settings))):
        reading.notes.append(f"the config targets {listing(lost, 2)}, but the file has nothing there: is it whole?")
    if not marker and (unlisted := list(strays(reading, settings))):
        reading.notes.append(f"the config does not target {listing(unlisted, 2)}: PEFT skips these, and we keep them")
    if format == "vllm":
        for site, pieces in reading.blocks.items():
            pieces[:] = [
                _paired(reading, piece) if is_reordered(reading.spec, site, piece.layout) else piece for piece in pieces
            ]
    return reading.finish(format, config)


def _paired(reading: Reading, piece: Piece) -> Piece:
    def load(experts: range) -> Lora:
        lora = piece.load(experts)
        return replace(lora, b=pair_rotary_rows(reading.spec, lora.b))

    return replace(piece, load=load)
