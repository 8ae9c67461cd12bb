"""What vLLM 0.36 loads with default flags. Its files are read as PEFT's."""

from ...conversion.format import Format, Server
from .classifier import held
from .model_types import PROVED, support_of
from .predict import ON_INVALID, predict
from .rotary import restore
from .support import unsupported
from .write import plan

FORMAT = Format(
    plan=plan,
    write_options=("vllm_version",),
    restore=restore,
    predict=predict,
    on_invalid=ON_INVALID,
    server=Server("vLLM", unsupported, held, families=PROVED, tokenizer_flag="--tokenizer"),
    support=support_of,
)
