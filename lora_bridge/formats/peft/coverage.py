"""The modules that the config targets, held against those that have tensors."""

from __future__ import annotations

from collections.abc import Iterator

from ..reading import Reading
from ..verdict import leaf_of
from .keys import in_model
from .settings import Settings


def gaps(reading: Reading, settings: Settings) -> Iterator[str]:
    """Targeted modules with no tensors, though other layers have them: the mark of a lost pipeline stage."""
    present = {
        (site.megatron, part) for site, pieces in reading.blocks.items() for p in pieces for part in p.layout.parts
    }
    for site in reading.spec.sites:
        own = {part for piece in reading.blocks.get(site, ()) for part in piece.layout.parts}
        for leaf, layout in site.separate.items():
            if (site.megatron, layout.parts[0]) not in present or layout.parts[0] in own:
                continue
            name = reading.spec.full_name(site, leaf)
            if site.experts:
                parameter = reading.spec.full_name(site, next(iter(site.modules)))
                candidates = name.replace(".experts.", ".experts.0."), name.rpartition(".")[0]
                targeted = settings.targets_parameter(parameter) or any(map(settings.targets_module, candidates))
            else:
                targeted = settings.targets_module(name)
            if targeted and not reading.excluded(name):
                yield name


def strays(reading: Reading, settings: Settings) -> Iterator[str]:
    """Modules with tensors that the config does not target. PEFT skips them, and vLLM applies them."""
    for site, pieces in reading.blocks.items() if settings.modules else ():
        for piece in pieces:
            leaf = leaf_of(piece)
            names = (in_model(piece.name), reading.spec.full_name(site, leaf))
            targeted = (settings.targets_module(n) or settings.targets_parameter(f"{n}.weight") for n in names)
            if not site.experts and leaf in site.modules and not any(targeted):
                yield piece.name
