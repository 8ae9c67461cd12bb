"""Where a checkpoint has each row of a model's weights, found by saving numbered rows with transformers' own code.

Loading may rename, stack, join, split, transpose or permute tensors, and each release adds ways. So we read none of its
rules. Each weight is replaced by a thin probe, whose values say which weight, expert and row they are, and we look at
what comes out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from ..names import split_expert
from .inventory import CheckpointTensor, RowRun, Shape, Weight

_NEXT_EXPERT, _NEXT_WEIGHT = 2**32, 2**33  # what each adds to a row's number
_MOST_RUNS = 8  # more is a permutation


def checkpoint_tensors(model: Any, weights: Sequence[Weight]) -> Iterator[CheckpointTensor]:
    """Those that are whole runs, in any order, of the rows of weights under one parent module."""
    _set_rules(model)
    by_parent: dict[str, list[Weight]] = {}
    for weight in weights:
        by_parent.setdefault(weight.parent, []).append(weight)
    for siblings in by_parent.values():
        yield from _saved(model, siblings)


def stored_names(model: Any, shapes: Mapping[str, Shape]) -> dict[str, str]:
    """Of these tensors, those that saving only renames, or leaves alone."""
    _set_rules(model)
    probes = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    names = {id(probe): name for name, probe in probes.items()}
    try:
        saved = revert_weight_conversion(model, probes)
    except Exception:
        halves = (dict(list(shapes.items())[start::2]) for start in (0, 1) if len(shapes) > 1)
        return {name: key for half in halves for name, key in stored_names(model, half).items()}
    return {names[id(values)]: key for key, values in saved.items() if id(values) in names}


def _set_rules(model: Any) -> None:
    rules = get_model_conversion_mapping(model, add_legacy=False)
    # As when it saves a new model: these only let a class load another's checkpoint.
    model._weight_conversions = [rule for rule in rules if type(rule).__name__ != "PrefixChange"]


def _saved(model: Any, weights: Sequence[Weight]) -> list[CheckpointTensor]:
    probes = {w.name if w.experts else f"{w.name}.weight": _probe(w, number) for number, w in enumerate(weights)}
    try:
        saved = revert_weight_conversion(model, probes)
    except Exception:  # a rule needs the real sizes, or has no inverse
        return [found for weight in weights for found in _saved(model, [weight])] if len(weights) > 1 else []
    found = (_decoded(key, values, weights) for key, values in saved.items() if split_expert(key)[1] in (None, 0))
    return [tensor for tensor in found if tensor]


def _probe(weight: Weight, number: int) -> torch.Tensor:
    """Two experts and two inputs. The second input has the first's numbers negated, which shows the axis."""
    rows = torch.arange(1, weight.outputs + 1, dtype=torch.float64, device="cpu") + number * _NEXT_WEIGHT
    if weight.experts:
        rows = torch.stack([rows, rows + _NEXT_EXPERT])
    return torch.stack([rows, -rows], -2 if weight.transposed else -1)


def _decoded(key: str, values: torch.Tensor, weights: Sequence[Weight]) -> CheckpointTensor | None:
    name, expert = split_expert(key.removesuffix(".weight"))
    if values.ndim == 3 and len(values) == 2 and values[1].abs().equal(values[0].abs() + _NEXT_EXPERT):
        values = values[0]
    for transposed in (False, True) if values.ndim == 2 else ():
        inputs = values if transposed else values.T
        if len(inputs) != 2 or not inputs[1].equal(-inputs[0]) or inputs[0].min() <= 0:
            continue
        rows = inputs[0].long() - 1
        for alternating in (False, True):
            if runs := _runs_of_rows(torch.cat([rows[::2], rows[1::2]]) if alternating else rows, weights):
                return CheckpointTensor(name, runs, alternating, (), transposed, per_expert=expert is not None)
        if (runs := _runs_of_rows(rows.sort().values, weights)) and not any(weight.experts for weight in weights):
            return CheckpointTensor(name, runs, False, tuple(rows.argsort().argsort().tolist()), transposed)
    return None


def _runs_of_rows(rows: torch.Tensor, weights: Sequence[Weight]) -> tuple[RowRun, ...]:
    """Empty unless each run is a whole weight of the first expert, or half of one."""
    breaks = ((rows.diff() != 1).nonzero().flatten() + 1).tolist()
    runs = []
    for run in rows.tensor_split(breaks) if len(breaks) < _MOST_RUNS else ():
        number, start = divmod(int(run[0]), _NEXT_WEIGHT)
        if number >= len(weights):
            return ()
        size, stop = weights[number].outputs, start + len(run)
        if (2 * start, 2 * stop) not in ((0, 2 * size), (0, size), (size, 2 * size)):
            return ()
        runs.append(RowRun(weights[number].name, start, stop))
    return tuple(runs)
