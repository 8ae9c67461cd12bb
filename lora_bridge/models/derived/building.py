"""Building transformers' own model from a config: on the meta device, within the limits, and with no remote code."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.models.auto import modeling_auto

from ...common import limits
from ...common.spelling import option
from ...errors import LoraBridgeError

# A config with no `architectures` gets the first class that one of these has for its type.
_AUTO_CLASSES = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM")
# These fields name code to fetch, or modules to put in the place of the model's own.
_NEVER_PASSED = re.compile(r"auto_map|custom_pipelines|quantization_config|fusion_config|\w*_implementation\w*")


def known_type(document: Mapping[str, Any]) -> str | None:
    """The config's own model type if transformers has it, or else that of the class in its `architectures`."""
    if document["model_type"] in transformers.CONFIG_MAPPING:
        return str(document["model_type"])
    named = _named_class(document)
    return named.config_class.model_type if named else None


def build(document: Mapping[str, Any]) -> Any:
    """The model of a config whose type transformers has. It has no values, and is never run."""
    try:
        with _contained():
            config = transformers.CONFIG_MAPPING[document["model_type"]].from_dict(_passed(document))
            config._attn_implementation = config._experts_implementation = "eager"
            named = _named_class(document)
            return (_with_head(named) if named and isinstance(config, named.config_class) else _auto_class(config))(
                config
            )
    except LoraBridgeError:
        raise
    except Exception as error:  # a model's constructor raises whatever a wrong field leads to
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise LoraBridgeError(
            f"transformers {transformers.__version__} cannot build this {document['model_type']} model ({reason})",
            f"Check {option('model')}, or upgrade transformers.",
        ) from error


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
    return {name: _passed(own) for name, own in value.items() if not _NEVER_PASSED.fullmatch(str(name))}


@contextmanager
def _contained() -> Iterator[None]:
    """Some constructors would ask the Hub for a backbone or a kernel, and any size may be a count of modules."""
    built = count()

    def within_the_limit(*_: object) -> None:
        if next(built) > limits.MODULES:
            problem = f"the model has more than the limit of {limits.MODULES:,} modules"
            raise LoraBridgeError(problem, f"Check {option('model')}.")

    with ExitStack() as stack:
        stack.enter_context(torch.device("meta"))
        stack.enter_context(patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        stack.enter_context(patch.dict("os.environ", USE_HUB_KERNELS="0"))
        stack.enter_context(torch.nn.modules.module.register_module_module_registration_hook(within_the_limit))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity(logging.CRITICAL)
        yield
