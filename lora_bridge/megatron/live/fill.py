"""What one rank is about to write into its model, and the values that an adapter gives its LoRA modules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ...adapter.adapter import Adapter
from ...adapter.compact import compact_site
from ...adapter.piece import load_updates
from ...algebra.lora import Update
from ...architectures.site import Site
from ...common import dtypes
from ...common.errors import LiveModelError
from ...common.lazy import torch
from ...common.messages import option
from ...conversion.slots import Fidelity, Slot, fit
from ...weights.rounding import RoundingCost
from .lora_modules import LocalFactor, LoraModule


class FoldedSlice(NamedTuple):
    """What a fold does to a slice of one module: its rounding, and the squared norm of what the weights change by."""

    cost: RoundingCost
    change: float


@dataclass
class RankReport:
    """What the other ranks need to know of it.

    Attributes:
        places: For each site and part, the experts that this rank has a place for.
        unfilled: The modules and experts that the adapter has nothing for.
        fidelity: Of filling LoRA modules.
        folded: Of a fold, by site, module, expert and slice.
    """

    places: dict[tuple[Site, str], set[int]] = field(default_factory=dict)
    unfilled: list[str] = field(default_factory=list)
    fidelity: Fidelity = field(default_factory=Fidelity)
    folded: dict[tuple[Site, str, int, int], FoldedSlice] = field(default_factory=dict)

    def add_place(self, site: Site, parts: Iterable[str], experts: Collection[int]) -> None:
        """Record that this rank has a place for these."""
        for part in parts:
            self.places.setdefault((site, part), set()).update(experts)


@dataclass
class Writes:
    """The planned writes to this rank's parameters. Nothing is written until a caller runs the `steps`."""

    steps: list[Callable[[], object]] = field(default_factory=list)
    report: RankReport = field(default_factory=RankReport)

    def run(self) -> None:
        """Change the model."""
        for step in self.steps:
            step()


def plan_fill(adapter: Adapter, modules: Sequence[LoraModule]) -> Writes:
    """Plan filling this rank's LoRA modules. Only the sites and experts that they hold are read."""
    writes, by_site = Writes(), dict[Site, list[LoraModule]]()
    for module in modules:
        by_site.setdefault(module.signature.site, []).append(module)
    for site, site_modules in by_site.items():
        experts = range(
            min(module.experts.start for module in site_modules), max(module.experts.stop for module in site_modules)
        )
        if any(module.shares_a_factor for module in site_modules):
            experts = range(site.batch)  # to see whether they all agree
        pieces = adapter.pieces.get(site, ())
        updates = load_updates(site, compact_site(site, pieces, experts), experts)
        for module in site_modules:
            layout = module.signature.layout
            writes.report.add_place(site, layout.parts, module.experts)
            if touching := [update for update in updates if update.layout.overlaps(layout)]:
                _fill(writes, module, touching, experts)
                continue
            writes.steps.append(module.b.values.zero_)  # its A stays, so that it can still be trained
            has_other_experts = any(piece.absent_experts for piece in pieces)
            writes.report.unfilled += _of_experts(module, module.experts) if has_other_experts else [_names(module)]
    return writes


def _names(module: LoraModule) -> str:
    site, layout = module.signature.site, module.signature.layout
    return " + ".join(site.name(leaf) for leaf, rows in site.separate.items() if rows.overlaps(layout))


def _of_experts(module: LoraModule, experts: Sequence[int]) -> list[str]:
    return [f"{_names(module)} of expert {expert}" for expert in experts]


def _fill(writes: Writes, module: LoraModule, updates: Sequence[Update], loaded: range) -> None:
    signature, site = module.signature, module.signature.site
    _require_room(module, updates)
    local_experts = range(module.experts.start - loaded.start, module.experts.stop - loaded.start)
    if not module.shares_a_factor:
        updates, local_experts = (
            [Update(update.layout, update.lora.of(local_experts)) for update in updates],
            range(len(local_experts)),
        )
    scale, dtype = signature.scale * (signature.fc2_fault_ranks or 1), dtypes.name_of(module.b.values.dtype)
    slot = Slot(site, module.name, signature.layout, signature.rank, scale, dtype)
    lora = next(fit(updates, [slot], writes.report.fidelity, module.a.values.device)).in_torch()
    b = signature.as_held(lora.b)
    used = (lora.a.any(2) | lora.b.any(1)).expand(
        max(lora.experts, local_experts.stop), -1
    )  # by expert and rank column
    absent = [expert for expert, index in zip(module.experts, local_experts, strict=True) if not used[index].any()]
    writes.report.unfilled += _of_experts(module, absent)
    used = used.any(0, keepdim=True) if module.shares_a_factor else used[local_experts.start : local_experts.stop]
    used = module.a.slice.of(used[:, :, None].expand(-1, -1, site.inputs))
    writes.steps.append(partial(_write_used, module.a.values, _local(module, module.a, lora.a, local_experts), used))
    writes.steps.append(partial(module.b.values.copy_, _local(module, module.b, b, local_experts)))


def _require_room(module: LoraModule, updates: Sequence[Update]) -> None:
    signature, needed = module.signature, sum(update.lora.rank for update in updates)
    if needed > signature.rank:
        why = f", since it fuses {len(updates)} pairs with As of their own" if len(updates) > 1 else ""
        raise LiveModelError(
            f"{module.name} has rank {signature.rank}, but the adapter needs {needed} there{why}",
            f"Build the model's LoRA with rank {needed} or more, or first lower the adapter's with "
            f"{option('rank', signature.rank)}, as a lossy conversion.",
        )
    if fault := signature.fault:
        pattern = signature.site.pattern(signature.site.leaf)
        raise LiveModelError(
            f"{fault.cause}, and so {module.name} cannot hold this update",
            fault.remedy,
            f"To keep what that module has learnt, convert with {option('merge_rest')}, and train on that new base. "
            f"To do without it, use {option('exclude', pattern)}.",
        )
    if signature.fc2_fault_ranks and signature.site.experts:
        raise LiveModelError(
            f"{module.name} computes a block-diagonal update at expert TP {signature.fc2_fault_ranks}, and so cannot "
            "hold this one",
            f"Train at expert TP 1, or do not adapt the experts' {signature.site.leaf}.",
        )


def _local(module: LoraModule, factor: LocalFactor, whole: torch.Tensor, local_experts: range) -> torch.Tensor:
    if factor.shared and not bool((whole == whole[:1]).all()):
        raise LiveModelError(
            f"{module.name} shares a factor among all experts, but the adapter's experts differ",
            "Build the model with LoRA(share_expert_adapters=False).",
        )
    whole = whole[:1] if factor.shared or len(whole) == 1 else whole[local_experts.start : local_experts.stop]
    return factor.slice.of(whole).clone()  # so that the rest can be freed


def _write_used(a: torch.Tensor, values: torch.Tensor, used: torch.Tensor) -> None:
    """Spare rank and absent experts keep the model's own A. With zeros in both factors they could never learn."""
    a.copy_(torch.where(used.to(a.device), values.to(a.device), a))
