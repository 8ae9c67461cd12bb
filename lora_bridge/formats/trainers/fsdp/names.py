"""The names that these trainers have besides PEFT's."""

from __future__ import annotations

import re

from ...peft.names import FUSED_GATE_AND_UP

EXPERTS_PATTERN = r"experts\..+"  # for a config's rank_pattern

_AUTOMODEL_KEY = re.compile(r"(.+?)(?:\.moe)?\.experts\.lora_(gate_and_up|down)_([AB])")  # `moe` is its Gemma 4's
_AUTOMODEL_LEAVES = {"gate_and_up": FUSED_GATE_AND_UP, "down": "down_proj"}


def from_automodel(key: str) -> str | None:
    """PEFT's key for one of Automodel's own parameters for experts. None for any other key."""
    match = _AUTOMODEL_KEY.fullmatch(key)
    return f"{match[1]}.experts.{_AUTOMODEL_LEAVES[match[2]]}.lora_{match[3]}.weight" if match else None
