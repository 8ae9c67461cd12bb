"""What vLLM 0.35 loads with default flags. Its files are read as PEFT's."""

from ...conversion.format import Format, Server
from .model_types import MODELS
from .predict import ON_INVALID, predict
from .rotary import restore
from .support import unsupported
from .write import plan

FORMAT = Format(
    plan=plan,
    restore=restore,
    predict=predict,
    on_invalid=ON_INVALID,
    server=Server("vLLM", MODELS, unsupported, "--tokenizer"),
    support=lambda model_type: "proved" if model_type in MODELS else "refused",
)
