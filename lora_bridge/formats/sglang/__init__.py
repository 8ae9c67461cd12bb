"""What SGLang 1.0 loads with the flags that we print. Its files are read as PEFT's."""

from ...conversion.format import Format
from .predict import ON_INVALID, predict
from .write import plan

FORMAT = Format(plan=plan, predict=predict, on_invalid=ON_INVALID)
