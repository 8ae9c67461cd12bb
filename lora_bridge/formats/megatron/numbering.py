"""Settling how a checkpoint numbers its layers. Read the wrong way, early layers' factors may fit other layers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ...adapter.adapter import Evidence, LayerNumbering
from ...common.spelling import option
from ...conversion.reading import Reading
from ...errors import FindingKind, LoraBridgeError
from .names import HYBRID_FAMILIES, MegatronNames, numbering_of


class NumberedModule(NamedTuple):
    """A module that a checkpoint adapts: its layer's number there, and its name within that layer."""

    position: int | None
    module: str


def settle_numbering(
    reading: Reading, modules: Collection[NumberedModule], settings: Mapping[str, Any], where: str
) -> MegatronNames:
    """The names that the checkpoint uses. `settings` are the fields of Megatron's config, as `where` records them."""
    spec, recorded = reading.spec, settings.get("layer_numbering") or numbering_of(reading.spec, settings.get)
    stated = reading.stated_choice(FindingKind.LAYER_NUMBERING, "layer_numbering", recorded, where)
    reading.findings.raise_any()
    if spec.family not in HYBRID_FAMILIES and (stated is None or stated.value == "hf"):
        return MegatronNames(spec)
    numbering, why = (stated.value, stated.evidence) if stated else _shown_by(reading, modules)
    reading.stored.layer_numbering, reading.evidence["layer numbering"] = numbering, Evidence(numbering, why)
    return MegatronNames(spec, numbering)


def _shown_by(reading: Reading, modules: Collection[NumberedModule]) -> tuple[LayerNumbering, str]:
    tables = MegatronNames(reading.spec, "hf"), MegatronNames(reading.spec, "hybrid")
    plain, hybrid = ({module: site for module in modules if (site := names.parse(*module))} for names in tables)
    if plain == hybrid:
        return "hf", "the keys mean the same either way"
    if plain.keys() > hybrid.keys():
        return "hf", "proved by the keys"
    if hybrid.keys() > plain.keys():
        return "hybrid", "proved by the keys"
    position, module = next(module for module in modules if plain.get(module) != hybrid.get(module))
    raise LoraBridgeError(
        f"nothing settles which of the model's layers has the {module} at position {position}",
        f"Pass {option('layer_numbering', 'hybrid')} if Megatron-Bridge 0.8 or later trained it: that counts attention "
        f"and the MLP as a layer each. Otherwise pass {option('layer_numbering', 'hf')}.",
        kind=FindingKind.LAYER_NUMBERING,
    )
