"""Which of Bridge's LoRA settings hold an adapter, and at what ranks.

Bridge has one `dim` for all modules, with two ways to spend less: `CanonicalLoRA` keeps q, k and v apart, and
`normalize_moe_lora` divides the experts' rank by the router's top-k.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ....adapter import Adapter
from ....algebra.layout import Layout
from ....conversion.options import WriteOptions
from ....conversion.slots import Slot, alpha_of, at_one_rank, slots_of
from ....models.config import Config
from ....models.site import Role, Site
from ..names import MegatronNames, is_known, row_order
from ..topology import Topology
from .releases import release_of


@dataclass(frozen=True)
class LoraChoice:
    """A way to configure Bridge's LoRA, and the slots that the model then has."""

    slots: Sequence[Slot]
    dim: int
    alpha: float
    canonical: bool = False
    normalized: bool = False

    @property
    def kind(self) -> str:
        """The name of Bridge's class."""
        return "CanonicalLoRA" if self.canonical else "LoRA"

    @property
    def type(self) -> str:
        """That class's name in a config."""
        return "canonical_lora" if self.canonical else "lora"

    @property
    def module(self) -> str:
        """Where that class is."""
        return f"megatron.bridge.peft.{self.type}"

    @property
    def parameters(self) -> int:
        """How many are trained."""
        return sum(slot.site.batch * slot.rank * (slot.site.inputs + slot.layout.rows) for slot in self.slots)

    def part_of(self, slot: Slot) -> str | None:
        """For one of CanonicalLoRA's adapters: q, k or v."""
        return slot.layout.parts[0] if self.canonical and slot.site.role is Role.QKV else None


def least_choice(adapter: Adapter, options: WriteOptions, topology: Topology) -> LoraChoice:
    """The settings that hold the adapter with the fewest parameters."""
    return min(_choices(adapter, options, topology), key=lambda choice: choice.parameters)


def _choices(adapter: Adapter, options: WriteOptions, topology: Topology) -> Iterator[LoraChoice]:
    """Plain `LoRA` at one rank first, and then the others that can hold the adapter, unless a rank is asked for."""
    multiple_of = math.lcm(topology.tp, topology.etp)
    top_k = Config(adapter.spec.config).integer("num_experts_per_tok", default=1) if adapter.adapts_experts else 1
    for canonical in (False, True) if _can_be_canonical(adapter, topology) and not options.get("rank") else (False,):
        needed = _slots(adapter, options, topology, canonical)
        uniform = at_one_rank(needed, options, multiple_of)
        yield LoraChoice(uniform.slots, uniform.rank, uniform.alpha, canonical)
        if top_k > 1 and not options.get("rank") and not all(slot.site.experts for slot in needed):
            least = max(slot.rank if slot.site.experts else math.ceil(slot.rank / top_k) for slot in needed)
            step = math.lcm(topology.etp, topology.tp // math.gcd(topology.tp, top_k))
            rank = math.ceil(least / step) * step
            alpha = options.get("alpha") or alpha_of(uniform.alpha / uniform.rank, rank)  # the experts keep their scale
            ranks = [rank if slot.site.experts else rank * top_k for slot in needed]
            slots = [replace(slot, rank=own, scale=alpha / own) for slot, own in zip(needed, ranks, strict=True)]
            yield LoraChoice(slots, rank * top_k, alpha, canonical, normalized=True)


def _can_be_canonical(adapter: Adapter, topology: Topology) -> bool:
    """It has no gated attention. And it would part an MLP's gate and up, whose rows then load right at one TP only."""
    attention = [site for site in adapter.pieces if site.role is Role.QKV]
    has_mlp = any(site.role in (Role.MLP_IN, Role.SHARED_EXPERT_IN) or site.tower for site in adapter.pieces)
    fits = all(site.outputs.parts == ("q", "k", "v") and topology.tp <= site.groups for site in attention)
    return bool(attention) and fits and not has_mlp


def _slots(adapter: Adapter, options: WriteOptions, topology: Topology, canonical: bool) -> list[Slot]:
    """Bridge picks modules by kind, and numbers layers by stage, so a kind is on every layer or on none."""
    adapted = {(site.role, part) for site, piece in adapter.each_piece() for part in piece.layout.parts}
    names = MegatronNames(adapter.spec)
    kinds = set(map(names.target_pattern, adapter.pieces))
    if release_of(options).needs_all_of_qkv:
        adapted |= {(Role.QKV, part) for part in "qkv"}

    def matrices(site: Site) -> dict[str, Layout]:
        if canonical and site.role is Role.QKV:
            return {leaf: rows for leaf, rows in site.modules.items() if (site.role, rows.parts[0]) in adapted}
        # Loading interleaves gate and up for each rank, but takes DeltaNet's rows as they are.
        return {"+".join(site.modules): row_order(site, topology.tp if site.role is Role.DELTA_NET_IN else 1)}

    return slots_of(adapter, matrices, options, lambda site: is_known(site) and names.target_pattern(site) in kinds)
