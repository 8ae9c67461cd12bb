"""PEFT: its adapter folders, and a model in memory that has its adapter."""

from __future__ import annotations

from ...conversion.options import PeftOptions, declarations, is_peft_model
from ...pairs.model_types import support
from ...pairs.read import find_weights, read_file
from ..tool import Format, MemoryReader, Reader, Tool
from .live import read_peft_model
from .predict import predict
from .write import card_lines, plan, unheld_edits

READER = Reader(find_weights, read_file, "adapter_model.safetensors or .bin")
TOOL = Tool(
    format=Format(
        plan=plan,
        write_options=tuple(declarations(PeftOptions)),
        predict=predict,
        carries_edits=True,
        unheld_edits=unheld_edits,
        support=support,
        card_lines=card_lines,
        ranks_per_module=True,
    ),
    reader=READER,
    in_memory=MemoryReader(lambda source, config: is_peft_model(source), read_peft_model),
)
