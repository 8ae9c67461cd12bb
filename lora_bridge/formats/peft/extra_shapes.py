"""Holding the tensors that are no LoRA factors against the model."""

from __future__ import annotations

import re

from ...conversion.reading import Reading
from ...errors import FindingKind, wrong_model
from ...models.names import TASK_HEADS, split_expert
from ...models.parameters import Shape, shape_of
from ...models.site import EMBEDDINGS
from ...models.spec import ModelSpec
from ...storage.tensors import Info

_WRAPPERS = re.compile(r"\.(?:base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")
_ONE_FOR_EACH_OUTPUT = re.compile(r"(.+)\.(?:lora_magnitude_vector(?:\.[^.]+)*|lora_B(?:\.[^.]+)?\.bias)")
_TRAINED_TOKENS = re.compile(r".+\.trainable_tokens_delta(?:\.[^.]+)?")


def check_shape(reading: Reading, key: str, info: Info) -> bool:
    """Add a finding if the shape is wrong. Returns whether it is that of a resized vocabulary, which is a note."""
    if reading.is_empty(key, info):
        return False
    name = split_expert(_WRAPPERS.sub("", key))[0]
    expected, module = _expected(reading.spec, name, info.shape), reading.spec.names.parse(name.rpartition(".")[0])
    by_token = module is not None and module.site.role in EMBEDDINGS
    if expected is None:
        reading.unchecked.append(key)
    elif info.shape != expected and by_token and info.shape[1:] == expected[1:] and info.shape:
        reading.note(
            f"{key} is for {info.shape[0]:,} tokens, and the model has {expected[0]:,}: resize it before loading this"
        )
        return True
    elif info.shape != expected:
        problem = f"{key} has shape {list(info.shape)}, but this model needs {list(expected)}"
        reading.findings.add(FindingKind.SHAPE, problem, wrong_model())
    return False


def _expected(spec: ModelSpec, name: str, found: Shape) -> Shape | None:
    """Where the model leaves the first axis open, as for a number of labels, that is taken from `found`."""
    count = found[:1] or (1,)
    if match := _ONE_FOR_EACH_OUTPUT.fullmatch(name):
        return shape_of(spec, f"{match[1]}.bias")
    module, _, leaf = spec.names.canonical(name).rpartition(".")
    if spec.embedding and (module in TASK_HEADS or _TRAINED_TOKENS.fullmatch(name)):
        return count if leaf == "bias" else (*count, spec.embedding.outputs.rows)
    return shape_of(spec, name)
