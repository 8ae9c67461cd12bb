"""SGLang 1.0: the tensors that it applies, and the line that launches it with them. They are read as PEFT's."""

from __future__ import annotations

import json
import shlex

from ...adapter.adapter import Adapter
from ...architectures.site import Site
from ...conversion import marker
from ...conversion.base_model import base_argument
from ...conversion.options import WriteOptions
from ...conversion.plan import Plan
from ...conversion.slots import at_one_rank, slots_of
from ...conversion.survey import unproved_note
from ...conversion.verdict import refuse_unsupported
from ...pairs.outputs import as_pairs, plain_config
from ..tool import Format, ServingConsumer, Tool
from .client import SglangServer
from .model_types import MODELS, sglang_class, support_of
from .predict import ON_INVALID, predict
from .support import (
    NO_FUSION_FLAG,
    caveats,
    companions,
    entry_for,
    modules_of,
    needs_unfused_shared_expert,
    require_servable,
    targets_named,
    unsupported,
)


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """One rank, a plain scale, a pair for each expert, and zeros for what a packed module lacks."""
    spec = adapter.spec
    require_servable(spec)
    refuse_unsupported(adapter, "SGLang", unsupported)

    def required(site: Site) -> bool:
        return any(other in adapter.pieces for other in companions(spec, site))

    slots, rank, alpha = at_one_rank(slots_of(adapter, modules_of, options, required), options)
    entries = [entry_for(slot.leaf) for slot in slots]
    targets = targets_named(entries)
    flags = f"--enable-lora {NO_FUSION_FLAG}" if needs_unfused_shared_expert(spec, targets) else "--enable-lora"
    serve = f"python -m sglang.launch_server --model-path {base_argument(adapter)} {flags} --lora-paths"
    notes = caveats(spec, targets)
    if spec.family not in MODELS:
        notes.append(unproved_note("SGLang", spec, sglang_class(spec)))
    return Plan(
        adapter,
        {slot: as_pairs(slot, spec.names.name(slot.site, slot.leaf)) for slot in slots},
        plain_config(adapter, rank, alpha, entries),
        marker.make("sglang", row_order="megatron" if any(site.alternates for site in spec.sites) else "hf"),
        notes=notes,
        next_step=lambda path: f"{serve} {shlex.quote(_adapter_argument(path))}",
    )


def _adapter_argument(path: str) -> str:
    """JSON where `name=path` would not arrive: SGLang strips spaces from its end, and we print only the printable."""
    if path.isprintable() and path == path.rstrip():
        return f"adapter={path}"
    return json.dumps({"lora_name": "adapter", "lora_path": path})


TOOL = Tool(
    format=Format(
        plan=plan,
        predict=predict,
        on_invalid=ON_INVALID,
        server=ServingConsumer("SGLang", unsupported, families=MODELS, tokenizer_flag="--tokenizer-path"),
        support=support_of,
    ),
    client=SglangServer,
)
