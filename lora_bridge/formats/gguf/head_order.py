"""llama.cpp's converter reorders some of a base's rows and columns. An adapter's factors must follow."""

from __future__ import annotations

from einops import rearrange

from ...common.lazy import torch
from ...conversion.slots import Slot
from ...models.config import Config
from ...models.site import Role
from ...models.spec import ModelSpec
from .model_types import architecture_of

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
