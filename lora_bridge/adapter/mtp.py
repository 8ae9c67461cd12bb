"""Leaving out what an adapter has for MTP layers. That changes none of the model's logits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..models.mtp import MTP
from ..models.site import Site
from .adapter import Adapter
from .edits import RouterBias


def adapts_mtp(adapter: Adapter) -> bool:
    """Whether it has a pair in such a layer."""
    return any(site.tower == MTP for site in adapter.pieces)


def without_mtp(adapter: Adapter, has_place: Callable[[Site], bool] = lambda _: False) -> Adapter:
    """The adapter for a target that lacks these layers, or that has a place for only some of their sites."""
    gone = {site for site in adapter.spec.sites if site.tower == MTP and not has_place(site)}
    pieces = {site: own for site, own in adapter.pieces.items() if site not in gone}
    if not (gone and pieces):
        return adapter
    if len(pieces) < len(adapter.pieces):
        adapter = adapter.noting(
            "left out the pairs of the MTP layers, which have no place here and no part in the logits"
        )
    return replace(
        adapter,
        spec=replace(adapter.spec, sites=tuple(site for site in adapter.spec.sites if site not in gone)),
        pieces=pieces,
        extras=[extra for extra in adapter.extras if not (isinstance(extra, RouterBias) and extra.router in gone)],
    )
