"""What vLLM 0.36 loads with default flags. Its files are read as PEFT's."""

from ...conversion.format import Format, ServingConsumer
from .classifier import held
from .model_types import PROVED, support_of
from .predict import ON_INVALID, predict
from .support import MAX_LORA_RANKS, unsupported
from .write import plan

FORMAT = Format(
    plan=plan,
    write_options=("vllm_version",),
    predict=predict,
    on_invalid=ON_INVALID,
    server=ServingConsumer(
        "vLLM", unsupported, held, families=PROVED, tokenizer_flag="--tokenizer", most_rank=MAX_LORA_RANKS[-1]
    ),
    support=support_of,
)
