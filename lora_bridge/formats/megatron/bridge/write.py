"""Writing a checkpoint that Bridge's trainer, or verl, starts from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ....adapter import Adapter
from ....common.spelling import option
from ....conversion import marker
from ....conversion.options import WriteOptions
from ....conversion.plan import Output, Plan
from ....conversion.slots import Slot
from ....conversion.unsupported import refuse_unsupported
from ....conversion.verdict import Problem
from ....errors import LoraBridgeError
from ....models.site import DELTA_NET, MAMBA, Role, Site
from ....models.spec import ModelSpec
from ....storage.blocks import AxisPosition, Block, Stack
from ....storage.staging import Stage
from ....storage.tasks import Progress
from ....storage.tensors import Info
from ....storage.torch_dist_writer import write_torch_dist
from ..names import MegatronNames, is_known
from ..topology import Topology
from . import expert_rows
from .modules import fc2_fault
from .next_step import next_step
from .ranks import LoraChoice, choices
from .releases import CONTENT_METADATA, Release, recipe_notes, release_of
from .run import RUN_CONFIG, TRACKER

_MODULE_OF_CLASS = {"LoRA": "lora", "CanonicalLoRA": "canonical_lora"}


@dataclass(frozen=True)
class _RunFolder:
    """A container: the root of a run, with one iteration. A plan's config is its run_config.yaml."""

    common: Mapping[str, Any]
    is_whole = False

    def save(self, stage: Stage, plan: Plan, blocks: Sequence[Block], progress: Progress | None) -> None:
        """The marker goes into that config."""
        import yaml

        iteration = "iter_0000001"  # the trainer refuses a tracker that says 0
        write_torch_dist(stage, iteration, blocks, self.common, progress)
        stage.create(f"{iteration}/{RUN_CONFIG}", yaml.safe_dump(plan.config | {marker.KEY: plan.marker}).encode())
        stage.create(TRACKER, b"1")


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """One pair for each of Megatron's matrices, and the trainer's settings that go with them."""
    spec, release = adapter.spec, release_of(options.bridge_version)
    names = MegatronNames(spec, release.numbering(spec))
    refuse_unsupported(adapter, "Megatron-Bridge", unsupported)
    topology = Topology.of(options, spec)
    for site in adapter.pieces:
        topology.require_even_cut(site, site.outputs)
        if fault := fc2_fault(site, topology.ranks_sharing(site), shared_expert_overlaps=False):
            raise LoraBridgeError(f"{fault}, which cannot be this update", f"Train with {option('etp', 1)}.")
    plain, *others = choices(adapter, options, topology)
    least = min(plain, *others, key=lambda choice: choice.parameters) if others else plain
    choice = least if options.bridge_version else plain
    notes = recipe_notes(spec, adapter.pieces, options.bridge_version)
    if choice is not least:
        notes.append(
            f"with {option('bridge_version')}, each module gets the least rank that Bridge can be told to use: "
            f"{least.parameters:,} parameters, and not {plain.parameters:,}"
        )
    swapped = release.swaps_expert_rows and any(map(expert_rows.touches, adapter.pieces))
    if swapped and topology.etp > 1:
        problem = f"the order in which Megatron-Bridge {release.name} loads experts' rows at that expert TP is unproved"
        raise LoraBridgeError(problem, f"Train with {option('etp', 1)}.")
    if swapped:
        notes.append(
            f"Megatron-Bridge {release.name} misorders the experts' rows whenever it loads them, in silence. This "
            "checkpoint makes up for that, but the trainer's own do not: convert one of those before you resume from it"
        )
    numbering = {"layer_numbering": "hybrid"} if names.numbering == "hybrid" else {}
    stacked = _stacks_layers(spec, names, choice.slots, options)
    lora = _lora_settings(adapter, choice, names)
    config = {
        "peft": {"_target_": f"megatron.bridge.peft.{_MODULE_OF_CLASS[choice.kind]}.{choice.kind}", **lora},
        "model": {
            "hf_model_id": adapter.config.get("base_model_name_or_path"),
            "hf_model_revision": adapter.config.get("revision"),
            "tensor_model_parallel_size": topology.tp,
            "pipeline_model_parallel_size": topology.pp,
            "expert_model_parallel_size": topology.ep,
            "expert_tensor_parallel_size": topology.etp,
        },
        "checkpoint": {"save_optim": False, "save_rng": False},
    }

    return Plan(
        adapter,
        {slot: _outputs(slot, names, stacked, choice.part_of(slot), release) for slot in choice.slots},
        config,
        marker.make("megatron-bridge", **numbering) | (expert_rows.MARKER if swapped else {}),
        _RunFolder({CONTENT_METADATA: {}} if release.needs_content_metadata else {}),
        notes=notes,
        next_step=partial(next_step, spec, choice, lora, options),
    )


def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
    """What Bridge does with a module that it cannot adapt."""
    if not is_known(site):
        return "unproved", "its name for that module is not known"
    if site.role in (Role.EMBEDDING, Role.SHARED_EXPERT_GATE):
        return "refused", "it has no LoRA for that module"
    return None


def _lora_settings(adapter: Adapter, choice: LoraChoice, names: MegatronNames) -> dict[str, Any]:
    kinds = dict.fromkeys(site.role for site in adapter.pieces)
    patterns = {
        names.target_pattern(slot.site, choice.part_of(slot), choice.canonical): None
        for role in kinds
        for slot in choice.slots
        if slot.site.role is role
    }
    lora: dict[str, Any] = {"target_modules": list(patterns), "dim": choice.dim, "alpha": choice.alpha}
    if adapter.adapts_experts:
        lora["share_expert_adapters"] = False  # the default would average the experts, in silence
    return lora | {"normalize_moe_lora": True} if choice.normalized else lora


def _stacks_layers(spec: ModelSpec, names: MegatronNames, slots: Sequence[Slot], options: WriteOptions) -> bool:
    """Megatron saves layers that are all alike under one key. Bridge keeps those of hybrid models apart in any case."""
    inner = [site for site in spec.sites if site.layer is not None]
    alike = len(inner) == len(names.positions) * len({site.role for site in inner})
    alike = alike and not spec.has({*DELTA_NET, *MAMBA})
    stacked = options.layer_keys == "stacked" if options.layer_keys else alike
    if stacked and not alike:
        raise LoraBridgeError("this model's layers differ, so they cannot be stacked", f"Drop {option('layer_keys')}.")
    if stacked and len({slot.dtype for slot in slots}) > 1:
        advice = f"Pass {option('dtype', 'float32')}."
        raise LoraBridgeError("the adapter mixes dtypes, and stacked layers have one", advice)
    return stacked


def _outputs(slot: Slot, names: MegatronNames, stacked: bool, part: str | None, release: Release) -> list[Output]:
    site, position = slot.site, names.position(slot.site)
    entry = AxisPosition(position, len(names.positions)) if stacked and position is not None else None
    experts = (site.experts,) if site.experts else ()
    a_key, b_key = names.factor_keys(site, stacked, part)
    a_info, b_info = (
        Info(slot.dtype, (*experts, slot.rank, site.inputs)),
        Info(slot.dtype, (*experts, slot.layout.rows, slot.rank)),
    )
    a = Output(Stack([a_key], a_info, entry=entry), lambda lora: lora.a)
    if site.role is Role.MAMBA_IN:
        return [a, *(_output_of_part(slot, b_key, own) for own in slot.layout.parts)]
    swapped = release.swaps_expert_rows and expert_rows.touches(site)
    return [a, Output(Stack([b_key], b_info, entry=entry), expert_rows.to_store if swapped else lambda lora: lora.b)]


def _output_of_part(slot: Slot, b_key: str, part: str) -> Output:
    info = Info(slot.dtype, (slot.layout.only([part]).rows, slot.rank))
    return Output(Stack([f"{b_key}.{part}"], info), lambda lora: slot.layout.view(lora.b, part))
