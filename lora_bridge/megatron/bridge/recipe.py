"""What Bridge's trainer can start from, and the settings that it needs for that. It reads none from a checkpoint.

Bridge has one `dim` for all modules, with two ways to spend less: `CanonicalLoRA` keeps q, k and v apart, and
`normalize_moe_lora` divides the experts' rank by the router's top-k.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...adapter.adapter import Adapter
from ...adapter.extras import Extra, RouterBias
from ...adapter.permutations import has_gated_experts
from ...algebra.layout import Layout
from ...architectures.config import Config
from ...architectures.site import Role, Site
from ...architectures.spec import ModelSpec
from ...common.errors import FindingKind, LoraBridgeError, TargetError
from ...common.messages import option
from ...conversion.options import WriteOptions
from ...conversion.slots import Slot, alpha_of, at_one_rank, slots_of
from ...conversion.verdict import Consumer, Problem, refuse_unsupported
from ...storage.file_kinds import MERGE_RECORD
from ..model_types import has_router_biases
from ..modules import BIAS_RATE, OVERLAP, fault_of, fc2_fault
from ..names import SHARED_FC2, MegatronModule, MegatronNames, find_module, module_of
from ..topology import Topology
from .releases import BridgeRelease, release_of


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
            slots = [
                replace(slot, rank=slot_rank, scale=alpha / slot_rank)
                for slot, slot_rank in zip(needed, ranks, strict=True)
            ]
            yield LoraChoice(slots, rank * top_k, alpha, canonical, normalized=True)


def _can_be_canonical(adapter: Adapter, topology: Topology) -> bool:
    """It has no gated attention. And it would part an MLP's gate and up, whose rows then load right at one TP only."""
    adapts_attention = any(site.role is Role.QKV for site in adapter.pieces)
    attention = [site for site in adapter.spec.sites if site.role is Role.QKV]
    has_mlp = any(site.role in (Role.MLP_IN, Role.SHARED_EXPERT_IN) or site.tower for site in adapter.pieces)
    fits = all(site.outputs.parts == ("q", "k", "v") and topology.tp <= site.groups for site in attention)
    is_alike = len({site.outputs for site in attention}) == 1  # it takes the sizes from the model's config
    return adapts_attention and fits and is_alike and not has_mlp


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
        return {"+".join(site.modules): names.module(site).rows(topology.tp if site.role is Role.DELTA_NET_IN else 1)}

    targeted = {module.site for module in names.modules if names.target_pattern(module.site) in kinds}
    return slots_of(adapter, matrices, options, targeted.__contains__)


@dataclass(frozen=True)
class Recipe:
    """The settings under which the trainer computes what the adapter does.

    Attributes:
        adapter: What it starts from.
        release: Bridge's.
        choice: The kind of LoRA, and its slots.
        lora: The arguments of that kind's class.
        model: Fields of Megatron's config, with the values that they must have.
        new_base: The folder of the base, if a merge has made that, so that no recipe names it.
    """

    adapter: Adapter
    release: BridgeRelease
    choice: LoraChoice
    lora: Mapping[str, Any]
    model: Mapping[str, Any]
    new_base: str | None

    @property
    def pretrained_checkpoint(self) -> str:
        """Where the trainer gets that base. An older one needs it imported into Megatron's format first."""
        return f"{self.new_base}" if self.release.loads_hf_base else f"{self.new_base}-megatron"

    @property
    def depends_on_tp(self) -> bool:
        """Whether a checkpoint's rows are in order for one TP only. Loading does not reorder DeltaNet's."""
        return any(site.role is Role.DELTA_NET_IN for site in self.adapter.pieces)

    @property
    def mixing_module(self) -> MegatronModule | None:
        """One whose LoRA would be wrong under sequence parallelism."""
        modules = (module_of(self.adapter.spec, site) for site in self.adapter.pieces)
        return next(filter(self.release.fault_under_tp, modules), None)

    @property
    def most_tp(self) -> int | None:
        """CanonicalLoRA is wrong with more ranks than key-value heads."""
        return min((slot.site.groups for slot in self.choice.slots if self.choice.part_of(slot)), default=None)

    @property
    def swaps_expert_rows(self) -> bool:
        """Whether the release misorders some of these rows as it loads a checkpoint."""
        return self.release.swaps_expert_rows and any(map(has_gated_experts, self.adapter.pieces))


def trainer(options: WriteOptions) -> Consumer:
    """What the chosen release takes, at the layout in the options."""
    release = release_of(options)

    def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
        if site.is_embedding or site.kernel or site.role is Role.SHARED_EXPERT_GATE:
            return "refused", "it has no LoRA for that module"
        if (module := find_module(spec, site)) is None:
            return "unproved", "its name for that module is not known"
        if fault := fault_of(module):
            return "misread", fault.cause
        if (options.get("tp") or 1) > 1 and (fault := release.fault_under_tp(module)):
            return "misread", f"{fault.cause}, and experts are not trained under TP without that"
        return None

    def holds(adapter: Adapter) -> Sequence[Extra]:
        return [extra for extra in adapter.extras if isinstance(extra, RouterBias) and release.saves_router_biases]

    return Consumer("Megatron-Bridge", unsupported, holds)


def recipe_for(adapter: Adapter, options: WriteOptions, held: Sequence[Extra]) -> Recipe:
    """Each module gets the least rank that Bridge can be told to use. It raises unless all else is `held`."""
    release, consumer = release_of(options), trainer(options)
    release.require_has(adapter.spec)
    names = MegatronNames(adapter.spec, release.numbering(adapter.spec))
    refuse_unsupported(adapter, consumer.name, consumer.unsupported, held)
    _require_in_every_layer(adapter)
    topology = Topology.of(options, adapter.spec)
    for module in map(names.module, adapter.pieces):
        topology.require_even_cut(module.site, module.layout, module.split)
        if fault := fc2_fault(module, topology.ranks_of(module.site), shared_expert_overlaps=False):
            raise TargetError(f"{fault}, which cannot be this update", f"Train with {option('etp', 1)}.")
    choice = least_choice(adapter, options, topology)
    is_merged = adapter.is_base_new or os.path.exists(os.path.join(adapter.base or os.devnull, MERGE_RECORD))
    lora, model = _lora_settings(adapter, choice, names), _model_settings(adapter, choice, release)
    return Recipe(adapter, release, choice, lora, model, adapter.base if is_merged else None)


def _require_in_every_layer(adapter: Adapter) -> None:
    """Bridge picks modules by kind, so it would also adapt those whose rows we cannot fill."""
    adapted = {site.role: site for site in adapter.pieces if site.layer is not None and site.role is not Role.OTHER}
    for site in adapter.spec.sites:
        if site.layer is not None and site.role in adapted and not find_module(adapter.spec, site):
            exclusions = " and ".join(option("exclude", site.pattern(leaf)) for leaf in adapted[site.role].modules)
            raise LoraBridgeError(
                f"how Megatron holds {site.name(site.leaf)} is not known, and Bridge would adapt it with its like",
                f"Leave them out with {exclusions}.",
                kind=FindingKind.UNSUPPORTED,
            )


def _lora_settings(adapter: Adapter, choice: LoraChoice, names: MegatronNames) -> dict[str, Any]:
    kinds = list(dict.fromkeys(site.role for site in adapter.pieces))
    slots = sorted(choice.slots, key=lambda slot: kinds.index(slot.site.role))
    patterns = dict.fromkeys(names.target_pattern(slot.site, choice.part_of(slot), choice.canonical) for slot in slots)
    dropout = adapter.config.get("lora_dropout")
    lora: dict[str, Any] = {"target_modules": list(patterns), "dim": choice.dim, "alpha": choice.alpha}
    lora["dropout"] = dropout if isinstance(dropout, float) and 0 < dropout < 1 else 0.0
    if adapter.adapts_experts:
        lora["share_expert_adapters"] = False  # the default would average the experts, in silence
    return lora | {"normalize_moe_lora": True} if choice.normalized else lora


def _model_settings(adapter: Adapter, choice: LoraChoice, release: BridgeRelease) -> dict[str, Any]:
    roles, settings = {site.role for site in adapter.pieces}, dict[str, Any]()
    swapped = release.swaps_expert_rows and any(map(has_gated_experts, adapter.pieces))
    if swapped or (choice.canonical and Role.EXPERTS_IN in roles):
        settings["moe_grouped_gemm"] = True
    if swapped or Role.EXPERTS_OUT in roles:
        settings["expert_tensor_parallel_size"] = 1
    if any(module_of(adapter.spec, site).name.endswith(SHARED_FC2) for site in adapter.pieces):
        settings[OVERLAP] = False
    if has_router_biases(adapter.spec) and not release.saves_router_biases:
        settings[BIAS_RATE] = 0.0  # or it would train with biases that it never saves
    return settings
