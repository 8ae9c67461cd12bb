"""An adapter that is in memory: a state dict, or a PeftModel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeGuard

from ...adapter import Adapter, Origin
from ...common.lazy import torch
from ...conversion import marker
from ...conversion.base_model import as_dict, find_base
from ...conversion.options import ConfigLike, ReadOptions
from ...conversion.reading import Reading
from ...errors import LoraBridgeError
from ...storage.tensors import MemoryTensors, Tensors
from .read import read_tensors


class PeftModelLike(Protocol):
    """A `peft.PeftModel`, of which the active adapter is meant."""

    @property
    def active_adapters(self) -> list[str]:
        """The names of those that its forward pass applies."""

    @property
    def peft_config(self) -> Mapping[str, Any]:
        """The config of each of its adapters."""

    def get_base_model(self) -> Any:
        """The model that it wraps."""


def is_peft_model(source: object) -> TypeGuard[PeftModelLike]:
    """Whether this is a PeftModel, without importing PEFT."""
    return hasattr(source, "peft_config") and hasattr(source, "get_base_model")


def read_state_dict(
    tensors: Mapping[str, torch.Tensor],
    config: ConfigLike | None,
    options: ReadOptions,
    one_of_several: bool = False,
    read: Callable[[Reading, Tensors, Mapping[str, Any], Mapping[str, Any]], Adapter] = read_tensors,
) -> Adapter:
    """Read tensors in memory as an adapter, without copying them. Another writer's have their own `read`."""
    if config is None:
        advice = "Give open_adapter the state dict and a LoraConfig, or a dict with r and lora_alpha."
        raise LoraBridgeError("a state dict needs its adapter config", advice)
    fields, in_memory = as_dict(config), MemoryTensors(tensors)
    base = find_base(options.model, fields)
    origin = Origin(model_folder=base.folder, device=next((value.device for value in tensors.values()), None))
    reading = Reading(base, options, origin, one_of_several)
    return read(reading, in_memory, fields, marker.read(fields, "the config"))


def read_peft_model(model: PeftModelLike, options: ReadOptions, one_of_several: bool) -> Adapter:
    """What its `save_pretrained` would write, held against its own config unless the options name a model."""
    import peft

    if len(model.active_adapters) != 1:
        problem = f"the PeftModel has {len(model.active_adapters)} active adapters"
        raise LoraBridgeError(problem, "Choose one with its set_adapter.")
    (name,), base_config = model.active_adapters, model.get_base_model().config
    # The config may be from a file of an older release, but in memory the experts are as this one holds them.
    config = as_dict(model.peft_config[name]) | {"peft_version": peft.__version__}
    config["base_model_name_or_path"] = config.get("base_model_name_or_path") or base_config.name_or_path
    tensors = peft.get_peft_model_state_dict(model, adapter_name=name)
    return read_state_dict(tensors, config, replace(options, model=options.model or base_config), one_of_several)
