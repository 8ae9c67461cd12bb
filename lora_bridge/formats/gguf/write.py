"""Writing the tensors that llama.cpp applies, and the lines that run it with them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial

from ...adapter import Adapter
from ...common import shell
from ...common.spelling import option
from ...conversion import marker
from ...conversion.options import WriteOptions
from ...conversion.plan import Output, Plan
from ...conversion.side_files import has_tokenizer, side_files
from ...conversion.slots import Slot, at_one_rank, slots_of
from ...conversion.unsupported import refuse_unsupported
from ...conversion.verdict import Problem
from ...errors import LoraBridgeError
from ...models.site import Site
from ...models.spec import ModelSpec
from ...storage.blocks import Block, Stack
from ...storage.file_kinds import CHAT_TEMPLATE
from ...storage.gguf_writer import ARCHITECTURE, GGML_TYPES, write_gguf
from ...storage.staging import Stage
from ...storage.tasks import Progress
from ...storage.tensors import Info
from .head_order import ordered_a, ordered_b
from .model_types import architecture_of, unsupported
from .names import GgufNames, factor_keys

FILE = "adapter_model.gguf"


class GgufFile:
    """One file, whose metadata are the plan's config and marker."""

    is_whole = True

    def save(self, stage: Stage, plan: Plan, blocks: Sequence[Block], progress: Progress | None) -> None:
        """Write it."""
        write_gguf(stage, FILE, plan.config | {marker.KEY: json.dumps(plan.marker)}, blocks, progress)


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """One rank and a plain scale, with the experts stacked and the rows in llama.cpp's order."""
    spec = adapter.spec
    architecture, names = architecture_of(spec), GgufNames(spec)

    def problem(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
        is_named = all(names.tensor(site, own) for own in names.modules(site))
        return unsupported(spec, site, leaf) or (None if is_named else ("refused", "it has no such tensor"))

    refuse_unsupported(adapter, "llama.cpp", problem)
    slots, _, alpha = at_one_rank(slots_of(adapter, names.modules, options), options)
    metadata = {
        ARCHITECTURE: architecture.name,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
    }
    notes, own_files = [], side_files(adapter)
    if not architecture.is_proved:
        notes.append(f"llama.cpp's LoRA is unproved on {spec.family}: compare its output with PEFT's")
    if has_tokenizer(own_files):
        notes.append("llama.cpp takes the tokenizer from the base's GGUF, and not the one saved with this adapter")
    return Plan(
        adapter,
        {slot: _outputs(spec, slot, str(names.tensor(slot.site, slot.leaf))) for slot in slots},
        metadata,
        marker.make("gguf"),
        GgufFile(),
        notes=notes,
        next_step=partial(_next_step, has_template=CHAT_TEMPLATE in own_files),
    )


def _outputs(spec: ModelSpec, slot: Slot, tensor: str) -> list[Output]:
    if slot.dtype not in GGML_TYPES:
        problem = f"{slot.name} is in {slot.dtype}, which llama.cpp does not multiply"
        raise LoraBridgeError(problem, f"Pass {option('dtype', 'float32')}.")
    site, (a_key, b_key) = slot.site, factor_keys(tensor)

    def stack(key: str, *shape: int) -> Stack:
        return Stack([key], Info(slot.dtype, (site.experts, *shape) if site.experts else shape), FILE)

    b = Output(stack(b_key, slot.layout.rows, slot.rank), lambda lora: ordered_b(spec, slot, lora.b))
    if site.is_embedding:  # a token's row is looked up
        return [Output(stack(a_key, site.inputs, slot.rank), lambda lora: lora.a.mT), b]
    return [Output(stack(a_key, slot.rank, site.inputs), lambda lora: ordered_a(spec, slot, lora.a)), b]


def _next_step(folder: str, has_template: bool) -> str:
    path = f"{folder}/{FILE}"
    words = ["llama-server", "--model", "BASE.gguf", "--lora", _csv_field(path)]
    if has_template:
        words += ["--chat-template-file", f"{folder}/{CHAT_TEMPLATE}"]
    return (
        f"{shell.shell_line(words)}\n"
        "# Ollama takes no adapter. For it, use lora-bridge merge, and convert the merged model."
    )


def _csv_field(path: str) -> str:
    """`--lora` takes a row of comma-separated paths."""
    return '"{}"'.format(path.replace('"', '""')) if "," in path or '"' in path else path
