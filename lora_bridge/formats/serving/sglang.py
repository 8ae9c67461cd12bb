"""`--to sglang`: the tensors that SGLang applies, and the line that launches it with them."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping

from ...adapter import Adapter
from ...algebra.layout import Layout
from ...spec import Site
from .. import marker
from ..fit import one_rank, slots_of
from ..options import Wishes
from ..peft.outputs import as_pairs, plain_config
from ..plan import Plan
from ..verdict import refuse_unusable
from . import base_argument
from .sglang_modules import (
    DELTA_NET_PARTS,
    NO_FUSION_FLAG,
    caveats,
    has_alternating_rows,
    lacks,
    needs_unfused_shared_expert,
    require_servable,
    targets_named,
)
from .sglang_verdict import ON_INVALID, judge_sglang

__all__ = ["ON_INVALID", "judge_sglang", "plan_sglang"]


def plan_sglang(adapter: Adapter, wishes: Wishes) -> Plan:
    """One rank, a plain scale, a pair for each expert, and zeros for what a packed module lacks."""
    spec = adapter.spec
    require_servable(spec)
    refuse_unusable(adapter, "SGLang", lacks)

    def required(site: Site) -> bool:  # packed modules must come whole
        group = [other for other in spec.by_path[site.path] if _companions(other)] if _companions(site) else [site]
        return any(other in adapter.blocks for other in group)

    slots, rank, alpha = one_rank(slots_of(adapter, _modules, wishes, required), wishes)
    outputs = {slot: as_pairs(slot, spec.full_name(slot.site, slot.leaf)) for slot in slots}
    names = ["in_proj_qkvz" if slot.leaf in DELTA_NET_PARTS else slot.leaf for slot in slots]
    layout = marker.make("sglang", row_order="megatron" if any(map(has_alternating_rows, spec.sites)) else "hf")
    targets = targets_named(names)
    plan = Plan(adapter, outputs, plain_config(adapter, rank, alpha, names), layout, notes=caveats(spec, targets))
    flags = f"--enable-lora {NO_FUSION_FLAG}" if needs_unfused_shared_expert(spec, targets) else "--enable-lora"
    serve = f"python -m sglang.launch_server --model-path {base_argument(adapter)} {flags} --lora-paths"
    plan.next_step = lambda path: f"{serve} {shlex.quote(_adapter_argument(path))}"
    return plan


def _modules(site: Site) -> Mapping[str, Layout]:
    if site.role == "delta" and site.split == "parts":
        return {leaf: site.fused.only([leaf[-1]]) for leaf in DELTA_NET_PARTS}
    # It interleaves gpt-oss's rows itself, in a way that is right only if gate and up share an A.
    return {"gate_up_proj": site.fused} if has_alternating_rows(site) else site.separate


def _companions(site: Site) -> bool:
    """Whether this site is packed with, or only enabled by, others under the same parent."""
    return bool(site.experts) or (site.role == "latent" and site.split == "none")


def _adapter_argument(path: str) -> str:
    """JSON where `name=path` would not arrive: SGLang strips spaces from its end, and we print only the printable."""
    if path.isprintable() and path == path.rstrip():
        return f"adapter={path}"
    return json.dumps({"lora_name": "adapter", "lora_path": path})
