"""Between PEFT's state dict and Megatron's, with no copy where a view will do."""

from collections.abc import Mapping
from typing import Any, Unpack

from ..common.lazy import torch
from ..common.notes import log_notes
from ..conversion import marker
from ..conversion.base_model import as_dict
from ..conversion.options import (
    ConfigLike,
    LayoutOptions,
    PeftModelLike,
    PeftOptions,
    ReadOptions,
    SourceOptions,
    ValueOptions,
    WriteOptions,
    pick,
)
from ..conversion.public import public
from ..sources.opening import open_one
from ..tools.table import FormatName, memory_reader
from .convert import convert_in_memory, require_format_takes


class ToMegatronOptions(SourceOptions, LayoutOptions, ValueOptions):
    """For reading a state dict, and writing whole pairs."""


class ToPeftOptions(ToMegatronOptions, PeftOptions):
    """For reading a state dict, and writing PEFT's."""


@public
def peft_to_megatron(
    state_dict: Mapping[str, "torch.Tensor"] | PeftModelLike,
    config: ConfigLike | None = None,
    **options: Unpack[ToMegatronOptions],
) -> tuple[dict[str, "torch.Tensor"], dict[str, Any]]:
    """A whole pair for each module and expert, in Megatron's row order, and their config.

    Tensors keep their device, and are views of the input wherever they can be.

    Args:
        state_dict: PEFT's tensors, or a PeftModel.
        config: The tensors' LoraConfig, or a dict of its fields.
        **options: Those of `ToMegatronOptions`.

    >>> pairs, config = lora_bridge.peft_to_megatron(peft_model)
    >>> pairs["base_model.model.model.layers.0.mlp.experts.3.gate_proj.lora_A.weight"].shape
    torch.Size([3, 24])
    """
    return _convert(state_dict, config, "megatron", options)


@public
def megatron_to_peft(
    state_dict: Mapping[str, "torch.Tensor"],
    config: ConfigLike,
    **options: Unpack[ToPeftOptions],
) -> tuple[dict[str, "torch.Tensor"], dict[str, Any]]:
    """The state dict that PEFT loads, and the fields of its LoraConfig.

    Tensors keep their device, and are views of the input wherever they can be. `row_order` is "megatron" by default,
    unless the config says which it is.

    Args:
        state_dict: Whole pairs, as `peft_to_megatron` gives them.
        config: A dict with their `r` and `lora_alpha`, or a LoraConfig.
        **options: Those of `ToPeftOptions`.

    >>> pairs, config = lora_bridge.peft_to_megatron(peft_model)
    >>> tensors, fields = lora_bridge.megatron_to_peft(pairs, config, model="base")
    >>> peft.set_peft_model_state_dict(peft_model, tensors).unexpected_keys
    []
    """
    is_stated = config and (
        memory_reader(state_dict, config) or marker.read(as_dict(config), "the config").get("row_order")
    )
    if not (is_stated or options.get("row_order")):
        options["row_order"] = "megatron"
    return _convert(state_dict, config, "peft", options)


def _convert(
    source: Mapping[str, "torch.Tensor"] | PeftModelLike,
    config: ConfigLike | None,
    to: FormatName,
    options: ToMegatronOptions,
) -> tuple[dict[str, "torch.Tensor"], dict[str, Any]]:
    reading, writing = pick(ReadOptions, options), pick(WriteOptions, options)
    require_format_takes(to, writing)
    done = convert_in_memory(open_one(source, reading, config), to, writing, views=True)
    log_notes(done.notes)
    return done.tensors, done.config
