"""Converting an adapter, to a folder or in memory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from ..adapter import Adapter
from ..base.errors import LoraBridgeError, explain_os_errors, warn
from ..base.lazy import torch
from ..compact import SampleMisled, compact
from ..formats import marker
from ..formats.detect import Source, open_adapter
from ..formats.fit import Ledger
from ..formats.options import Hints, Options, Wishes, flag, subset, validate
from ..formats.plan import Plan
from ..formats.targets import COMMON_WISHES, TARGETS
from ..left_out import measure_omission
from ..storage.staging import Stage, staged
from ..storage.tasks import Progress


@dataclass(frozen=True)
class Conversion:
    """What `convert` did."""

    format: str
    path: Path | None
    kept: str  # "bit-exact", "same update" or "lossy"
    changes: tuple[str, ...]  # such as "padded", "fused" and "rescaled"
    error: float  # the largest relative error of any one module's update, as `diff` would find it
    tensor_count: int
    nbytes: int
    notes: tuple[str, ...]
    next_step: str | None  # the serve command, or the trainer's settings
    config: dict[str, Any]
    tensors: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)  # only with no destination
    left_out: float = 0.0  # the share of the update's norm that `exclude` left out, from 0 to 1


@explain_os_errors
def convert(
    source: Source,
    destination: str | os.PathLike[str] | None = None,
    *,
    to: str,
    force: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Write the adapter in the format `to`. With no destination, return its `tensors` and `config` instead."""
    validate(options, Options.__annotations__)
    wishes = _wishes(to, options)
    adapter = open_adapter(source, **subset(options, Hints.__annotations__))
    if destination is None:
        return _in_memory(adapter, to, wishes, views=False)
    path = Path(os.path.expanduser(destination))
    with staged(path, force, filter(None, [adapter.path]), filter(None, [adapter.model_path])) as stage:
        try:
            plan, ledger = _save(compact(adapter, trust_sample=True), to, wishes, stage, progress)
        except SampleMisled:
            plan, ledger = _save(compact(adapter), to, wishes, stage, progress)
        done = _report(adapter, plan, ledger, to, path, plan.config, {})  # it may read the source, and so fail
    warn(done.notes[len(adapter.notes) :])
    return done


def peft_to_megatron(
    state_dict: Mapping[str, torch.Tensor], config: Mapping[str, Any] | Any, **options: Unpack[Options]
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Per-expert pairs in Megatron's row order, as views of the input wherever they can be, and their config."""
    return _state_dict(state_dict, config, "megatron", options)


def megatron_to_peft(
    state_dict: Mapping[str, torch.Tensor], config: Mapping[str, Any] | Any, **options: Unpack[Options]
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The state dict that PEFT loads, and the fields of its LoraConfig."""
    return _state_dict(state_dict, config, "peft", {"row_order": "megatron", **options})


def _state_dict(
    tensors: Mapping[str, torch.Tensor], config: Any, to: str, options: Mapping[str, Any]
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    validate(options, Options.__annotations__)
    adapter = open_adapter(tensors, config, **subset(options, Hints.__annotations__))
    done = _in_memory(adapter, to, _wishes(to, options), views=True)
    return done.tensors, done.config


def _wishes(to: str, options: Mapping[str, Any]) -> Wishes:
    if to not in TARGETS:
        raise LoraBridgeError(f"{to!r} is no format that can be written", f"Choose from {', '.join(TARGETS)}.")
    wishes: Wishes = subset(options, Wishes.__annotations__)
    for keyword in wishes.keys() - {*COMMON_WISHES, *TARGETS[to].wishes}:
        takers = " or ".join(name for name, target in TARGETS.items() if keyword in target.wishes)
        raise LoraBridgeError(f"{flag(keyword)} has no meaning for --to {to}", f"It goes with {takers}.")
    return wishes


def _save(adapter: Adapter, to: str, wishes: Wishes, stage: Stage, progress: Progress | None) -> tuple[Plan, Ledger]:
    stage.clear()  # of an attempt that a sample misled
    plan, ledger = TARGETS[to].plan(adapter, wishes), Ledger()
    plan.save(stage, ledger, progress)
    return plan, ledger


def _in_memory(adapter: Adapter, to: str, wishes: Wishes, views: bool) -> Conversion:
    plan, ledger = TARGETS[to].plan(compact(adapter), wishes), Ledger()
    tensors = plan.state_dict(ledger, views)
    # There is no header to carry the marker. PEFT's config takes no unknown field, and its stamp says the same.
    config = plan.config if to == "peft" else plan.config | {marker.KEY: plan.marker}
    done = _report(adapter, plan, ledger, to, None, config, tensors)
    warn(done.notes[len(adapter.notes) :])
    return done


def _report(
    source: Adapter,
    plan: Plan,
    ledger: Ledger,
    to: str,
    path: Path | None,
    config: dict[str, Any],
    tensors: dict[str, torch.Tensor],
) -> Conversion:
    notes = [*plan.adapter.notes, *plan.notes]
    if ledger.lossy:
        notes.append(f"this is lossy: the largest relative error of a module that was kept is {max(ledger.errors):.2g}")
    omission = measure_omission(source)
    ledger.add_source(plan.adapter, omission)
    notes += omission.notes
    stacks = [stack for block in plan.blocks(ledger) for stack in block.stacks]
    return Conversion(
        format=to,
        path=path,
        kept=ledger.kept,
        changes=tuple(sorted(ledger.changes)),
        error=max(ledger.errors, default=0.0),
        tensor_count=sum(len(stack.names) for stack in stacks),
        nbytes=sum(stack.nbytes for stack in stacks),
        notes=tuple(notes),
        next_step=plan.next_step(os.path.abspath(path)) if plan.next_step and path else None,
        config=config,
        tensors=tensors,
        left_out=omission.share,
    )
