"""Every format. `convert`, `check`, `open_adapter` and the command's help know those that are in this table."""

from __future__ import annotations

from typing import Literal

from ..conversion.format import Format, Reader
from . import gguf, mlx, peft, sglang, vllm
from .megatron import art, bridge, shards
from .trainers import fsdp, megatron

FORMATS: dict[str, Format] = {
    "peft": peft.FORMAT,
    "megatron": shards.FORMAT,
    "art": art.FORMAT,
    "megatron-bridge": bridge.FORMAT,
    "verl": bridge.FOR_VERL,
    "vllm": vllm.FORMAT,
    "sglang": sglang.FORMAT,
    "gguf": gguf.FORMAT,
    "mlx": mlx.FORMAT,
}

# A trainer's reader finds the adapter in a step's folder, and the settings that the trainer keeps elsewhere.
TRAINERS: tuple[Reader, ...] = (*fsdp.TRAINERS, *megatron.TRAINERS, art.TRAINER)

# For type checkers, which cannot read the table. A test holds these against it.
FormatName = Literal["peft", "megatron", "art", "megatron-bridge", "verl", "vllm", "sglang", "gguf", "mlx"]
ConsumerName = Literal["peft", "art", "megatron-bridge", "verl", "vllm", "sglang"]


def readers() -> list[Reader]:
    """Those of the formats that have files of their own."""
    return [format.reader for format in FORMATS.values() if format.reader]


def consumers() -> list[str]:
    """The formats whose consumer's verdict we can predict."""
    return [name for name, format in FORMATS.items() if format.predict]
