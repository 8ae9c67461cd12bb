"""The inventory of transformers' own model, from its modules and from what they declare."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..names import EXPERTS
from .checkpoint_probe import checkpoint_tensors, stored_names
from .inventory import Gate, Inventory, Weight


def inventory_of(model: Any) -> Inventory:
    """The model may be on the meta device."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    modules = dict(model.named_modules(remove_duplicate=False))
    weights = [
        replace(weight, shared=uses[id(parameter)] > 1)
        for name, module in modules.items()
        for parameter, weight in _weights(name, module)
    ]
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if hasattr(tensor, "shape")}
    known = {name for weight in weights for name in (weight.name, f"{weight.name}.weight")}
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 0)
    return Inventory(
        weights=tuple(weights),
        checkpoint=tuple(checkpoint_tensors(model, weights)),
        shapes=shapes,
        stored_names=stored_names(model, {name: shape for name, shape in shapes.items() if name not in known}),
        unsettled=tuple(
            name for name, shape in shapes.items() if len(shape) == 3 and min(shape[1:]) > 1 and name not in known
        ),
        embedding=_name_of(model.get_input_embeddings, modules),
        head=_name_of(model.get_output_embeddings, modules),
        base_prefix=f"{model.base_model_prefix}." if model.base_model is not model else "",
        heads=heads if isinstance(heads, int) else 0,
        generates=model.can_generate() and hasattr(model, "prepare_inputs_for_generation"),
        is_encoder_decoder=bool(getattr(model.config, "is_encoder_decoder", False)),
    )


def _name_of(getter: Any, modules: dict[str, nn.Module]) -> str | None:
    try:
        wanted = getter()
    except (NotImplementedError, AttributeError):  # a model of images has no such module
        return None
    return next((name for name, module in modules.items() if module is wanted), None)


def _weights(name: str, module: nn.Module) -> Iterator[tuple[nn.Parameter, Weight]]:
    own = dict(module.named_parameters(recurse=False))
    if name.endswith(f".{EXPERTS}") and hasattr(module, "is_transposed"):
        yield from _experts(name, module, {leaf: stack for leaf, stack in own.items() if stack.ndim == 3})
    weight = own.get("weight")
    if weight is None or weight.ndim < 2 or not weight.numel():
        return
    first, second, *kernel = weight.shape
    if isinstance(module, nn.Embedding | Conv1D):
        kind: Any = "embedding" if isinstance(module, nn.Embedding) else "linear"
        yield weight, Weight(name, kind, first, second, transposed=True)
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups == 1:
        yield weight, Weight(name, "convolution", second * math.prod(kernel), first, kernel=tuple(kernel))
    elif not kernel:
        yield weight, Weight(name, "linear" if isinstance(module, nn.Linear) else "parameter", second, first)


def _experts(name: str, module: Any, stacks: dict[str, nn.Parameter]) -> Iterator[tuple[nn.Parameter, Weight]]:
    """Only the two matrices that transformers' own kernels for experts take, whose layout the flags declare."""
    has_gate = getattr(module, "has_gate", True)
    if list(stacks) != ["gate_up_proj" if has_gate else "up_proj", "down_proj"]:
        return
    # Before this flag, the only experts with alternating rows were also the only ones with a bias.
    concatenated = getattr(module, "is_concatenated", not getattr(module, "has_bias", False))
    gate: Gate = "none" if not has_gate else "first half" if concatenated else "alternating"
    for (leaf, stack), own_gate in zip(stacks.items(), (gate, None), strict=True):
        experts, outputs, inputs = (stack.mT if module.is_transposed else stack).shape
        yield stack, Weight(f"{name}.{leaf}", "experts", inputs, outputs, module.is_transposed, experts, own_gate)
