"""Why a server does not compute what an adapter should."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...adapter import Adapter
from ...adapter.left_out import squared_norm
from ...adapter.weighted_sum import weighted_sum
from ...common.spelling import operation, option
from ...common.text import listing
from ...conversion.options import ReadOptions
from ...errors import Finding, FindingKind, LoraBridgeError, explain_os_errors
from ...formats.opening import open_one
from ...models.site import Site
from ...servers.versions import version_in
from ..diff import diff
from .probes import group_of

_SAME_BUT_FOR_SCALE = 0.01  # a rescaling may have been rounded


def push_it() -> str:
    """The remedy for most causes."""
    return f"Load the adapter with {operation('push')}, which converts it for this server."


def cause_in_files(adapter: Adapter, folder: str) -> Finding | None:
    """How the folder that the server was given differs from the adapter. None if it does not, or cannot be read."""
    if not (os.path.isabs(folder) and os.path.isdir(folder)):
        return None
    try:
        served = open_one(folder, ReadOptions(model=adapter.spec.config, allow=["missing-layers"]))
        difference = explain_os_errors(diff)(adapter, served)
    except LoraBridgeError:
        return None
    if difference.same:
        return None
    has, modules = f"the server has {version_in(folder)}", difference.modules
    are_one_sided = len(modules) < difference.compared and all(math.isclose(module.error, 1) for module in modules)
    if are_one_sided and _adds_nothing(adapter, served):
        problem = f"{has}, which lacks {listing([module.module for module in modules], 4)}"
        return Finding(problem, (push_it(),), kind=FindingKind.DROPPED)
    ratio = math.sqrt(squared_norm(served) / (squared_norm(adapter) or math.inf))
    if abs(ratio - 1) > _SAME_BUT_FOR_SCALE / 2 and _is_scaled(adapter, served, ratio):
        advice = f"Check lora_alpha on both sides, and any {option('source_alpha')}."
        problem = f"{has}, which is this adapter at {ratio:.3g} times its scale"
        return Finding(problem, (advice, push_it()), kind=FindingKind.MISREAD)
    problem = f"{has}, which is another step or another adapter: {len(modules)} of {difference.compared} modules differ"
    return Finding(problem, (push_it(),), kind=FindingKind.MISREAD)


def _adds_nothing(adapter: Adapter, served: Adapter) -> bool:
    """If the server's is a part of it, that part and the rest add up to the whole."""
    rest = weighted_sum([adapter, served], [1, -1])
    return math.isclose(squared_norm(served) + squared_norm(rest), squared_norm(adapter), rel_tol=1e-3)


def _is_scaled(adapter: Adapter, served: Adapter, ratio: float) -> bool:
    return ratio > 0 and diff(weighted_sum([adapter], [ratio]), served, tolerance=_SAME_BUT_FOR_SCALE).same


def find_place(adapter: Adapter, differs: Callable[[Adapter], bool]) -> str | None:
    """By halves, one layer's kind of module that alone makes the server differ from the reference."""
    groups: dict[tuple[int | None, str], list[Site]] = {}
    for site in adapter.pieces:
        groups.setdefault((site.layer, group_of(site)), []).append(site)

    def part(places: Sequence[tuple[int | None, str]]) -> Adapter:
        pieces = {site: adapter.pieces[site] for place in places for site in groups[place]}
        return replace(adapter, pieces=pieces, extras=())

    places = list(groups)
    while len(places) > 1:
        halves = places[: len(places) // 2], places[len(places) // 2 :]
        places = next((half for half in halves if differs(part(half))), [])
    for layer, kind in places:
        return kind.rstrip(".") + ("" if layer is None else f" in layer {layer}")
    return None
