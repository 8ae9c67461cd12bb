"""The adapter of a model in memory, which may be sharded over ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...adapter.adapter import Adapter
from ...architectures.names import without_wrappers
from ...common.errors import LiveModelError
from ...common.lazy import torch
from ...common.ranks import is_sharded, wait_for_every_rank
from ...conversion.base_model import as_dict
from ...conversion.options import ConfigLike, PeftModelLike, ReadOptions, base_config_of, unwrapped
from ...conversion.reading import unused_config
from ...pairs.names import PREFIX
from ...pairs.read import read_state_dict

_OF_PEFT = re.compile(r"\.(lora_|modules_to_save\.|original_module\.|trainable_tokens_)")
_B = re.compile(r"(.+)\.lora_(?:B\.weight|B\.bias|embedding_B)")


class LiveState(NamedTuple):
    """What a model's `save_pretrained` would write, at its present scale, and the base's weights that it trains."""

    tensors: dict[str, torch.Tensor]
    config: dict[str, Any]
    base_config: Any

    def read(self, options: ReadOptions, one_of_several: bool = False) -> Adapter:
        """It is held against the model's own config, unless the options name a model."""
        options = options | {"model": options.get("model") or self.base_config}
        return read_state_dict(
            self.tensors, self.config, options, one_of_several, live_config=as_dict(self.base_config)
        )


def read_peft_model(
    model: PeftModelLike, unused: ConfigLike | None, options: ReadOptions, one_of_several: bool
) -> Adapter:
    """Its active adapter."""
    adapter = live_state(model).read(options, one_of_several)
    return adapter if unused is None else adapter.noting(unused_config("a PeftModel"))


def live_state(wrapped: PeftModelLike) -> LiveState:
    """Its tensors are the model's own, unless they had to be gathered. If it is sharded, every rank must call this."""
    import peft

    model, base_config = unwrapped(wrapped), base_config_of(wrapped)
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise LiveModelError(f"the model has {len(active)} active adapters", "Choose one with its set_adapter.")
    (name,) = active
    # The config may be from a file of an older release, but in memory the experts are as this one holds them.
    config = as_dict(model.peft_config[name]) | {"peft_version": peft.__version__}
    config["base_model_name_or_path"] = config.get("base_model_name_or_path") or base_config.name_or_path
    if is_sharded(wrapped):
        wait_for_every_rank("the model is sharded")
    state = _state_dict(wrapped if hasattr(wrapped, "_fsdp_wrapped_module") else model)  # that wrapper gathers
    tensors = peft.get_peft_model_state_dict(model, state, adapter_name=name)
    tensors = _unfrozen(model, state) | _at_present_scale(model, name, tensors, config)
    prefix = "" if hasattr(model, "get_base_model") else PREFIX  # transformers adds it when it saves
    whole = {prefix + key: _gathered(tensor) for key, tensor in tensors.items()}
    return LiveState(whole, config, base_config)


def _gathered(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


def _state_dict(model: Any) -> dict[str, torch.Tensor]:
    """With the values that accelerate has offloaded, of all that is trained."""
    state: dict[str, torch.Tensor] = model.state_dict()
    for name, module in model.named_modules():
        offloaded = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        for leaf, parameter in module.named_parameters(recurse=False) if offloaded is not None else ():
            if offloaded is not None and parameter.is_meta and (parameter.requires_grad or _OF_PEFT.search(name)):
                state[f"{name}.{leaf}"] = offloaded[leaf]
    return state


def _unfrozen(model: Any, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Parameters of the base that are trained, and that PEFT would not save."""
    names = {without_wrappers(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {key: value for key, value in state.items() if without_wrappers(key) in names and not _OF_PEFT.search(key)}


def _at_present_scale(
    model: PeftModelLike, adapter: str, tensors: dict[str, torch.Tensor], config: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """`set_scale` and its like change a layer, and not the config. One factor for all goes into the config's alphas."""
    factors = {}
    for name, layer in model.named_modules():
        if isinstance(scaling := getattr(layer, "scaling", None), dict) and adapter in scaling:
            rank = layer.r[adapter] ** 0.5 if config.get("use_rslora") else layer.r[adapter]
            factors[without_wrappers(name)] = round(float(scaling[adapter] * rank / layer.lora_alpha[adapter]), 12)
    if len(distinct := set(factors.values())) == 1 and (factor := distinct.pop()):
        patterns = config.get("alpha_pattern") or {}
        if factor != 1:
            config["lora_alpha"] *= factor
            config["alpha_pattern"] = {pattern: alpha * factor for pattern, alpha in patterns.items()}
        return tensors
    for key, values in tensors.items():
        if (b := _B.fullmatch(without_wrappers(key))) and (factor := factors.get(b[1], 1)) != 1:
            tensors[key] = values.to(torch.promote_types(values.dtype, torch.float32)) * factor
    return tensors
