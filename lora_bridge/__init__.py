"""Move LoRA adapters between PEFT, Megatron, vLLM and SGLang, never silently wrong."""

from . import refit
from .adapter import Adapter
from .base.errors import LoraBridgeError
from .formats.detect import open_adapter
from .live.gather import from_megatron
from .live.load import load_into_megatron
from .operations.check import check
from .operations.convert import convert, megatron_to_peft, peft_to_megatron
from .operations.diff import diff
from .operations.merge import merge

__all__ = [
    "Adapter",
    "LoraBridgeError",
    "check",
    "convert",
    "diff",
    "from_megatron",
    "load_into_megatron",
    "megatron_to_peft",
    "merge",
    "open_adapter",
    "peft_to_megatron",
    "refit",
]
