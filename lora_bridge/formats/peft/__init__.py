"""PEFT's adapter folders, and the other writers that borrow its keys."""

from ...conversion.format import Format, Reader
from ...conversion.options import PeftOptions, declarations
from .model_types import support
from .predict import predict
from .read import find_weights, read
from .write import plan

FORMAT = Format(
    plan=plan,
    write_options=tuple(declarations(PeftOptions)),
    reader=Reader(find_weights, read, "adapter_model.safetensors or .bin", hub_files=("adapter_*",)),
    predict=predict,
    carries_edits=True,
    support=support,
)
