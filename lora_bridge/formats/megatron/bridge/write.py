"""Writing a checkpoint that Bridge's trainer, or verl, starts from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ....adapter import Adapter
from ....algebra.layout import Layout
from ....common.spelling import option
from ....conversion import marker
from ....conversion.options import WriteOptions
from ....conversion.plan import Output, Plan
from ....conversion.slots import Slot, at_one_rank, slots_of
from ....conversion.unsupported import refuse_unsupported
from ....conversion.verdict import Problem
from ....errors import LoraBridgeError
from ....models.site import DELTA_NET, Role, Site
from ....models.spec import ModelSpec
from ....storage.blocks import AxisPosition, Block, Stack
from ....storage.staging import Stage
from ....storage.tasks import Progress
from ....storage.tensors import Info
from ....storage.torch_dist_writer import write_torch_dist
from ..names import WITH_EXPERT_BIAS, MegatronNames, row_order
from ..topology import Topology
from .modules import fc2_fault
from .run import RUN_CONFIG, TRACKER


class _RunFolder:
    """A container: the root of a run, with one iteration. A plan's config is its run_config.yaml."""

    is_whole = False

    def save(self, stage: Stage, plan: Plan, blocks: Sequence[Block], progress: Progress | None) -> None:
        """The marker goes into that config."""
        import yaml

        iteration = "iter_0000001"  # the trainer refuses a tracker that says 0
        write_torch_dist(stage, iteration, blocks, progress)
        stage.create(f"{iteration}/{RUN_CONFIG}", yaml.safe_dump(plan.config | {marker.KEY: plan.marker}).encode())
        stage.create(TRACKER, b"1")


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """One pair for each of Megatron's matrices, and the trainer's settings that go with them."""
    spec, names = adapter.spec, MegatronNames(adapter.spec)
    refuse_unsupported(adapter, "Megatron-Bridge", _unsupported)
    topology = Topology.of(options, spec)
    for site in adapter.pieces:
        topology.require_even_cut(site, site.outputs)
        if fault := fc2_fault(site, topology.ranks_sharing(site), shared_expert_overlaps=False):
            raise LoraBridgeError(f"{fault}, which cannot be this update", f"Train with {option('etp', 1)}.")

    def matrix(site: Site) -> dict[str, Layout]:
        """Loading interleaves gate and up for each rank, but takes DeltaNet's rows as they are."""
        return {"+".join(site.modules): row_order(site, topology.tp if site.role is Role.DELTA_NET_IN else 1)}

    # Bridge picks modules by kind, and numbers layers by stage, so a kind is on every layer or on none.
    patterns = {site.role: names.target_pattern(site) for site in adapter.pieces}
    slots = slots_of(adapter, matrix, options, required=lambda site: site.role in patterns)
    slots, dim, alpha = at_one_rank(slots, options, multiple_of=math.lcm(topology.tp, topology.etp))
    stacked = _stacks_layers(spec, slots, options)
    lora: dict[str, Any] = {"target_modules": list(patterns.values()), "dim": dim, "alpha": alpha}
    if adapter.adapts_experts:
        lora["share_expert_adapters"] = False  # the default would average the experts, in silence
    config = {
        "peft": {"_target_": "megatron.bridge.peft.lora.LoRA", **lora},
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
        {slot: _outputs(slot, names, stacked) for slot in slots},
        config,
        marker.make("megatron-bridge"),
        _RunFolder(),
        next_step=lambda path: "\n".join(_settings(adapter, lora, topology, path)),
    )


def _unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
    if site.role in (Role.EMBEDDING, Role.SHARED_EXPERT_GATE):
        return "refused", "it has no LoRA for that module"
    return None


def _stacks_layers(spec: ModelSpec, slots: Sequence[Slot], options: WriteOptions) -> bool:
    """Megatron saves layers that are all alike under one key. Bridge keeps those of hybrid models apart in any case."""
    inner = [site for site in spec.sites if site.layer is not None]
    alike = len(inner) == spec.layers * len({site.role for site in inner}) and not spec.has(DELTA_NET)
    stacked = options.layer_keys == "stacked" if options.layer_keys else alike
    if stacked and not alike:
        raise LoraBridgeError("this model's layers differ, so they cannot be stacked", f"Drop {option('layer_keys')}.")
    if stacked and len({slot.dtype for slot in slots}) > 1:
        advice = f"Pass {option('dtype', 'float32')}."
        raise LoraBridgeError("the adapter mixes dtypes, and stacked layers have one", advice)
    return stacked


def _outputs(slot: Slot, names: MegatronNames, stacked: bool) -> list[Output]:
    site, position = slot.site, names.position(slot.site)
    entry = AxisPosition(position, len(names.positions)) if stacked and position is not None else None
    experts = (site.experts,) if site.experts else ()
    a_key, b_key = names.factor_keys(site, stacked)
    a_info, b_info = (
        Info(slot.dtype, (*experts, slot.rank, site.inputs)),
        Info(slot.dtype, (*experts, slot.layout.rows, slot.rank)),
    )
    return [
        Output(Stack([a_key], a_info, entry=entry), lambda lora: lora.a),
        Output(Stack([b_key], b_info, entry=entry), lambda lora: lora.b),
    ]


def _settings(adapter: Adapter, lora: dict[str, Any], topology: Topology, path: str) -> list[str]:
    """The trainer never reads `peft:` from the checkpoint, and takes a wrong alpha in silence."""
    roles = {site.role for site in adapter.pieces}
    lines = [f"cfg.peft = LoRA({', '.join(f'{name}={value!r}' for name, value in lora.items())})"]
    lines.append(f"cfg.checkpoint.load = {path!r}")
    if Role.DELTA_NET_IN in roles:
        lines.append(f"cfg.model.tensor_model_parallel_size = {topology.tp}  # DeltaNet's rows are ordered for this TP")
    if Role.EXPERTS_OUT in roles:
        lines.append("cfg.model.expert_tensor_parallel_size = 1")
    if Role.SHARED_EXPERT_OUT in roles:
        lines.append("cfg.model.moe_shared_expert_overlap = False")
    if adapter.spec.family in WITH_EXPERT_BIAS:
        lines.append('cfg.checkpoint.dist_ckpt_strictness = "log_unexpected"  # keeps the base\'s expert_bias')
    return lines
