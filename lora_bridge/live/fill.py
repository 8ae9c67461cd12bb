"""The values that an adapter gives this rank's LoRA modules. Nothing is written until a caller runs the writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ..adapter import Adapter, Piece, load_updates
from ..algebra.regroup import Update
from ..base import dtypes
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..compact import compact_site
from ..formats.fit import Ledger, Slot, fit
from ..spec import Site
from .ports import Factor, Port


@dataclass
class Writes:
    """What one rank is about to do."""

    steps: list[Callable[[], object]] = field(default_factory=list)
    filled: list[str] = field(default_factory=list)
    unfilled: list[str] = field(default_factory=list)
    covered: set[tuple[str, str, int, int]] = field(default_factory=set)  # Megatron's site, part, run of experts
    ledger: Ledger = field(default_factory=Ledger)
    # Of a fold. By module, expert and slice, the squared norms of the update, of what it became, and of the gap.
    squares: dict[tuple[str, int, int], tuple[float, float, float]] = field(default_factory=dict)

    def cover(self, site: Site, parts: Sequence[str], experts: range) -> None:
        self.covered.update((f"{site.path} {site.megatron}", part, experts.start, experts.stop) for part in parts)


def plan_fill(adapter: Adapter, ports: Sequence[Port]) -> Writes:
    writes, by_site = Writes(), dict[Site, list[Port]]()
    for port in ports:
        by_site.setdefault(port.site, []).append(port)
    for site, own in by_site.items():
        experts = range(min(port.experts.start for port in own), max(port.experts.stop for port in own))
        if any(port.a.shared or port.b.shared for port in own):
            experts = range(site.batch)  # to see whether they all agree
        pieces: Sequence[Piece] = compact_site(site, adapter.blocks.get(site, ()), experts)
        updates = load_updates(site, pieces, experts)
        for port in own:
            writes.cover(site, port.layout.parts, port.experts)
            if touching := [update for update in updates if update.layout.shares(port.layout)]:
                _fill(writes, port, touching, experts)
            else:  # its A stays, so that it can still be trained
                # Where the adapter has other experts of this module, only these are missing.
                elsewhere = any(piece.absent_experts for piece in adapter.blocks.get(site, ()))
                experts_of = [f" of expert {expert}" for expert in port.experts] if elsewhere else [""]
                writes.unfilled += [_modules_of(port) + suffix for suffix in experts_of]
                writes.steps.append(port.b.values.zero_)
    return writes


def _modules_of(port: Port) -> str:
    return " + ".join(port.site.name(leaf) for leaf, rows in port.site.separate.items() if rows.shares(port.layout))


def _fill(writes: Writes, port: Port, updates: Sequence[Update], loaded: range) -> None:
    needed = sum(update.lora.rank for update in updates)
    if needed > port.rank:
        why = f", since it fuses {len(updates)} pairs with As of their own" if len(updates) > 1 else ""
        raise LoraBridgeError(
            f"{port.name} has rank {port.rank}, but the adapter needs {needed} there{why}",
            f"Build the model's LoRA with rank {needed} or more, or convert the adapter with --rank and --lossy first.",
        )
    if port.odd_ways and port.site.experts:
        raise LoraBridgeError(
            f"{port.name} computes a block-diagonal update at expert TP {port.odd_ways}, and so cannot hold this one",
            "Train at expert TP 1, or do not adapt the experts' down_proj.",
        )
    own = range(port.experts.start - loaded.start, port.experts.stop - loaded.start)
    if not (port.a.shared or port.b.shared):
        updates, own = [Update(update.layout, update.lora.of(own)) for update in updates], range(len(own))
    dtype = dtypes.name_of(port.b.values.dtype)
    slot = Slot(port.site, port.name, port.layout, port.rank, port.scale * (port.odd_ways or 1), dtype)
    (lora,) = fit(updates, [slot], writes.ledger, port.a.values.device)
    b = torch.nn.functional.pad(lora.b, (0, 0, 0, port.rows - port.layout.rows))
    used = (lora.a.any(2) | lora.b.any(1)).expand(max(lora.experts, own.stop), -1)  # by expert and rank column
    absent = [expert for expert, index in zip(port.experts, own, strict=True) if not used[index].any()]
    writes.unfilled += [f"{_modules_of(port)} of expert {expert}" for expert in absent]
    used = used.any(0, keepdim=True) if port.a.shared or port.b.shared else used[own.start : own.stop]
    used = port.a.cut.of(used[:, :, None].expand(-1, -1, port.site.inputs))
    writes.steps.append(partial(_write, port.a.values, _slice(port, port.a, lora.a, own), used))
    writes.steps.append(partial(port.b.values.copy_, _slice(port, port.b, b, own)))
    writes.filled.append(port.name)


def _slice(port: Port, factor: Factor, whole: torch.Tensor, own: range) -> torch.Tensor:
    if factor.shared and not bool((whole == whole[:1]).all()):
        raise LoraBridgeError(
            f"{port.name} shares a factor among all experts, but the adapter's experts differ",
            "Build the model with LoRA(share_expert_adapters=False).",
        )
    whole = whole[:1] if factor.shared or len(whole) == 1 else whole[own.start : own.stop]
    return factor.cut.of(whole).clone()  # so that the rest can be freed


def _write(a: torch.Tensor, values: torch.Tensor, used: torch.Tensor) -> None:
    """Spare rank and absent experts keep the model's own A. With zeros in both factors it could never learn."""
    a.copy_(torch.where(used.to(a.device), values.to(a.device), a))
