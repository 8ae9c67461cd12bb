"""The modules that the config targets, held against those that have tensors."""

from __future__ import annotations

from collections.abc import Iterator

from ...common.text import listing
from ...conversion.reading import Reading
from ...errors import FindingKind
from ...models.site import Site
from .names import in_model
from .settings import PeftSettings


def refuse_gaps(reading: Reading, settings: PeftSettings) -> None:
    """Refuse targeted modules with no tensors, though other layers have them: the mark of a lost pipeline stage."""
    if not reading.findings.all() and (lost := list(_gaps(reading, settings))):
        reading.refuse_unless(
            "missing-layers",
            FindingKind.COVERAGE,
            f"the adapter lacks {listing(lost, 2)}, though its config targets them and other layers have them",
            "A pipeline stage was probably not saved. Save the adapter again, from all ranks.",
        )


def _gaps(reading: Reading, settings: PeftSettings) -> Iterator[str]:
    adapted = {
        site: {part for piece in pieces for part in piece.layout.parts} for site, pieces in reading.pieces.items()
    }
    somewhere = {(site.tower, site.role, part) for site, parts in adapted.items() for part in parts}
    for site in reading.spec.sites:
        for leaf, rows in site.separate.items():
            is_gap = (site.tower, site.role, rows.parts[0]) in somewhere and rows.parts[0] not in adapted.get(site, ())
            if is_gap and _is_targeted(reading, settings, site, leaf):
                name = reading.spec.names.name(site, leaf)
                if not reading.selection.leaves_out(reading.spec, site, rows):
                    yield name


def strays(reading: Reading, settings: PeftSettings) -> Iterator[str]:
    """Modules with tensors that the config does not target. PEFT skips them, and vLLM applies them."""
    for site, pieces in reading.pieces.items() if settings.modules else ():
        for piece in pieces:
            if site.experts or piece.leaf not in site.modules:
                continue
            names = (in_model(piece.name), reading.spec.names.name(site, piece.leaf))
            if not any(settings.targets_module(name) or settings.targets_parameter(f"{name}.weight") for name in names):
                yield piece.name


def _is_targeted(reading: Reading, settings: PeftSettings, site: Site, leaf: str) -> bool:
    names = reading.spec.names
    if not site.experts:
        return settings.targets_module(names.name(site, leaf))
    parameter = names.name(site, site.leaf)
    modules = names.name(site, leaf, expert=0), parameter.rpartition(".")[0]
    return settings.targets_parameter(parameter) or any(map(settings.targets_module, modules))
