"""Whether two adapters are the same update, whatever their formats, ranks and scales."""

import filecmp
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Unpack

from ..adapter.adapter import Adapter, adapts_mtp, edits_of, files_of, without_mtp
from ..adapter.extras import BiasUpdate, ExtraKind, ExtraSetting, ExtraTensor, Replacement, SetRows, refuse_extras
from ..adapter.piece import load_updates
from ..algebra.lora import Update
from ..algebra.measures import explained_rounding, relative_error
from ..architectures.site import Site
from ..common import dtypes
from ..common.errors import BaseModelError, UsageError
from ..common.lazy import torch
from ..common.messages import option
from ..conversion.options import ReadOptions, pick
from ..conversion.public import public
from ..sources.opening import AdapterLike, open_several
from ..storage.tasks import Progress
from ..weights.simplifying import simplified
from .display import Shown

_MODULES_SHOWN = 10
_EXACT = dtypes.tolerance(["float32"])


@dataclass(frozen=True)
class ModuleDifference:
    """How two adapters differ in one module.

    Attributes:
        module: Its name, without the model's prefix.
        error: The norm of the difference over the larger norm. For experts, that of the worst one.
        expert: The number of that one.
        only_in: Which adapter has the module, if the other does not.
    """

    module: str
    error: float
    expert: int | None
    only_in: Literal["first", "second"] | None = None


@dataclass(frozen=True)
class Difference(Shown):
    """What `diff` found. It has no truth value, which could be read either way: ask for `same`.

    Attributes:
        same: No module is past the tolerance.
        error: The largest of any module.
        tolerance: The largest that was used for any module.
        compared: How many modules either adapter has.
        modules: Those past the tolerance, worst first.
        notes: What reading the adapters found worth saying.
    """

    same: bool
    error: float
    tolerance: float
    compared: int
    modules: tuple[ModuleDifference, ...]
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        raise TypeError("ask a Difference for .same")

    def summary(self) -> Iterator[str]:
        """The verdict, and the worst modules."""
        verdict = "same update in all" if self.same else f"different in {len(self.modules)} of"
        figures = f"largest relative error {self.error:.2g}, tolerance {self.tolerance:.2g}"
        yield f"{verdict} {self.compared} modules: {figures}"
        for module in self.modules[:_MODULES_SHOWN]:
            detail = f"only in the {module.only_in}" if module.only_in else f"{module.error:.2g}"
            expert = "" if module.expert is None else f" (expert {module.expert})"
            yield f"  {module.module}: {detail}{expert}"
        if len(self.modules) > _MODULES_SHOWN:
            yield f"  ... and {len(self.modules) - _MODULES_SHOWN} more"


@public
def diff(
    first: AdapterLike,
    second: AdapterLike,
    *,
    tolerance: float | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadOptions],
) -> Difference:
    """Compare two adapters' scaled updates, module by module and expert by expert, and whatever else they hold.

    The options only fill in what an adapter does not state.

    Args:
        first: A folder, a weights file in one, a hub id, a PeftModel or an open adapter.
        second: Another, in any format.
        tolerance: The relative error that still counts as the same. By default that is 1e-6, and one rounding for a
            module that a cast or a rescaling has made from the other.
        progress: Called with the sites done and the sites in all.
        **options: Those of `ReadOptions`.

    >>> padded = lora_bridge.convert("adapter", "padded", to="vllm", rank=8)
    >>> lora_bridge.diff("adapter", "padded", tolerance=0).same
    True
    """
    reading = pick(ReadOptions, options)
    if tolerance is not None and not 0 <= tolerance < 1:
        raise UsageError(f"{option('tolerance')} must be at least 0 and below 1, not {tolerance}")
    one, other = open_several([first, second], reading)
    if not one.spec.is_same_model(other.spec):
        raise BaseModelError("the two adapters are for different models", f"Pass one {option('model')} for both.")
    if not (adapts_mtp(one) and adapts_mtp(other)):
        one, other = without_mtp(one), without_mtp(other)
    if _edits_by_name(one).keys() != _edits_by_name(other).keys() or _settings(one) != _settings(other):
        one, other = simplified(one), simplified(other)
    if _settings(one) != _settings(other):
        refuse_extras((e for side in (one, other) for e in side.extras if e.name in _settings(side)), "a comparison")
    found: list[tuple[ModuleDifference, float]] = []  # each with its tolerance
    sites = dict.fromkeys((*one.spec.sites, *other.spec.sites))
    for done, site in enumerate(sites, 1):
        sides = [load_updates(site, side.pieces.get(site, ())) for side in (one, other)]
        for module in compare(site, *sides):
            is_close = tolerance is None and _EXACT < module.error <= dtypes.EPSILON["bfloat16"]
            rows = site.separate[module.module.removeprefix(site.name(""))]
            found.append((module, explained_rounding(sides[0], sides[1], rows) if is_close else 0))
        if progress:
            progress(done, len(sites))
    found += [*_compare_edits(_edits_by_name(one), _edits_by_name(other)), *_compare_files(one, other)]
    found = [(module, max(rounding, _EXACT) if tolerance is None else tolerance) for module, rounding in found]
    beyond = sorted((module for module, most in found if module.error > most), key=lambda module: -module.error)
    error, used = max(module.error for module, _ in found), max(most for _, most in found)
    return Difference(
        not beyond, error, used, len(found), tuple(beyond), tuple(dict.fromkeys([*one.notes, *other.notes]))
    )


def _settings(adapter: Adapter) -> dict[str, Any]:
    """What the factors mean depends on these. DoRA shows in its magnitudes."""
    return {e.name: e.settings for e in adapter.extras if isinstance(e, ExtraSetting) and e.kind is not ExtraKind.DORA}


def _edits_by_name(adapter: Adapter) -> dict[str, ExtraTensor]:
    def name(edit: ExtraTensor) -> str:
        tensor = adapter.spec.names.canonical(edit.tensor)
        return tensor if isinstance(edit, Replacement) else f"{tensor} ({edit.kind.value})"

    return {name(edit): edit for edit in edits_of(adapter)}


def _compare_edits(
    first: Mapping[str, ExtraTensor], second: Mapping[str, ExtraTensor]
) -> Iterator[tuple[ModuleDifference, float]]:
    """By their own values. Each comes with the error that a cast explains."""
    for name in {**first, **second}:
        if name not in first or name not in second:
            yield ModuleDifference(name, 1.0, None, "first" if name in first else "second"), 0
            continue
        sides = first[name], second[name]
        if len({(edit.info.shape, tuple(edit.indices) if isinstance(edit, SetRows) else ()) for edit in sides}) > 1:
            yield ModuleDifference(name, 1.0, None), 0
            continue
        scales, squares = [edit.scale if isinstance(edit, BiasUpdate) else 1 for edit in sides], torch.zeros(3).double()
        coarser = max((edit.info.dtype for edit in sides), key=lambda dtype: dtypes.EPSILON.get(dtype, 0))
        is_cast = scales[0] == scales[1]
        for bands in zip(*(edit.bands() for edit in sides), strict=True):
            one, other = (band.cpu().double() * scale for band, scale in zip(bands, scales, strict=True))
            squares += torch.stack([values.square().sum() for values in (one - other, one, other)])
            is_cast &= torch.equal(*(band.cpu().to(dtypes.to_torch(coarser)) for band in bands))
        error = float((squares[0] / squares[1:].max()).nan_to_num(0).sqrt())
        yield ModuleDifference(name, error, None), dtypes.EPSILON.get(coarser, 0) if is_cast and error else 0


def _compare_files(one: Adapter, other: Adapter) -> Iterator[tuple[ModuleDifference, float]]:
    first, second = ({extra.name: extra for extra in files_of(side)} for side in (one, other))
    for name in {**first, **second}:
        if name not in first or name not in second:
            yield ModuleDifference(name, 1.0, None, "first" if name in first else "second"), 0
        elif first[name].changes:
            yield ModuleDifference(name, float(first[name].changes != second[name].changes), None), 0
        else:
            yield ModuleDifference(name, float(not filecmp.cmp(first[name].path, second[name].path, False)), None), 0


def compare(site: Site, first: Sequence[Update], second: Sequence[Update]) -> Iterator[ModuleDifference]:
    """Compare each of the site's modules that either side has."""
    for leaf, rows in site.separate.items():
        in_first, in_second = (any(update.layout.overlaps(rows) for update in side) for side in (first, second))
        if in_first or in_second:
            errors = relative_error(first, second, rows)
            yield ModuleDifference(
                module=site.name(leaf),
                error=float(errors.max()),
                expert=int(errors.argmax()) if site.experts else None,
                only_in=None if in_first and in_second else "first" if in_first else "second",
            )
