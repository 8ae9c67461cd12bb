"""llama.cpp: an adapter in one GGUF file, which is written and not read.

Its converter reorders some of a base's rows and columns, and an adapter's factors must follow.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from einops import rearrange

from ..adapter.adapter import Adapter
from ..algebra.layout import Layout
from ..architectures.config import Config
from ..architectures.names import Prefixes
from ..architectures.site import EMBEDDINGS, Role, Site
from ..architectures.spec import ModelSpec
from ..common.arrays import as_torch
from ..common.errors import FindingKind, LoraBridgeError, TargetError
from ..common.lazy import torch
from ..common.messages import operation, option, shell_line
from ..conversion import marker
from ..conversion.options import WriteOptions
from ..conversion.plan import Output, Plan
from ..conversion.side_files import has_tokenizer, side_files
from ..conversion.slots import Slot, at_one_rank, slots_of
from ..conversion.verdict import Problem, Support, refuse_unsupported
from ..storage.blocks import Block, Stack, write_blocks
from ..storage.file_kinds import CHAT_TEMPLATE
from ..storage.staging import Stage
from ..storage.tasks import Progress
from ..storage.tensors import Info
from .tool import Format, Tool

_LATENT = frozenset({Role.LATENT_Q, Role.LATENT_Q_DOWN, Role.LATENT_Q_UP, Role.LATENT_KV_DOWN})
_OUTPUTS = frozenset({Role.ATTENTION_OUT, Role.MLP_OUT, Role.SHARED_EXPERT_OUT})


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp's converter holds a base, and what its graph does with an adapter.

    Attributes:
        name: Its `general.architecture`.
        pairs_rotary_rows: In each head of q and k, the two rows that rotate together are adjacent.
        tiles_value_heads: DeltaNet's value heads take the key heads in turn, and are not grouped by them.
        fuses_experts: The experts' gate and up are one tensor.
        never_applied: The sites whose weights it multiplies without their adapters.
        aborts_on: The sites whose adapters make it fail an assertion.
        is_proved: It has given PEFT's log-probabilities with our export.
    """

    name: str
    pairs_rotary_rows: bool = False
    tiles_value_heads: bool = False
    fuses_experts: bool = False
    never_applied: frozenset[Role] = frozenset()
    aborts_on: frozenset[Role] = frozenset()
    is_proved: bool = True


# By the config's model_type.
ARCHITECTURES = {
    "deepseek_v3": Architecture("deepseek2", never_applied=_LATENT | {Role.HEAD}),
    "gemma": Architecture("gemma"),
    "gemma2": Architecture("gemma2"),
    "gemma3": Architecture("gemma3", is_proved=False),
    "gemma3_text": Architecture("gemma3"),
    "gemma4": Architecture("gemma4", fuses_experts=True),
    "gemma4_text": Architecture("gemma4", fuses_experts=True),
    "glm4_moe": Architecture("glm4moe", aborts_on=_OUTPUTS),
    "gpt_oss": Architecture("gpt-oss"),
    "granite": Architecture("granite", pairs_rotary_rows=True),
    "llama": Architecture("llama", pairs_rotary_rows=True),
    "llama4": Architecture("llama4"),
    "llama4_text": Architecture("llama4"),
    "mistral": Architecture("llama", pairs_rotary_rows=True),
    "mixtral": Architecture("llama", pairs_rotary_rows=True),
    "olmo2": Architecture("olmo2"),
    "olmo3": Architecture("olmo2"),
    "olmoe": Architecture("olmoe"),
    "phi3": Architecture("phi3"),
    "qwen2": Architecture("qwen2"),
    "qwen2_5_vl": Architecture("qwen2vl", is_proved=False),
    "qwen2_moe": Architecture("qwen2moe"),
    "qwen2_vl": Architecture("qwen2vl", is_proved=False),
    "qwen3": Architecture("qwen3"),
    "qwen3_5": Architecture("qwen35", tiles_value_heads=True),
    "qwen3_5_moe": Architecture("qwen35moe", tiles_value_heads=True),
    "qwen3_5_moe_text": Architecture("qwen35moe", tiles_value_heads=True),
    "qwen3_5_text": Architecture("qwen35", tiles_value_heads=True),
    "qwen3_moe": Architecture("qwen3moe"),
    "qwen3_next": Architecture("qwen3next"),
    "qwen3_vl": Architecture("qwen3vl", is_proved=False),
    "qwen3_vl_moe": Architecture("qwen3vlmoe"),
    "smollm3": Architecture("smollm3", pairs_rotary_rows=True),
}


def architecture_of(spec: ModelSpec) -> Architecture:
    """Raise for any other model: its converter may reorder rows, which no shape would show."""
    if spec.family not in ARCHITECTURES:
        raise LoraBridgeError(
            f"llama.cpp has no {spec.family} model, or the order in which it holds that model's rows is not known",
            f"If it has one, merge the adapter ({operation('merge')}), and give the result to convert_hf_to_gguf.py.",
            kind=FindingKind.UNSUPPORTED,
        )
    return ARCHITECTURES[spec.family]


def support(model_type: str) -> Support:
    """How far the format goes on this type."""
    if model_type not in ARCHITECTURES:
        return "refused"
    architecture = ARCHITECTURES[model_type]
    if not architecture.is_proved:
        return "unproved"
    return "in part" if architecture.never_applied or architecture.aborts_on else "proved"


def unsupported(spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
    """What llama.cpp does with an adapter of this module, unless it applies it."""
    if site.tower:
        return "refused", "it adapts only the language model"
    if site.role in EMBEDDINGS and spec.tied:
        return "refused", "it holds a tied embedding and head as one tensor"
    if site.role is Role.LATENT_KV_UP:
        return "refused", "it holds that matrix in two parts, and adapts neither"
    architecture = architecture_of(spec)
    if site.role in architecture.aborts_on:
        return "refused", "it aborts as it starts with that adapter"
    if site.role in architecture.never_applied or (site.layer is None and site.role not in EMBEDDINGS):
        return "dropped", "it would load that adapter, and never use it"
    return None


_PACKED_BY_KEY_HEAD = "in_proj_qkvz"


class GgufNames:
    """The name table of one model."""

    def __init__(self, spec: ModelSpec) -> None:
        import gguf

        self._architecture = architecture_of(spec)
        known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
        self._map = gguf.get_tensor_name_map(known[self._architecture.name], spec.layers)

    def modules(self, site: Site) -> Mapping[str, Layout]:
        """The site's tensors, each under the name that transformers would have for it."""
        if site.role is Role.DELTA_NET_IN and _PACKED_BY_KEY_HEAD in site.modules:
            others = {leaf: rows for leaf, rows in site.modules.items() if leaf != _PACKED_BY_KEY_HEAD}
            return {"in_proj_qkv": site.outputs.only({"q", "k", "v"}), "in_proj_z": site.outputs.only({"z"}), **others}
        return site.modules if self._architecture.fuses_experts else site.separate

    def tensor(self, site: Site, leaf: str) -> str | None:
        """The base's tensor, if it has one. The package's map knows only the names of models that have no tower."""
        name = self._map.get_name(Prefixes().of(site, site.name(leaf)))
        return name and f"{name}.weight"


def factor_keys(tensor: str) -> tuple[str, str]:
    """Those of the A and the B that adapt a tensor."""
    return f"{tensor}.lora_a", f"{tensor}.lora_b"


_ROTATED = ("q", "k")
_BY_VALUE_HEAD = ("v", "z", "b", "a")


def ordered_a(spec: ModelSpec, slot: Slot, a: torch.Tensor) -> torch.Tensor:
    """A, with its columns in llama.cpp's order."""
    if slot.site.role is Role.DELTA_NET_OUT and architecture_of(spec).tiles_value_heads:
        return _tiled(spec, a.mT).mT
    return a


def ordered_b(spec: ModelSpec, slot: Slot, b: torch.Tensor) -> torch.Tensor:
    """B, with its rows in llama.cpp's order."""
    architecture, site = architecture_of(spec), slot.site
    if site.role is Role.QKV and architecture.pairs_rotary_rows and slot.layout.parts[0] in _ROTATED:
        pairs = site.outputs.only(["q"]).rows // spec.heads // 2
        return rearrange(b, "expert (head two pair) rank -> expert (head pair two) rank", two=2, pair=pairs)
    if site.role is Role.DELTA_NET_IN and architecture.tiles_value_heads:
        parts = {part: slot.layout.view(b, part).flatten(1, 2) for part in slot.layout.parts}
        return torch.cat([_tiled(spec, rows) if part in _BY_VALUE_HEAD else rows for part, rows in parts.items()], 1)
    return b


def _tiled(spec: ModelSpec, rows: torch.Tensor) -> torch.Tensor:
    config = Config(spec.config)
    keys, values = config.integer("linear_num_key_heads"), config.integer("linear_num_value_heads")
    pattern = "expert (key value row) rank -> expert (value key row) rank"
    return rearrange(rows, pattern, key=keys, value=values // keys)


GGML_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
ARCHITECTURE = "general.architecture"

Metadata = Mapping[str, str | float]


def write_gguf(stage: Stage, name: str, metadata: Metadata, blocks: Sequence[Block], progress: Progress | None) -> None:
    """Write the blocks, whose stacks each have one tensor. `metadata` must give the architecture."""
    offsets = _write_header(stage.create(name), metadata, [stack for block in blocks for stack in block.stacks])
    write_blocks(stage.folder, offsets, blocks, progress)


def _write_header(path: Path, metadata: Metadata, stacks: Sequence[Stack]) -> dict[Stack, int]:
    """Also give the file its full size, since the last tensor is padded too. Returns where each stack starts."""
    import gguf
    import numpy

    writer = gguf.GGUFWriter(path, str(metadata[ARCHITECTURE]))
    for key, value in metadata.items():
        if not isinstance(value, str):
            writer.add_float32(key, value)
        elif key != ARCHITECTURE:
            writer.add_string(key, value)
    for stack in stacks:
        (name,), kind = stack.names, gguf.GGMLQuantizationType[GGML_TYPES[stack.info.dtype]]
        writer.add_tensor_info(name, stack.info.shape, numpy.dtype("void"), stack.nbytes, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    offsets, position = {}, writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    for stack in stacks:
        offsets[stack] = position
        position += writer.ggml_pad(stack.nbytes, writer.data_alignment)
    os.truncate(path, position)
    return offsets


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
        is_named = all(names.tensor(site, module) for module in names.modules(site))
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
        raise TargetError(problem, f"Pass {option('dtype', 'float32')}.")
    site, (a_key, b_key) = slot.site, factor_keys(tensor)

    def stack(key: str, *shape: int) -> Stack:
        return Stack([key], Info(slot.dtype, (site.experts, *shape) if site.experts else shape), FILE)

    b = Output(stack(b_key, slot.layout.rows, slot.rank), lambda lora: ordered_b(spec, slot, as_torch(lora.b)))
    if site.is_embedding:  # a token's row is looked up
        return [Output(stack(a_key, site.inputs, slot.rank), lambda lora: lora.a.swapaxes(1, 2)), b]
    return [Output(stack(a_key, slot.rank, site.inputs), lambda lora: ordered_a(spec, slot, as_torch(lora.a))), b]


def _next_step(folder: str, has_template: bool) -> str:
    path = f"{folder}/{FILE}"
    words = ["llama-server", "--model", "BASE.gguf", "--lora", _csv_field(path)]
    if has_template:
        words += ["--chat-template-file", f"{folder}/{CHAT_TEMPLATE}"]
    return (
        f"{shell_line(words)}\n# Ollama takes no adapter. For it, use lora-bridge merge, and convert the merged model."
    )


def _csv_field(path: str) -> str:
    """`--lora` takes a row of comma-separated paths."""
    return '"{}"'.format(path.replace('"', '""')) if "," in path or '"' in path else path


TOOL = Tool(format=Format(plan=plan, support=support))
