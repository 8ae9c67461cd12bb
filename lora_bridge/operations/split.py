"""What a server or a trainer can apply stays an adapter, of a new base into which all the rest is merged."""

from __future__ import annotations

from dataclasses import replace

from ..adapter.adapter import Adapter, LeftOut
from ..adapter.extras import Magnitude
from ..adapter.piece import Piece
from ..architectures.site import Site
from ..common.errors import TargetError
from ..common.messages import operation
from ..conversion.verdict import Consumer


def can_split(adapter: Adapter, consumer: Consumer) -> bool:
    """Whether the consumer applies some of it, and a merge can take the rest."""
    return all(extra.is_linear for extra in adapter.extras) and bool(_divided(adapter, consumer)[0])


def split(adapter: Adapter, consumer: Consumer, base: str) -> tuple[Adapter, Adapter | None]:
    """What the consumer applies, as an adapter of `base`; and the rest, if there is any, to merge into that."""
    served, rest = _divided(adapter, consumer)
    if not served:
        raise TargetError(f"{consumer.name} can apply no part of this adapter", f"Merge it all ({operation('merge')}).")
    if not (rest or consumer.unheld(adapter)):
        return adapter, None
    config = {**adapter.config, "base_model_name_or_path": base, "revision": None}
    # A classifier's head goes to both sides: it replaces, and so does not count twice, and it makes the base's class.
    spec = replace(adapter.spec, resized_from=None)
    return (
        replace(
            adapter,
            spec=spec,
            pieces=served,
            extras=consumer.holds(adapter),
            config=config,
            base=base,
            is_base_new=True,
        ),
        replace(adapter, pieces=rest, notes=(), left_out=LeftOut()),
    )


def _divided(adapter: Adapter, consumer: Consumer) -> tuple[dict[Site, list[Piece]], dict[Site, list[Piece]]]:
    spec = replace(adapter.spec, resized_from=None)
    normalised = {extra.module.site for extra in adapter.extras if isinstance(extra, Magnitude) and extra.module}
    served: dict[Site, list[Piece]] = {}
    rest: dict[Site, list[Piece]] = {}
    for site, piece in adapter.each_piece():
        modules = {**site.modules, **site.separate}
        unserved = [
            leaf for leaf in site.leaves(piece.layout) if site in normalised or consumer.unsupported(spec, site, leaf)
        ]
        merged = {part for leaf in unserved for part in modules[leaf].parts}
        for side, parts in ((served, set(piece.layout.parts) - merged), (rest, set(piece.layout.parts) & merged)):
            if parts:
                side.setdefault(site, []).append(piece if len(parts) == len(piece.layout.parts) else piece.only(parts))
    return served, rest
