"""An adapter for llama.cpp, in one GGUF file. It is written, and not read."""

from ...conversion.format import Format
from .model_types import support
from .write import plan

FORMAT = Format(plan=plan, support=support)
