"""Writing the tensors that SGLang applies, and the line that launches it with them."""

from __future__ import annotations

import json
import shlex

from ...adapter import Adapter
from ...conversion import marker
from ...conversion.base_model import base_argument
from ...conversion.options import WriteOptions
from ...conversion.plan import Plan
from ...conversion.slots import at_one_rank, slots_of
from ...conversion.unsupported import refuse_unsupported
from ...models.site import Role, Site
from ..peft.outputs import as_pairs, plain_config
from .model_types import MODELS
from .names import entry_for, modules_of, targets_named
from .support import NO_FUSION_FLAG, caveats, needs_unfused_shared_expert, require_servable, unsupported

# Under one parent module, it takes these sites only together.
_COMPANIONS = {Role.EXPERTS_IN, Role.EXPERTS_OUT, Role.LATENT_Q_DOWN, Role.LATENT_KV_DOWN}


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """One rank, a plain scale, a pair for each expert, and zeros for what a packed module lacks."""
    spec = adapter.spec
    require_servable(spec)
    refuse_unsupported(adapter, "SGLang", unsupported)

    def required(site: Site) -> bool:
        if site.role not in _COMPANIONS:
            return site in adapter.pieces
        return any(other.role in _COMPANIONS and other in adapter.pieces for other in spec.siblings(site))

    slots, rank, alpha = at_one_rank(slots_of(adapter, modules_of, options, required), options)
    entries = [entry_for(slot.leaf) for slot in slots]
    targets = targets_named(entries)
    flags = f"--enable-lora {NO_FUSION_FLAG}" if needs_unfused_shared_expert(spec, targets) else "--enable-lora"
    serve = f"python -m sglang.launch_server --model-path {base_argument(adapter.config)} {flags} --lora-paths"
    notes = caveats(spec, targets)
    if spec.family not in MODELS:
        notes.append(f"no forward pass has proved SGLang's LoRA on {spec.family}: compare its output with PEFT's")
    return Plan(
        adapter,
        {slot: as_pairs(slot, spec.names.name(slot.site, slot.leaf)) for slot in slots},
        plain_config(adapter, rank, alpha, entries),
        marker.make("sglang", row_order="megatron" if any(site.alternates for site in spec.sites) else "hf"),
        notes=notes,
        next_step=lambda path: f"{serve} {shlex.quote(_adapter_argument(path))}",
        only_moves=True,
    )


def _adapter_argument(path: str) -> str:
    """JSON where `name=path` would not arrive: SGLang strips spaces from its end, and we print only the printable."""
    if path.isprintable() and path == path.rstrip():
        return f"adapter={path}"
    return json.dumps({"lora_name": "adapter", "lora_path": path})
