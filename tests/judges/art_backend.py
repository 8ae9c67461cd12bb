"""Where ART's Megatron backend finds the adapter to start from: its own method, with its servers and GPU code mocked.

Call it on a rank, since it changes how ART's modules are imported.
"""

import importlib
import importlib.metadata
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

from tests.judges import partial_import


def first_step(run):
    return Path(run, "checkpoints", "0000")


def start_of(run):
    """The folder that the backend gives its trainer, or None if it would write an untrained adapter there first."""
    is_oldest = importlib.metadata.version("openpipe-art") == "0.5.18"
    name = "art.megatron.service" if is_oldest else "art.megatron.distributed_service"
    partial_import.only(
        [name, "art.local.checkpoints", "art.utils.output_dirs", "art.utils.get_model_step"], of=["art"]
    )
    for package in [module for module in sys.modules.values() if getattr(module, "__name__", "").startswith("art.")]:
        if hasattr(package, "__path__") and not hasattr(package, "__getattr__"):
            package.__getattr__ = lambda attribute: _mock(attribute)
    service = importlib.import_module(name)
    service.create_identity_lora = untrained = MagicMock()
    found = (_of_0_5_18 if is_oldest else _of_later)(service, str(run))
    return None if untrained.called else Path(found)


def _mock(attribute):
    if attribute.startswith("__"):
        raise AttributeError(attribute)
    return MagicMock(name=attribute)


def _of_0_5_18(service, run):
    backend = object.__new__(service.MegatronService)
    vars(backend).update(base_model="base", output_dir=run, config={})
    return backend._resolve_training_lora_path()


def _of_later(service, run):
    kind = next(own for own in vars(service).values() if "_resolve_current_lora_path" in getattr(own, "__dict__", ()))
    backend = MagicMock(output_dir=run, _published_adapters={})
    backend._trainer_is_current.return_value = False
    service.prepare_megatron_resume_state = lambda **_: SimpleNamespace(step=0, optimizer_step=0)
    service.optimizer_adapter = lambda path, *_, **__: MagicMock(identity=path)
    service.TrainerGeneration = service.format_megatron_resume_message = MagicMock()
    return kind._resolve_current_lora_path(backend)
