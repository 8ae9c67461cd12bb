"""What vLLM 0.35 loads with default flags. Its files are read as PEFT's."""

from ...conversion.format import Format
from .predict import ON_INVALID, predict
from .rotary import restore
from .write import plan

FORMAT = Format(plan=plan, restore=restore, predict=predict, on_invalid=ON_INVALID)
