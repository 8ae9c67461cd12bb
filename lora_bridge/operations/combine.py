"""Combining adapters into one: an average of checkpoints, a difference, or a scaling."""

import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Unpack

from ..adapter import Adapter
from ..adapter.extras import refuse_extras
from ..adapter.weighted_sum import weighted_sum
from ..common.notes import log_notes
from ..common.spelling import option
from ..conversion.base_model import common_base, find_base
from ..conversion.options import (
    ConvertOptions,
    ModelLike,
    ReadOptions,
    WriteOptions,
    declarations,
    is_alpha,
    pick,
    without,
)
from ..conversion.public import public
from ..errors import LoraBridgeError
from ..formats.opening import AdapterLike, as_list, open_several
from ..formats.table import FormatName
from ..storage.tasks import Progress
from ..weights.simplifying import simplified
from .convert import Conversion, convert, require_taken


@public
def combine(
    adapters: AdapterLike | Sequence[AdapterLike],
    into: str | os.PathLike[str] | None = None,
    *,
    to: FormatName,
    weights: Sequence[float] | None = None,
    force: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ConvertOptions],
) -> Conversion:
    """Write the weighted sum of adapters' updates as one adapter. Its rank is the sum of theirs, or less.

    The options for reading only fill in what an adapter does not state.

    Args:
        adapters: One or a list, in any formats.
        into: The folder to write. With none, the result has the `tensors`.
        weights: One for each adapter, which may be negative. By default, the result is their mean.
        to, force, progress:
            As for `convert`.
        **options: Those of `ConvertOptions`.

    >>> half = lora_bridge.combine("adapter", "half", to="peft", weights=[0.5])
    >>> round(lora_bridge.diff("adapter", "half").error, 6)
    0.5
    """
    reading, writing, sources = pick(ReadOptions, options), pick(WriteOptions, options), as_list(adapters)
    require_taken(to, writing)
    terms = [
        (source, weight) for source, weight in zip(sources, _checked(weights, len(sources)), strict=True) if weight
    ]
    opened = open_several([source for source, _ in terms], reading)
    plain = list(map(simplified, opened))
    _require_alike(plain)
    total = _on_one_base(weighted_sum(plain, [weight for _, weight in terms]), plain, reading.get("model"))
    log_notes(total.notes)
    rest = without(options, *declarations(ReadOptions))
    return convert(total, into, to=to, force=force, progress=progress, **rest)


def _on_one_base(total: Adapter, terms: Sequence[Adapter], model: ModelLike | None) -> Adapter:
    """The sum, naming the base of them all, or else the one that the user has chosen."""
    named = [term for term in terms if term.base]
    if model is None or len({(term.base, term.config.get("base_model_name_or_path")) for term in named}) < 2:
        first = next(iter(named), total)
        naming = {field: first.config.get(field) for field in ("base_model_name_or_path", "revision")}
        return replace(total, config={**total.config, **naming}, base=common_base(terms))
    chosen = find_base(model)
    return replace(total, config={**total.config, **chosen.naming}, base=chosen.location)


def _checked(weights: Sequence[float] | None, count: int) -> list[float]:
    if not count:
        raise LoraBridgeError("there is no adapter to combine")
    listed = [1 / count] * count if weights is None else list(weights)
    if len(listed) != count:
        problem = f"there are {count} adapters and {len(listed)} weights"
        raise LoraBridgeError(problem, f"Give {option('weights')} one for each, or none for the mean.")
    if not all(isinstance(own, Real) and (not own or is_alpha(float(own))) for own in listed) or not any(listed):
        raise LoraBridgeError(f"the weights must be finite numbers, and not all 0, but are {listed}")
    return list(map(float, listed))


def _require_alike(adapters: Sequence[Adapter]) -> None:
    for number, adapter in enumerate(adapters, 1):
        if not adapter.spec.is_same_model(adapters[0].spec):
            names = (f"{own.origin.given or 'an adapter'} ({own.spec.family})" for own in (adapters[0], adapter))
            problem = f"{' and '.join(names)} are for different models"
            raise LoraBridgeError(problem, f"Leave out adapter {number}, or check {option('model')}.")
        refuse_extras(adapter.extras, "a sum of updates")
