"""Writing a checkpoint that Bridge's trainer, or verl, starts from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...adapter.extras import RouterBias
from ...adapter.permutations import SWAPPED_QUARTERS, has_gated_experts
from ...architectures.site import DELTA_NET, MAMBA, Role, Site
from ...architectures.spec import ModelSpec
from ...common.arrays import Array
from ...common.errors import FindingKind, Findings, TargetError
from ...common.messages import option
from ...conversion import marker
from ...conversion.options import WriteOptions
from ...conversion.plan import Output, Plan
from ...conversion.slots import Slot
from ...conversion.verdict import Consumer, Problem
from ...storage.blocks import AxisPosition, Block, Stack
from ...storage.staging import Stage
from ...storage.tasks import Progress
from ...storage.tensors import Info
from ...storage.torch_dist import write_torch_dist
from ..model_types import has_router_biases, megatron_model
from ..modules import BIAS_RATE
from ..names import MegatronNames
from ..runs import RUN_CONFIG, TRACKER
from ..topology import PARALLEL_OPTIONS, Topology
from .recipe import Recipe, trainer
from .releases import CONTENT_METADATA, BridgeRelease, chosen_release, unproved_notes, which_release

ITERATION = "iter_0000001"  # the trainer refuses a tracker that says 0


CHECKPOINT_KEYWORDS = (*PARALLEL_OPTIONS, "layer_keys", "bridge_version")
_EXPERT_ROWS_DIFFER = "0.5, which verl pins, loads the rows of the experts' gate and up in another order, with no error"


@dataclass(frozen=True)
class _RunFolder:
    """A container: the root of a run, with one iteration. A plan's config is its run_config.yaml."""

    common: Mapping[str, Any]
    is_whole = False

    def save(self, stage: Stage, plan: Plan, blocks: Sequence[Block], progress: Progress | None) -> None:
        """The marker goes into that config."""
        import yaml

        write_torch_dist(stage, ITERATION, blocks, self.common, progress)
        stage.create(f"{ITERATION}/{RUN_CONFIG}", yaml.safe_dump(plan.config | {marker.KEY: plan.marker}).encode())
        stage.create(TRACKER, b"1")


def trainer_of_checkpoint(options: WriteOptions) -> Consumer:
    """What a checkpoint can give the trainer. With no TP, it cannot have rows whose order depends on that."""
    consumer = trainer(options)

    def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
        if site.role is Role.DELTA_NET_IN and options.get("tp") is None:
            return "misread", "the order of its rows depends on TP"
        return consumer.unsupported(spec, site, leaf)

    return replace(consumer, unsupported=unsupported)


def plan_checkpoint(recipe: Recipe, options: WriteOptions) -> Plan:
    """One pair for each of Megatron's matrices."""
    adapter, release, choice = recipe.adapter, recipe.release, recipe.choice
    spec, topology = adapter.spec, Topology.of(options, adapter.spec)
    biases = [extra for extra in adapter.extras if isinstance(extra, RouterBias)]
    _require_settled(recipe, options, bool(biases))
    names = MegatronNames(spec, release.numbering(spec))
    numbering = {"layer_numbering": "hybrid"} if names.numbering == "hybrid" else {}
    stacked = _stacks_layers(spec, names, choice.slots, options)
    config = {
        "peft": {"_target_": f"{choice.module}.{choice.kind}", **recipe.lora},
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
        marker.make("megatron-bridge", SWAPPED_QUARTERS if recipe.swaps_expert_rows else None, **numbering),
        _RunFolder({CONTENT_METADATA: {}} if release.needs_content_metadata else {}),
        copies=_bias_blocks(biases, names, stacked),
        notes=[*unproved_notes(spec, options), *_notes(recipe, options)],
    )


def _require_settled(recipe: Recipe, options: WriteOptions, has_biases: bool) -> None:
    """Raise where the trainer would load the checkpoint wrongly, with no error, unless we know more."""
    findings = Findings()
    if chosen_release(options).is_assumed and any(map(has_gated_experts, recipe.adapter.pieces)):
        findings.absorb(which_release(_EXPERT_ROWS_DIFFER))
    elif chosen_release(options).is_assumed and has_biases:
        findings.absorb(which_release("before 0.8, it passes over the routers' biases"))
    if recipe.depends_on_tp and options.get("tp") is None:
        findings.add(
            FindingKind.PARALLELISM,
            "the order of DeltaNet's rows depends on TP, and Bridge does not reorder them as it loads",
            f"Pass {option('tp')}: the tensor parallel size that you will train with, even if that is 1.",
        )
    if recipe.swaps_expert_rows and (options.get("etp") or 1) > 1:
        problem = f"the order in which Bridge {recipe.release.name} loads experts' rows at that expert TP is unproved"
        findings.add(FindingKind.PARALLELISM, problem, f"Train with {option('etp', 1)}.")
    findings.raise_any()


def _notes(recipe: Recipe, options: WriteOptions) -> Iterator[str]:
    if recipe.adapter.is_base_new and options.get("tp") is None and recipe.adapter.spec.has([Role.DELTA_NET_IN]):
        yield f"any pairs on DeltaNet's inputs are merged, and not trained further. To train them, pass {option('tp')}"
    if recipe.swaps_expert_rows:
        yield (
            f"Megatron-Bridge {recipe.release.name} misorders the experts' rows whenever it loads them, in silence. "
            "This checkpoint makes up for that, but the trainer's own do not: convert one before you resume from it"
        )
    if has_router_biases(recipe.adapter.spec) and BIAS_RATE not in recipe.model:
        yield f"training moves the routers' biases, which only a new base can serve. {BIAS_RATE} = 0 prevents that"


def _bias_blocks(biases: Sequence[RouterBias], names: MegatronNames, stacked: bool) -> list[Block]:
    blocks, routers = [], Counter(names.bias_key(bias.router, stacked) for bias in biases)
    for bias in biases:
        key, entry = names.bias_key(bias.router, stacked), names.entry(bias.router, stacked)
        if entry and routers[key] < entry[1]:
            raise TargetError(f"{key} has all layers, and the adapter has only some", "Leave out all or none.")
        stack = Stack([key], Info(bias.info.dtype, bias.info.shape[-1:]), entry=AxisPosition(*entry) if entry else None)
        blocks.append(Block.of_tensors([stack], partial(_values_of, bias)))
    return blocks


def _values_of(bias: RouterBias) -> list[Array]:
    return [bias.load(None).flatten()]


def _stacks_layers(spec: ModelSpec, names: MegatronNames, slots: Sequence[Slot], options: WriteOptions) -> bool:
    """Megatron saves layers that are all alike under one key. Bridge keeps some types' apart in any case."""
    inner = (module for module in names.modules if module.site.layer is not None)
    layers = Counter((module.on_disk, module.site.inputs, module.layout) for module in inner)
    alike = all(count == len(names.positions_of(name)) for (name, *_), count in layers.items())
    alike = alike and not spec.has({*DELTA_NET, *MAMBA})
    by_default = alike and megatron_model(spec).stacks_layers
    stacked = options.get("layer_keys") == "stacked" if options.get("layer_keys") else by_default
    if stacked and not alike:
        raise TargetError("this model's layers differ, so they cannot be stacked", f"Drop {option('layer_keys')}.")
    if len({slot.dtype for slot in slots if names.entry(slot.site, stacked)}) > 1:
        advice = f"Pass {option('dtype', 'float32')}."
        raise TargetError("the adapter mixes dtypes, and stacked layers have one", advice)
    return stacked


def _outputs(slot: Slot, names: MegatronNames, stacked: bool, part: str | None, release: BridgeRelease) -> list[Output]:
    site, place = slot.site, names.entry(slot.site, stacked)
    entry = AxisPosition(*place) if place else None
    experts = (site.experts,) if site.experts else ()
    a_key, b_key = names.factor_keys(site, stacked, part)
    a_info, b_info = (
        Info(slot.dtype, (*experts, slot.rank, site.inputs)),
        Info(slot.dtype, (*experts, slot.layout.rows, slot.rank)),
    )
    a = Output(Stack([a_key], a_info, entry=entry), lambda lora: lora.a)
    if site.role is Role.MAMBA_IN:
        return [a, *(_output_of_part(slot, b_key, part) for part in slot.layout.parts)]
    b = Stack([b_key], b_info, entry=entry)
    if release.swaps_expert_rows and has_gated_experts(site):
        return [a, Output(b, lambda lora: SWAPPED_QUARTERS.apply(site, lora.b))]
    return [a, Output(b, lambda lora: lora.b)]


def _output_of_part(slot: Slot, b_key: str, part: str) -> Output:
    info = Info(slot.dtype, (slot.layout.only([part]).rows, slot.rank))
    return Output(Stack([f"{b_key}.{part}"], info), lambda lora: slot.layout.view(lora.b, part))
