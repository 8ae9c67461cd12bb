"""`load_into_megatron`: plan on every rank, agree, and only then write."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..adapter import Adapter, refuse_extras
from ..base.errors import Findings, LoraBridgeError, listing, warn
from ..base.lazy import torch
from ..base.ranks import distributed, together
from ..compact import compact_site
from ..formats.detect import Source, open_adapter
from ..formats.fit import Ledger
from ..formats.options import validate
from ..left_out import Omission, measure_omission
from ..weights.merger import Loss, rounding_notes
from .fill import Writes, plan_fill
from .fold import plan_fold
from .gather import remember_base
from .model import LocalModel
from .ports import find_ports

_UNTOUCHED = "The model is untouched on every rank."


@dataclass(frozen=True)
class Loading:
    """What `load_into_megatron` did, over all ranks."""

    kept: str  # "bit-exact", "same update", "lossy" (a narrower dtype, or exclusions) or "folded"
    error: float  # the largest relative error of any one module's update
    unfilled: tuple[str, ...]  # LoRA modules and experts that the adapter has nothing for. Their B is now zero
    lost: float = 0.0  # by a fold: the norm of the rounding error over the norm of the update
    notes: tuple[str, ...] = ()


def load_into_megatron(
    model: Any,
    adapter: Source,
    *,
    base: Any = None,
    fold: bool = False,
    expert_fc2: str | None = None,
    group: Any = None,
) -> Loading:
    """Fill the LoRA modules of a Megatron model, or of its list of pipeline chunks. Every rank of `group` must call it.

    `base` is the Hugging Face model's folder, hub id or config, if the adapter does not name it. With `fold`, the
    update is added to the base weights of a model that has no LoRA modules.
    """
    planned: list[tuple[Adapter, Writes]] = []
    is_first = not distributed() or torch.distributed.get_rank(group) == 0

    def plan() -> Writes:
        validate({"expert_fc2": expert_fc2}, ["expert_fc2"])
        opened = open_adapter(adapter, model=base)
        refuse_extras(opened, "Megatron")
        local = LocalModel(model, opened.spec)
        ports, foreign = find_ports(local, expert_fc2)
        if fold and (ports or foreign):
            raise LoraBridgeError("the model has LoRA modules, and fold=True would go around them", "Drop fold=True.")
        writes = plan_fold(opened, local) if fold else plan_fill(opened, ports)
        writes.unfilled += [f"{name} (outside the language model, and left as it is)" for name in foreign]
        planned.append((opened, writes))
        return replace(writes, steps=[])

    def write() -> None:
        for step in planned[0][1].steps:
            step()

    with torch.no_grad():
        everyone = together(plan, _UNTOUCHED, group)
        together(lambda: _check_coverage(planned[0][0], everyone, fold), _UNTOUCHED, group)
        omission = together(lambda: measure_omission(planned[0][0]) if is_first else Omission(), _UNTOUCHED, group)[0]
        together(write, "The model is partly written: load it again.", group)
    remember_base(model, planned[0][0])
    ledgers = [writes.ledger for writes in everyone]
    total = Ledger(
        {c for one in ledgers for c in one.changes},
        [e for one in ledgers for e in one.errors],
        any(one.lossy for one in ledgers),
    )
    total.add_source(planned[0][0], omission)
    errors, lost = _rounding(everyone)
    unfilled = tuple(dict.fromkeys(name for writes in everyone for name in writes.unfilled))
    notes = [*omission.notes, *rounding_notes(lost)]
    if unfilled:
        notes.append(f"the adapter has nothing for {len(unfilled)} LoRA modules: {listing(unfilled, 4)}")
    warn(notes if is_first else ())
    error = max([*total.errors, *errors], default=0.0)
    return Loading("folded" if fold else total.kept, error, unfilled, lost, (*planned[0][0].notes, *notes))


def _rounding(everyone: Sequence[Writes]) -> tuple[list[float], float]:
    """The relative error that a fold caused in each module and expert, and in the whole update."""
    slices = {key: squares for writes in everyone for key, squares in writes.squares.items()}  # replicas count once
    by_matrix: dict[tuple[str, int], list[tuple[float, float, float]]] = {}
    for (module, expert, _), squares in slices.items():
        by_matrix.setdefault((module, expert), []).append(squares)
    sums = [[math.fsum(column) for column in zip(*own, strict=True)] for own in by_matrix.values()]
    errors = [math.sqrt(gap / max(update, became)) for update, became, gap in sums if gap]
    return errors, Loss([(update, gap) for update, _, gap in sums]).lost


def _check_coverage(adapter: Adapter, everyone: Sequence[Writes], fold: bool) -> None:
    """Every part of the adapter must have found its place, for every expert, on some rank."""
    covered: dict[tuple[str, str], set[int]] = {}
    for site_name, part, start, stop in set().union(*(writes.covered for writes in everyone)):
        covered.setdefault((site_name, part), set()).update(range(start, stop))
    if not covered and not fold:
        advice = "Apply Bridge's or ART's LoRA first, or pass fold=True to add the update to the base weights."
        raise LoraBridgeError("the model has no LoRA modules", advice)
    findings = Findings()
    for site, pieces in adapter.blocks.items():
        homeless = {
            p for p in site.fused.parts if len(covered.get((f"{site.path} {site.megatron}", p), ())) < site.batch
        }
        strays = [piece for piece in pieces if homeless & set(piece.layout.parts)]
        for piece in compact_site(site, strays):  # zeros that only fill a gap need no place
            for leaf, rows in site.separate.items():
                if homeless & set(piece.layout.parts) & set(rows.parts):
                    findings.add(
                        f"{site.megatron} {leaf}",
                        f"the adapter changes {site.name(leaf)}, but the model's {site.megatron} has no place for it",
                        "Target it and pass every pipeline chunk, or open the adapter with exclude=[...].",
                    )
    findings.raise_any()
