"""Combining adapters into one: an average of checkpoints, a difference, or a scaling."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

from ..adapter import Adapter
from ..adapter.adapter import ExpertPacking, LayerNumbering, Orientation, RowOrder
from ..adapter.extras import refuse_extras
from ..adapter.weighted_sum import weighted_sum
from ..common.lazy import torch
from ..common.spelling import option
from ..conversion.base_model import common_base, find_base
from ..conversion.options import (
    DtypeName,
    ExpertFc2,
    LayerKeys,
    ModelClass,
    ModelLike,
    ReadOptions,
    TransformersVersion,
    WriteOptions,
    is_alpha,
)
from ..errors import Allowance, LoraBridgeError, explain_os_errors, warn
from ..formats.opening import AdapterLike, as_list, open_several
from ..formats.table import FormatName
from ..storage.tasks import Progress
from ..weights.simplifying import simplified
from .convert import Conversion, convert, require_taken


@explain_os_errors
def combine(
    adapters: AdapterLike | Sequence[AdapterLike],
    into: str | os.PathLike[str] | None = None,
    *,
    to: FormatName,
    weights: Sequence[float] | None = None,
    force: bool = False,
    progress: Progress | None = None,
    tp: int | None = None,
    ep: int | None = None,
    pp: int | None = None,
    etp: int | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    dtype: DtypeName | torch.dtype | None = None,
    lossy: bool | None = None,
    max_error: float | None = None,
    peft_version: str | None = None,
    transformers_version: TransformersVersion | None = None,
    model_class: ModelClass | None = None,
    layer_keys: LayerKeys | None = None,
    bridge_version: str | None = None,
    art_version: str | None = None,
    vllm_version: str | None = None,
    model: ModelLike | None = None,
    exclude: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    orientation: Orientation | None = None,
    packing: ExpertPacking | None = None,
    row_order: RowOrder | None = None,
    source_alpha: float | None = None,
    source_tp: int | None = None,
    source_etp: int | None = None,
    expert_fc2: ExpertFc2 | None = None,
    layer_numbering: LayerNumbering | None = None,
    allow: Sequence[Allowance] | None = None,
) -> Conversion:
    """Write the weighted sum of adapters' updates as one adapter. Its rank is the sum of theirs, or less.

    Args:
        adapters: One or a list, in any formats.
        into: The folder to write. With none, the result has the `tensors`.
        weights: One for each adapter, which may be negative. By default, the result is their mean.
        to, force, progress, tp, ep, pp, etp, rank, alpha, dtype, lossy, max_error, peft_version, transformers_version,
        model_class, layer_keys, bridge_version, art_version, vllm_version:
            As for `convert`.
        model, exclude, include, orientation, packing, row_order, source_alpha, source_tp, source_etp, expert_fc2,
        layer_numbering, allow:
            As for `open_adapter`, but they only fill in what an adapter does not state.

    >>> half = lora_bridge.combine("adapter", "half", to="peft", weights=[0.5])
    >>> round(lora_bridge.diff("adapter", "half").error, 6)
    0.5
    """
    reading, writing, sources = ReadOptions.pick(locals()), WriteOptions.pick(locals()), as_list(adapters)
    require_taken(to, writing)
    terms = [
        (source, weight) for source, weight in zip(sources, _checked(weights, len(sources)), strict=True) if weight
    ]
    opened = open_several([source for source, _ in terms], reading)
    plain = list(map(simplified, opened))
    _require_alike(plain)
    total = _on_one_base(weighted_sum(plain, [weight for _, weight in terms]), plain, model)
    warn(note for note in total.notes if not any(note in adapter.notes for adapter in opened))
    return convert(total, into, to=to, force=force, progress=progress, **writing.given())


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
