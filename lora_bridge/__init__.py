"""Move LoRA adapters between PEFT, Megatron, vLLM and SGLang, never silently wrong."""

from . import refit
from .adapter.adapter import Adapter
from .callbacks import PushedStep, PushFromBridge, PushFromTrainer
from .common.errors import Finding, LoraBridgeError
from .operations.check import Report, check
from .operations.combine import combine
from .operations.convert import Conversion, convert
from .operations.diff import Difference, ModuleDifference, diff
from .operations.extract import ExtractedModule, Extraction, extract
from .operations.from_megatron import from_megatron
from .operations.inspect import Inspection, inspect
from .operations.load_into_megatron import Loading, load_into_megatron, set_up_recipe
from .operations.merge import Merge, merge
from .operations.models import ModelTypes, models
from .operations.open_adapter import open_adapter
from .operations.push import Push, push
from .operations.state_dicts import megatron_to_peft, peft_to_megatron
from .operations.verify import Verification, verify

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "Conversion",
    "Difference",
    "ExtractedModule",
    "Extraction",
    "Finding",
    "Inspection",
    "Loading",
    "LoraBridgeError",
    "Merge",
    "ModelTypes",
    "ModuleDifference",
    "Push",
    "PushFromBridge",
    "PushFromTrainer",
    "PushedStep",
    "Report",
    "Verification",
    "__version__",
    "check",
    "combine",
    "convert",
    "diff",
    "extract",
    "from_megatron",
    "inspect",
    "load_into_megatron",
    "megatron_to_peft",
    "merge",
    "models",
    "open_adapter",
    "peft_to_megatron",
    "push",
    "refit",
    "set_up_recipe",
    "verify",
]
