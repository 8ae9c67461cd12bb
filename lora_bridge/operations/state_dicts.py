"""Between PEFT's state dict and Megatron's, with no copy where a view will do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..adapter.adapter import ExpertPacking, Orientation, RowOrder
from ..common.lazy import torch
from ..conversion import marker
from ..conversion.base_model import as_dict
from ..conversion.options import (
    ConfigLike,
    DtypeName,
    ExpertFc2,
    LayerKeys,
    ModelClass,
    ModelLike,
    ReadOptions,
    TransformersVersion,
    WriteOptions,
)
from ..errors import Allowance
from ..formats.megatron.art.config import is_arts
from ..formats.opening import open_one
from ..formats.peft.in_memory import PeftModelLike
from ..formats.table import FormatName
from .convert import convert_in_memory, require_taken


def peft_to_megatron(
    state_dict: Mapping[str, torch.Tensor] | PeftModelLike,
    config: ConfigLike | None = None,
    *,
    tp: int | None = None,
    ep: int | None = None,
    pp: int | None = None,
    etp: int | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    dtype: DtypeName | torch.dtype | None = None,
    lossy: bool | None = None,
    peft_version: str | None = None,
    transformers_version: TransformersVersion | None = None,
    layer_keys: LayerKeys | None = None,
    model: ModelLike | None = None,
    exclude: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    orientation: Orientation | None = None,
    packing: ExpertPacking | None = None,
    row_order: RowOrder | None = None,
    source_alpha: float | None = None,
    source_tp: int | None = None,
    source_etp: int | None = None,
    expert_fc2: ExpertFc2 | None = None,
    allow: Sequence[Allowance] | None = None,
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """A whole pair for each module and expert, in Megatron's row order, and their config.

    Tensors keep their device, and are views of the input wherever they can be.

    Args:
        state_dict: PEFT's tensors, or a PeftModel.
        config: The tensors' LoraConfig, or a dict of its fields.
        tp, ep, pp, etp, rank, alpha, dtype, lossy, peft_version, transformers_version, layer_keys:
            As for `convert`. Only `rank`, `alpha`, `dtype` and `lossy` change whole pairs in memory.
        model, exclude, include, orientation, packing, row_order, source_alpha, source_tp, source_etp, expert_fc2,
        allow:
            As for `open_adapter`.

    >>> pairs, config = lora_bridge.peft_to_megatron(peft_model)
    >>> pairs["base_model.model.model.layers.0.mlp.experts.3.gate_proj.lora_A.weight"].shape
    torch.Size([3, 24])
    """
    return _convert(locals(), "megatron")


def megatron_to_peft(
    state_dict: Mapping[str, torch.Tensor],
    config: ConfigLike,
    *,
    model_class: ModelClass | None = None,
    tp: int | None = None,
    ep: int | None = None,
    pp: int | None = None,
    etp: int | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    dtype: DtypeName | torch.dtype | None = None,
    lossy: bool | None = None,
    peft_version: str | None = None,
    transformers_version: TransformersVersion | None = None,
    layer_keys: LayerKeys | None = None,
    model: ModelLike | None = None,
    exclude: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    orientation: Orientation | None = None,
    packing: ExpertPacking | None = None,
    row_order: RowOrder | None = None,
    source_alpha: float | None = None,
    source_tp: int | None = None,
    source_etp: int | None = None,
    expert_fc2: ExpertFc2 | None = None,
    allow: Sequence[Allowance] | None = None,
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The state dict that PEFT loads, and the fields of its LoraConfig.

    Tensors keep their device, and are views of the input wherever they can be.

    Args:
        state_dict: Whole pairs, as `peft_to_megatron` gives them.
        config: A dict with their `r` and `lora_alpha`, or a LoraConfig.
        tp, ep, pp, etp, rank, alpha, dtype, lossy, peft_version, transformers_version, layer_keys, model_class:
            As for `convert`. PEFT takes no parallel size, and no `layer_keys`.
        model, exclude, include, orientation, packing, row_order, source_alpha, source_tp, source_etp, expert_fc2,
        allow:
            As for `open_adapter`, but `row_order` is "megatron" unless the config is ART's or its marker gives one.

    >>> pairs, config = lora_bridge.peft_to_megatron(peft_model)
    >>> tensors, fields = lora_bridge.megatron_to_peft(pairs, config, model="base")
    >>> peft.set_peft_model_state_dict(peft_model, tensors).unexpected_keys
    []
    """
    is_stated = config and (is_arts(config) or marker.read(as_dict(config), "the config").get("row_order"))
    if row_order is None and not is_stated:
        row_order = "megatron"
    return _convert(locals(), "peft")


def _convert(arguments: Mapping[str, Any], to: FormatName) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    reading, writing = ReadOptions.pick(arguments), WriteOptions.pick(arguments)
    require_taken(to, writing)
    done = convert_in_memory(open_one(arguments["state_dict"], reading, arguments["config"]), to, writing, views=True)
    return done.tensors, done.config
