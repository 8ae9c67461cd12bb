"""Make Megatron-Bridge's PEFT and checkpoint code importable without its GPU dependencies.

Import this before anything from `megatron.bridge`. The modules that we judge with then run unmodified.
"""

import importlib
import importlib.util
import logging
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import torch

# megatron-core must first see that TE is absent.
from tests.judges import megatron_cpu, megatron_model, transformer_engine_cpu  # noqa: F401

ROOT = Path(importlib.util.find_spec("megatron.bridge").origin).parent

# The trainer's configuration names these. Saving and loading an adapter has no use for them.
UNUSED = [
    "megatron.bridge.data.builders.direct_hf_sft",
    "megatron.bridge.data.builders.dpo",
    "megatron.bridge.data.builders.energon",
    "megatron.bridge.data.builders.gpt_sft",
    "megatron.bridge.data.builders.mock_vlm_sft",
    "megatron.bridge.data.datasets.packed_sequence",
    "megatron.bridge.data.sources.hf",
    "megatron.bridge.models.megatron_mimo.megatron_mimo_provider",
    "modelopt.torch.distill.plugins.megatron",
    "modelopt.torch.opt.plugins",
    "modelopt.torch.quantization.utils",
    "torch.utils.tensorboard.writer",
]


class Placeholder(types.ModuleType):
    """A module in which every name is a class that does nothing."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


def skip_init(*parts):
    """Register a package without running its `__init__`, which would import every model family."""
    package = types.ModuleType(".".join(["megatron.bridge", *parts]))
    package.__path__ = [str(ROOT.joinpath(*parts))]
    sys.modules[package.__name__] = package
    return package


def _import_peft():
    # TE is imported unconditionally here, but used only by the fused wrappers.
    names = ["transformer_engine", "transformer_engine.pytorch"]
    utils = importlib.import_module("megatron.bridge.peft.utils")
    importlib.import_module("megatron.bridge.peft.module_matcher")
    engine = MagicMock(Linear=type("Linear", (torch.nn.Module,), {}))  # Bridge 0.5 derives a class from it
    engine.pytorch = engine
    sys.modules.update(dict.fromkeys(names, engine))
    importlib.import_module("megatron.bridge.peft.lora_layers")
    importlib.import_module("megatron.bridge.peft.lora")
    for name in names:
        del sys.modules[name]

    # With the stand-ins in TE's place, Bridge takes the branches that it takes on a GPU.
    utils.HAVE_TE = True
    utils.version = lambda _: "2.0"  # TE's, which it asks for under sequence parallelism
    utils.TECL += (megatron_cpu.ColumnGroupedLinear,)
    utils.TERL += (megatron_cpu.RowGroupedLinear,)


logging.getLogger("megatron.bridge.utils.import_utils").disabled = True  # a traceback for each missing library
transformer_engine_cpu.install()
skip_init()
_models = skip_init("models")
skip_init("models", "conversion")
_import_peft()
_models.GPTModelProvider = importlib.import_module("megatron.bridge.models.gpt_provider").GPTModelProvider
_models.T5ModelProvider = importlib.import_module("megatron.bridge.models.t5_provider").T5ModelProvider
sys.modules.update({name: Placeholder(name) for name in UNUSED})
