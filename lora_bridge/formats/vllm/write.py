"""Writing a folder that vLLM applies whole, and the line that serves it."""

from __future__ import annotations

import json
import shlex
from functools import partial

from ...adapter import Adapter
from ...common.spelling import option
from ...conversion import marker
from ...conversion.base_model import base_argument
from ...conversion.options import WriteOptions
from ...conversion.plan import Plan
from ...conversion.slots import at_one_rank, slots_of
from ...conversion.unsupported import refuse_unsupported
from ...errors import LoraBridgeError
from ..peft.outputs import as_fused, as_pairs, copies_of, nested_slots, plain_config
from .classifier import head_name, head_tensors, held_in
from .names import FUSED_EXPERTS_TARGET, modules_of, served_name
from .releases import class_in, release_of, require_settled
from .rotary import to_vllm_order, vllm_reorders
from .support import MAX_LORA_RANKS, caveats, serve_flags, unproved_notes, unsupported


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """One rank, a plain scale, and the experts in the form that the model's class takes."""
    spec, release = adapter.spec, release_of(options)
    served = class_in(release.version, spec)
    require_settled(release, adapter)
    served.require_lora("vLLM", spec)
    refuse_unsupported(
        adapter, "vLLM", partial(unsupported, release=release.version), held_in(release.version, adapter)
    )
    slots = slots_of(
        adapter,
        partial(modules_of, spec, served=served),
        options,
        required=lambda site: bool(site.experts and adapter.pieces_beside(site)),  # gate, up and down, or none
    )
    slots, rank, alpha = at_one_rank(slots, options)
    if rank > (most := MAX_LORA_RANKS[-1]):
        advice = f"Merge, or pass {option('rank', most)} with {option('lossy', True)}."
        raise LoraBridgeError(f"this needs rank {rank}, and vLLM stops at {most}", advice)
    nested, outputs, targets = nested_slots(slots), {}, []
    for slot in slots:
        name, is_fused = served_name(spec, slot.site, slot.leaf, served), served.fused_experts and slot.site.experts
        a, b = as_fused(slot, name, "standard", slot in nested) if is_fused else as_pairs(slot, name)
        if vllm_reorders(spec, slot.site, slot.layout):
            b = b._replace(take=partial(to_vllm_order, spec, slot.site))
        outputs[slot] = [a, b]
        targets.append(FUSED_EXPERTS_TARGET if is_fused else slot.leaf)
    serve = f"vllm serve {base_argument(adapter)} {serve_flags(adapter, rank, release.version)} --lora-modules"
    head = head_tensors(adapter)
    return Plan(
        adapter,
        outputs,
        plain_config(adapter, rank, alpha, targets) | ({"modules_to_save": [head_name(spec)]} if head else {}),
        marker.make("vllm", orientation="standard", packing="rank-major", row_order="hf"),
        copies=copies_of(head),
        notes=[*unproved_notes(adapter), *caveats(adapter, release.version)],
        next_step=lambda path: f"{serve} {shlex.quote(_lora_module(path))}",
        only_moves=True,
    )


def _lora_module(path: str) -> str:
    """The value of `--lora-modules`. vLLM parses one with a comma as JSON, which can also spell any character."""
    if "," in path or not path.isprintable():
        return json.dumps({"name": "adapter", "path": path})
    return f"adapter={path}"
