"""What SGLang 1.0 loads with the flags that we print. Its files are read as PEFT's."""

from ...conversion.format import Format, ServingConsumer
from .model_types import MODELS, support_of
from .predict import ON_INVALID, predict
from .support import unsupported
from .write import plan

FORMAT = Format(
    plan=plan,
    predict=predict,
    on_invalid=ON_INVALID,
    server=ServingConsumer("SGLang", unsupported, families=MODELS, tokenizer_flag="--tokenizer-path"),
    support=support_of,
)
