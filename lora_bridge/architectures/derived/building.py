"""Building transformers' own model from a config, on the meta device and with no remote code.

This runs as a process of its own, which answers each config on its input with what that model has.
"""

from __future__ import annotations

import json
import math
import os
import re
import select
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import msgspec
import torch
import transformers
from msgspec.structs import replace
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from ...common import limits
from ...common.errors import LimitError, LoraBridgeError
from ..families import FAMILIES
from ..names import EXPERTS
from .checkpoint_probe import checkpoint_tensors, stored_names
from .inventory import Derived, Gate, Inventory, Weight

# A config with no `architectures` gets the first class that one of these has for its type.
_AUTO_CLASSES = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM")
# These fields name code to fetch, or modules to put in the place of the model's own.
_NEVER_PASSED = re.compile(r"auto_map|custom_pipelines|quantization_config|fusion_config|\w*_implementation\w*")
_IDLE_SECONDS = 30  # it holds torch and transformers in memory, beside a trainer


def main() -> None:
    """Answer until the input ends, or none has come for a while."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # some constructors print
    warnings.simplefilter("ignore")
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (request := sys.stdin.buffer.readline()):
        answers.write(msgspec.json.encode(_derived(json.loads(request))) + b"\n")
        answers.flush()


def _derived(document: Mapping[str, Any]) -> Derived:
    model_type = document["model_type"]
    try:
        model_type = known_type(document)
        if model_type is None or model_type in FAMILIES:
            return Derived(model_type)
        return Derived(model_type, inventory_of(build({**document, "model_type": model_type})))
    except LoraBridgeError as error:
        return Derived(failure=error.findings[0].problem)
    except Exception as error:  # a model's constructor raises whatever a wrong field leads to
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return Derived(
            failure=f"transformers {transformers.__version__} cannot build this {model_type} model ({reason})"
        )


def known_type(document: Mapping[str, Any]) -> str | None:
    """The config's own model type if transformers has it, or else that of the class in its `architectures`."""
    if document["model_type"] in transformers.CONFIG_MAPPING:
        return str(document["model_type"])
    named = _named_class(document)
    return named.config_class.model_type if named else None


def build(document: Mapping[str, Any]) -> Any:
    """The model of a config whose type transformers has. It has no values, and is never run."""
    built = count()

    def within_the_limit(*_: object) -> None:  # any size may be a count of modules
        if next(built) > limits.MODULES:
            raise LimitError(f"the model has more than the limit of {limits.MODULES:,} modules")

    with torch.device("meta"), torch.nn.modules.module.register_module_module_registration_hook(within_the_limit):
        config = transformers.CONFIG_MAPPING[document["model_type"]].from_dict(_passed(document))
        config._attn_implementation = config._experts_implementation = "eager"
        named = _named_class(document)
        model_class = _with_head(named) if named and isinstance(config, named.config_class) else _auto_class(config)
        return model_class(config)


def _named_class(document: Mapping[str, Any]) -> Any:
    names = document.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model and getattr(found, "config_class", None) else None


def _with_head(named: Any) -> Any:
    """A headless base may be adapted under a classifier's head, and then all its names have a prefix."""
    model_type = named.config_class.model_type
    with_head = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type)
    is_headless = named.__name__ == modeling_auto.MODEL_MAPPING_NAMES.get(model_type)
    return getattr(transformers, with_head) if is_headless and with_head else named


def _auto_class(config: Any) -> Any:
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in _AUTO_CLASSES]
    table = next((table for table in tables if config.model_type in table), modeling_auto.MODEL_MAPPING_NAMES)
    names = table[config.model_type]
    return getattr(transformers, names if isinstance(names, str) else names[0])


def _passed(value: Any) -> Any:
    """A copy, since transformers edits nested fields in place. It saves infinity as an object."""
    if isinstance(value, list):
        return list(map(_passed, value))
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {name: _passed(field) for name, field in value.items() if not _NEVER_PASSED.fullmatch(str(name))}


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
    direct = dict(module.named_parameters(recurse=False))
    if name.endswith(f".{EXPERTS}") and hasattr(module, "is_transposed"):
        yield from _experts(name, module, {leaf: stack for leaf, stack in direct.items() if stack.ndim == 3})
    weight = direct.get("weight")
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
    for (leaf, stack), gate_of_stack in zip(stacks.items(), (gate, None), strict=True):
        experts, outputs, inputs = (stack.mT if module.is_transposed else stack).shape
        yield stack, Weight(f"{name}.{leaf}", "experts", inputs, outputs, module.is_transposed, experts, gate_of_stack)


if __name__ == "__main__":
    main()
