"""vLLM: a folder that it applies whole with default flags, and the line that serves it. That is read as PEFT's."""

from __future__ import annotations

import json
import shlex
from functools import partial

from ...adapter.adapter import Adapter
from ...adapter.permutations import ROTARY_HALVES
from ...algebra.lora import Lora
from ...architectures.site import Site
from ...common.arrays import Array
from ...common.versions import Version
from ...conversion import marker
from ...conversion.base_model import base_argument
from ...conversion.options import WriteOptions
from ...conversion.plan import Plan
from ...conversion.slots import at_one_rank, slots_of
from ...conversion.verdict import refuse_unsupported
from ...pairs.outputs import as_fused, as_pairs, copies_of, nested_slots, plain_config
from ..tool import Format, ServingConsumer, Tool
from .client import VllmServer
from .model_types import PROVED, support_of
from .names import FUSED_EXPERTS_TARGET, modules_of, served_name
from .predict import ON_INVALID, predict
from .support import (
    MAX_LORA_RANKS,
    caveats,
    class_in,
    head_name,
    head_tensors,
    held,
    held_in,
    permutation_for,
    release_of,
    require_settled,
    serve_flags,
    unproved_notes,
    unsupported,
    vllm_reorders,
)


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
    nested, outputs, targets = nested_slots(slots), {}, []
    for slot in slots:
        name, is_fused = served_name(spec, slot.site, slot.leaf, served), served.fused_experts and slot.site.experts
        a, b = as_fused(slot, name, "standard", slot in nested) if is_fused else as_pairs(slot, name)
        if vllm_reorders(spec, slot.site, slot.layout):
            b = b._replace(take=partial(_in_halves, slot.site))
        outputs[slot] = [a, b]
        targets.append(FUSED_EXPERTS_TARGET if is_fused else slot.leaf)
    head = head_tensors(adapter)
    return Plan(
        adapter,
        outputs,
        plain_config(adapter, rank, alpha, targets) | ({"modules_to_save": [head_name(spec)]} if head else {}),
        marker.make("vllm", permutation_for(spec), orientation="standard", packing="rank-major", row_order="hf"),
        copies=copies_of(head),
        notes=[*unproved_notes(adapter), *caveats(adapter, release.version)],
        next_step=partial(_serve_line, adapter, rank, release.version),
    )


def _in_halves(site: Site, lora: Lora) -> Array:
    return ROTARY_HALVES.apply(site, lora.b)


def _serve_line(adapter: Adapter, rank: int, release: Version, path: str) -> str:
    flags = serve_flags(adapter, rank, release)
    return f"vllm serve {base_argument(adapter)} {flags} --lora-modules {shlex.quote(_lora_module(path))}"


def _lora_module(path: str) -> str:
    """The value of `--lora-modules`. vLLM parses one with a comma as JSON, which can also spell any character."""
    if "," in path or not path.isprintable():
        return json.dumps({"name": "adapter", "path": path})
    return f"adapter={path}"


TOOL = Tool(
    format=Format(
        plan=plan,
        write_options=("vllm_version",),
        predict=predict,
        on_invalid=ON_INVALID,
        server=ServingConsumer(
            "vLLM", unsupported, held, families=PROVED, tokenizer_flag="--tokenizer", most_rank=MAX_LORA_RANKS[-1]
        ),
        support=support_of,
    ),
    client=VllmServer,
)
