"""The values that an adapter gives this rank's LoRA modules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..adapter import Adapter, load_updates
from ..adapter.compact import compact_site
from ..algebra.regroup import Update
from ..common import dtypes
from ..common.lazy import torch
from ..common.spelling import option
from ..conversion.fit import fit
from ..conversion.slots import Slot
from ..errors import LoraBridgeError
from ..formats.megatron.bridge.modules import mixing_fault
from ..models.site import Site
from .lora_modules import LocalFactor, LoraModule
from .writes import Writes


def plan_fill(adapter: Adapter, modules: Sequence[LoraModule]) -> Writes:
    """Plan filling this rank's LoRA modules. Only the sites and experts that they hold are read."""
    writes, by_site = Writes(), dict[Site, list[LoraModule]]()
    for module in modules:
        by_site.setdefault(module.signature.site, []).append(module)
    for site, own in by_site.items():
        experts = range(min(module.experts.start for module in own), max(module.experts.stop for module in own))
        if any(module.shares_a_factor for module in own):
            experts = range(site.batch)  # to see whether they all agree
        pieces = adapter.pieces.get(site, ())
        updates = load_updates(site, compact_site(site, pieces, experts), experts)
        for module in own:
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
    own = range(module.experts.start - loaded.start, module.experts.stop - loaded.start)
    if not module.shares_a_factor:
        updates, own = [Update(update.layout, update.lora.of(own)) for update in updates], range(len(own))
    scale, dtype = signature.scale * (signature.fc2_fault_ranks or 1), dtypes.name_of(module.b.values.dtype)
    slot = Slot(site, module.name, signature.layout, signature.rank, scale, dtype)
    (lora,) = fit(updates, [slot], writes.report.fidelity, module.a.values.device)
    b = signature.as_held(lora.b)
    used = (lora.a.any(2) | lora.b.any(1)).expand(max(lora.experts, own.stop), -1)  # by expert and rank column
    absent = [expert for expert, index in zip(module.experts, own, strict=True) if not used[index].any()]
    writes.report.unfilled += _of_experts(module, absent)
    used = used.any(0, keepdim=True) if module.shares_a_factor else used[own.start : own.stop]
    used = module.a.slice.of(used[:, :, None].expand(-1, -1, site.inputs))
    writes.steps.append(partial(_write_used, module.a.values, _local(module, module.a, lora.a, own), used))
    writes.steps.append(partial(module.b.values.copy_, _local(module, module.b, b, own)))


def _require_room(module: LoraModule, updates: Sequence[Update]) -> None:
    signature, needed = module.signature, sum(update.lora.rank for update in updates)
    if needed > signature.rank:
        why = f", since it fuses {len(updates)} pairs with As of their own" if len(updates) > 1 else ""
        raise LoraBridgeError(
            f"{module.name} has rank {signature.rank}, but the adapter needs {needed} there{why}",
            f"Build the model's LoRA with rank {needed} or more, or first lower the adapter's with "
            f"{option('rank', signature.rank)}, as a lossy conversion.",
        )
    if signature.mixes_tokens:
        pattern = signature.site.pattern(signature.site.leaf)
        raise LoraBridgeError(
            f"{mixing_fault(signature.site)}, and so {module.name} cannot hold this update",
            f"Train at TP 1, or do without what that module has learnt: use "
            f"{option('exclude', pattern)}, and do not target it.",
        )
    if signature.fc2_fault_ranks and signature.site.experts:
        raise LoraBridgeError(
            f"{module.name} computes a block-diagonal update at expert TP {signature.fc2_fault_ranks}, and so cannot "
            "hold this one",
            f"Train at expert TP 1, or do not adapt the experts' {signature.site.leaf}.",
        )


def _local(module: LoraModule, factor: LocalFactor, whole: torch.Tensor, own: range) -> torch.Tensor:
    if factor.shared and not bool((whole == whole[:1]).all()):
        raise LoraBridgeError(
            f"{module.name} shares a factor among all experts, but the adapter's experts differ",
            "Build the model with LoRA(share_expert_adapters=False).",
        )
    whole = whole[:1] if factor.shared or len(whole) == 1 else whole[own.start : own.stop]
    return factor.slice.of(whole).clone()  # so that the rest can be freed


def _write_used(a: torch.Tensor, values: torch.Tensor, used: torch.Tensor) -> None:
    """Spare rank and absent experts keep the model's own A. With zeros in both factors they could never learn."""
    a.copy_(torch.where(used.to(a.device), values.to(a.device), a))
