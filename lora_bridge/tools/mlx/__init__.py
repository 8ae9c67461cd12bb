"""mlx-lm: the folder that it loads, and the line that runs it."""

from __future__ import annotations

from functools import partial

from ...adapter.adapter import Adapter
from ...common.messages import operation, shell_word
from ...conversion import marker
from ...conversion.base_model import base_argument, naming_here
from ...conversion.options import WriteOptions
from ...conversion.plan import Output, Plan, SafetensorsFolder
from ...conversion.side_files import has_tokenizer, side_files
from ...conversion.slots import Slot, at_one_rank, slots_of
from ...conversion.verdict import refuse_unsupported
from ...storage.blocks import Stack
from ...storage.file_kinds import CHAT_TEMPLATE
from ...storage.tensors import Info
from ..tool import Format, Reader, Tool
from .model_types import MLX_WEIGHTS, A, B, caveats, factor_shapes, mlx_name, require_known, support, unsupported
from .read import find_mlx_weights, read


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """One rank and one scale, with the experts stacked, and their gate and up apart."""
    spec = adapter.spec
    require_known(spec, f"If it has one, merge the adapter ({operation('merge')}), and give that to mlx_lm.convert.")
    refuse_unsupported(adapter, "mlx-lm", unsupported)
    slots, rank, _ = at_one_rank(slots_of(adapter, lambda site: site.separate, options), options)
    modules = {slot: mlx_name(spec, slot.site, slot.leaf) for slot in slots}
    config = {
        "model": adapter.config.get("base_model_name_or_path"),
        "revision": adapter.config.get("revision"),
        "fine_tune_type": "lora",
        "num_layers": spec.layers,
        # With full names as keys, it wraps just these modules, even where layers differ.
        "lora_parameters": {"rank": rank, "scale": slots[0].scale, "dropout": 0.0, "keys": list(modules.values())},
    }
    notes, own_files = caveats(spec), side_files(adapter)
    if has_tokenizer(own_files):
        notes.append("mlx-lm takes the base's tokenizer, and not the one that was saved with this adapter")
    base = "MODEL" if naming_here(adapter)["revision"] else base_argument(adapter)  # it has no flag for a revision
    return Plan(
        adapter,
        {slot: _outputs(slot, module) for slot, module in modules.items()},
        config,
        marker.make("mlx"),
        SafetensorsFolder([MLX_WEIGHTS]),
        notes=notes,
        next_step=partial(_next_step, base, CHAT_TEMPLATE in own_files),
    )


def _next_step(base: str, has_template: bool, path: str) -> str:
    """mlx-lm takes another chat template only as text within JSON."""
    line = f"mlx_lm.generate --model {base} --adapter-path {shell_word(path)}"
    as_json = "python3 -c 'import json, sys; print(json.dumps(dict(chat_template=sys.stdin.read())))'"
    template = shell_word(f"{path}/{CHAT_TEMPLATE}")
    return f'{line} --chat-template-config "$({as_json} < {template})"' if has_template else line


def _outputs(slot: Slot, module: str) -> list[Output]:
    a_shape, b_shape = factor_shapes(slot.site, slot.layout.rows, slot.rank)
    a = Stack([f"{module}.{A}"], Info(slot.dtype, a_shape), MLX_WEIGHTS)
    b = Stack([f"{module}.{B}"], Info(slot.dtype, b_shape), MLX_WEIGHTS)
    if slot.site.experts:
        return [Output(a, lambda lora: lora.a), Output(b, lambda lora: lora.b)]
    return [Output(a, lambda lora: lora.a.swapaxes(1, 2)), Output(b, lambda lora: lora.b.swapaxes(1, 2))]


TOOL = Tool(format=Format(plan=plan, support=support), reader=Reader(find_mlx_weights, read, f"mlx-lm's {MLX_WEIGHTS}"))
