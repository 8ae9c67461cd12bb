"""What Bridge's trainer can start from, and the settings that it needs for that. It reads none from a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....adapter import Adapter, Extra
from ....adapter.edits import RouterBias
from ....adapter.permutations import has_gated_experts
from ....common.spelling import option
from ....conversion.format import Consumer
from ....conversion.options import WriteOptions
from ....conversion.unsupported import refuse_unsupported
from ....conversion.verdict import Problem
from ....errors import LoraBridgeError
from ....models.site import Role, Site
from ....models.spec import ModelSpec
from ....storage.file_kinds import MERGE_RECORD
from ..names import WITH_EXPERT_BIAS, MegatronNames, is_known
from ..topology import Topology
from .modules import BIAS_RATE, OVERLAP, fc2_fault, mixing_fault
from .ranks import LoraChoice, least_choice
from .releases import BridgeRelease, release_of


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
    def mixing_site(self) -> Site | None:
        """One whose LoRA would be wrong under sequence parallelism."""
        return next(filter(self.release.mixes_tokens, self.adapter.pieces), None)

    @property
    def most_tp(self) -> int | None:
        """CanonicalLoRA is wrong with more ranks than key-value heads."""
        return min((slot.site.groups for slot in self.choice.slots if self.choice.part_of(slot)), default=None)

    @property
    def swaps_expert_rows(self) -> bool:
        """Whether the release misorders some of these rows as it loads a checkpoint."""
        return self.release.swaps_expert_rows and any(map(has_gated_experts, self.adapter.pieces))


def has_router_biases(spec: ModelSpec) -> bool:
    """Whether the model's routers balance their experts by a bias."""
    return spec.family in WITH_EXPERT_BIAS and spec.experts > 0


def trainer(options: WriteOptions) -> Consumer:
    """What the chosen release takes, at the layout in the options."""
    release = release_of(options)

    def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
        if site.is_embedding or site.kernel or site.role is Role.SHARED_EXPERT_GATE:
            return "refused", "it has no LoRA for that module"
        if not is_known(site):
            return "unproved", "its name for that module is not known"
        if (options.get("tp") or 1) > 1 and release.mixes_tokens(site):
            return "misread", f"{mixing_fault(site)}, and experts are not trained under TP without that"
        return None

    def holds(adapter: Adapter) -> Sequence[Extra]:
        return [extra for extra in adapter.extras if isinstance(extra, RouterBias) and release.saves_router_biases]

    return Consumer("Megatron-Bridge", unsupported, holds)


def recipe_for(adapter: Adapter, options: WriteOptions, held: Sequence[Extra]) -> Recipe:
    """Each module gets the least rank that Bridge can be told to use. It raises unless all else is `held`."""
    release, consumer = release_of(options), trainer(options)
    names = MegatronNames(adapter.spec, release.numbering(adapter.spec))
    refuse_unsupported(adapter, consumer.name, consumer.unsupported, held)
    topology = Topology.of(options, adapter.spec)
    for site in adapter.pieces:
        topology.require_even_cut(site, site.outputs)
        if fault := fc2_fault(site, topology.ranks_sharing(site), shared_expert_overlaps=False):
            raise LoraBridgeError(f"{fault}, which cannot be this update", f"Train with {option('etp', 1)}.")
    choice = least_choice(adapter, options, topology)
    is_merged = adapter.is_base_new or os.path.exists(os.path.join(adapter.base or os.devnull, MERGE_RECORD))
    lora, model = _lora_settings(adapter, choice, names), _model_settings(adapter, choice, release)
    return Recipe(adapter, release, choice, lora, model, adapter.base if is_merged else None)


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
    if Role.SHARED_EXPERT_OUT in roles:
        settings[OVERLAP] = False
    if has_router_biases(adapter.spec) and not release.saves_router_biases:
        settings[BIAS_RATE] = 0.0  # or it would train with biases that it never saves
    return settings
