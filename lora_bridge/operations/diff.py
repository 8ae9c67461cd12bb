"""Whether two adapters are the same update, whatever their formats, ranks and scales."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Unpack

from ..adapter import load_updates, refuse_extras
from ..algebra.distance import relative_error
from ..algebra.regroup import Update
from ..base import dtypes
from ..base.errors import LoraBridgeError, explain_os_errors
from ..formats.detect import Source, open_several
from ..formats.options import Hints
from ..spec import Site
from ..storage.tasks import Progress


@dataclass(frozen=True)
class ModuleDifference:
    module: str
    error: float  # the norm of the difference over the larger norm; for experts, the worst one's
    expert: int | None
    only_in: str | None = None  # "first" or "second"


@dataclass(frozen=True)
class Difference:
    same: bool
    error: float  # the largest of any module
    tolerance: float
    compared: int
    modules: tuple[ModuleDifference, ...]  # those past the tolerance, worst first

    def __bool__(self) -> bool:
        raise TypeError("ask a Difference for .same")


@explain_os_errors
def diff(
    first: Source,
    second: Source,
    *,
    tolerance: float | None = None,
    progress: Progress | None = None,
    **hints: Unpack[Hints],
) -> Difference:
    """Compare the scaled updates module by module. The default tolerance is one rounding in the coarser dtype."""
    if tolerance is not None and not 0 <= tolerance < 1:
        raise LoraBridgeError(f"--tolerance is {tolerance}, but must be at least 0 and below 1")
    one, other = open_several([first, second], hints)
    if one.spec.geometry != other.spec.geometry:
        raise LoraBridgeError("the two adapters are for different models", "Pass one --model for both.")
    for adapter in (one, other):
        refuse_extras(adapter, "a comparison of low-rank updates")
    if tolerance is None:
        used = {piece.dtype for side in (one, other) for pieces in side.blocks.values() for piece in pieces}
        tolerance = dtypes.tolerance(used)
    found: list[ModuleDifference] = []
    for index, (site, twin) in enumerate(zip(one.spec.sites, other.spec.sites, strict=True)):
        found += compare(
            site, load_updates(site, one.blocks.get(site, ())), load_updates(twin, other.blocks.get(twin, ()))
        )
        if progress:
            progress(index + 1, len(one.spec.sites))
    beyond = sorted((module for module in found if module.error > tolerance), key=lambda module: -module.error)
    return Difference(not beyond, max(module.error for module in found), tolerance, len(found), tuple(beyond))


def compare(site: Site, first: Sequence[Update], second: Sequence[Update]) -> Iterator[ModuleDifference]:
    for leaf, layout in site.separate.items():
        in_first, in_second = (any(update.layout.shares(layout) for update in side) for side in (first, second))
        if not (in_first or in_second):
            continue
        errors = relative_error(first, second, layout)
        only_in = None if in_first and in_second else "first" if in_first else "second"
        yield ModuleDifference(
            site.name(leaf), float(errors.max()), int(errors.argmax()) if site.experts else None, only_in
        )
