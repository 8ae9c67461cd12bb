"""`--to megatron-bridge`: a checkpoint that Bridge's trainer, or verl, starts from."""

from __future__ import annotations

import math
from typing import Any

from ...adapter import Adapter
from ...base.errors import LoraBridgeError
from ...spec import ModelSpec, Site
from ...storage.staging import Stage
from ...storage.stream import Stack
from ...storage.tasks import Progress
from ...storage.tensors import Info
from ...storage.torch_dist_writer import DATA_FILE, write_torch_dist
from .. import marker
from ..fit import Ledger, Slot, one_rank, slots_of
from ..options import Wishes
from ..plan import Output, Plan
from ..topology import Topology
from ..verdict import Outcome, refuse_unusable
from .modules import odd_forward, sites_by_module
from .run import RUN_CONFIG, TRACKER


class _Checkpoint(Plan):
    """`config` is the run_config.yaml."""

    def save(self, stage: Stage, ledger: Ledger, progress: Progress | None) -> None:
        import yaml

        iteration = "iter_0000001"  # the trainer refuses a tracker that says 0
        write_torch_dist(stage, iteration, self.blocks(ledger), progress)
        stage.create(f"{iteration}/{RUN_CONFIG}", yaml.safe_dump(self.config | {marker.KEY: self.marker}).encode())
        stage.create(TRACKER, b"1")


def _lacks(adapter: Adapter, site: Site, leaf: str) -> tuple[Outcome, str] | None:
    return ("refused", "it has no LoRA for that module") if site.role in ("embedding", "shared_gate") else None


def plan_bridge(adapter: Adapter, wishes: Wishes) -> Plan:
    spec = adapter.spec
    sites_by_module(spec)
    refuse_unusable(adapter, "Megatron-Bridge", _lacks)
    topology = Topology.of(wishes, spec)
    for site in adapter.blocks:
        topology.check(site, site.fused)
        if oddity := odd_forward(site, topology.ways(site), overlapped=False):
            raise LoraBridgeError(f"{oddity}, which cannot be this update", "Train with --etp 1.")
    # Bridge picks modules by kind, and numbers layers by stage, so a kind is on every layer or on none.
    kinds = dict.fromkeys(site.megatron for site in adapter.blocks)
    slots = slots_of(
        adapter,
        lambda site: {"+".join(site.modules): site.megatron_rows(topology.tp if site.role == "delta" else 1)},
        wishes,
        required=lambda site: site.megatron in kinds,
    )
    slots, dim, alpha = one_rank(slots, wishes, multiple_of=math.lcm(topology.tp, topology.etp))
    stacked = (wishes.get("layer_keys") or ("stacked" if _layers_alike(spec) else "separate")) == "stacked"
    if stacked and not _layers_alike(spec):
        raise LoraBridgeError("this model's layers differ, so they cannot be stacked", "Drop --layer-keys.")
    if stacked and len({slot.dtype for slot in slots}) > 1:
        raise LoraBridgeError("the adapter mixes dtypes, and stacked layers have one", "Pass --dtype float32.")

    prefix = "language_model." * spec.multimodal
    lora: dict[str, Any] = {"target_modules": [_pattern(prefix, kind) for kind in kinds], "dim": dim, "alpha": alpha}
    if any(site.experts for site in adapter.blocks):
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
    outputs = {slot: _outputs(slot, prefix, spec.layers if stacked else 0) for slot in slots}
    plan = _Checkpoint(adapter, outputs, config, marker.make("megatron-bridge"), files=())
    plan.next_step = lambda path: "\n".join(_settings(adapter, lora, topology, path))
    return plan


def _layers_alike(spec: ModelSpec) -> bool:
    """Then Megatron saves them under one key. Bridge keeps the layers of hybrid models apart in any case."""
    inner = [site for site in spec.sites if site.layer is not None]
    return len(inner) == spec.layers * len({s.megatron for s in inner}) and all(s.role != "delta" for s in inner)


def _pattern(prefix: str, module: str) -> str:
    """Anchored, so that it misses vision and MTP layers; with a `*` for the `local_experts.N` of sequential experts."""
    if module == "output_layer":
        return prefix + module
    return f"{prefix}decoder.layers.*.{module.replace('mlp.experts.', 'mlp.experts.*')}"


def _outputs(slot: Slot, prefix: str, stacked_layers: int) -> list[Output]:
    site, layer = slot.site, None
    key = site.megatron.replace("mlp.experts.", "mlp.experts.experts.")
    if site.layer is not None:
        layer = (site.layer, stacked_layers) if stacked_layers else None
        key = f"decoder.layers.{key}" if layer else f"decoder.layers.{site.layer}.{key}"

    def stack(end: str, *matrix: int) -> Stack:
        shape = (site.experts, *matrix) if site.experts else matrix
        return Stack(DATA_FILE, [f"{prefix}{key}.adapter.linear_{end}.weight"], Info(slot.dtype, shape), layer)

    return [
        Output(stack("in", slot.rank, site.inputs), lambda lora: lora.a),
        Output(stack("out", slot.layout.rows, slot.rank), lambda lora: lora.b),
    ]


def _settings(adapter: Adapter, lora: dict[str, Any], topology: Topology, path: str) -> list[str]:
    """The trainer never reads `peft:` from the checkpoint, and takes a wrong alpha in silence."""
    sites = adapter.blocks
    lines = [f"cfg.peft = LoRA({', '.join(f'{name}={value!r}' for name, value in lora.items())})"]
    lines.append(f"cfg.checkpoint.load = {path!r}")
    if any(site.role == "delta" and site.split == "parts" for site in sites):
        lines.append(f"cfg.model.tensor_model_parallel_size = {topology.tp}  # DeltaNet's rows are ordered for this TP")
    if any(odd_forward(site, 2, overlapped=False) for site in sites):
        lines.append("cfg.model.expert_tensor_parallel_size = 1")
    if any(site.role == "shared" and site.split == "columns" for site in sites):
        lines.append("cfg.model.moe_shared_expert_overlap = False")
    if adapter.spec.consumers.router_bias:
        lines.append('cfg.checkpoint.dist_ckpt_strictness = "log_unexpected"  # keeps the base\'s expert_bias')
    return lines
