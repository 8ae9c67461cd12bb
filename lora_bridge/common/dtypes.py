"""Dtypes by torch's names, so that planning needs no torch."""

from __future__ import annotations

from collections.abc import Iterable

from .lazy import torch

# name: (safetensors' code, bytes)
_TABLE = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint64": ("U64", 8),
    "uint32": ("U32", 4),
    "uint16": ("U16", 2),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
CODE = {name: code for name, (code, _) in _TABLE.items()}
BYTES = {name: size for name, (_, size) in _TABLE.items()}
# The dtypes that a factor may have, each with the gap between 1 and the next number.
EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "bfloat16": 2.0**-7, "float16": 2.0**-10}
_SHORT = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def name_of(dtype: object) -> str:
    """torch's name for a dtype, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def to_torch(name: str) -> torch.dtype:
    """The dtype of that name."""
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def parse(dtype: object) -> str | None:
    """torch's name for a dtype that factors may have, given the dtype or any name of it."""
    name = _SHORT.get(str(dtype), name_of(dtype))
    return name if name in EPSILON else None


def widest(names: Iterable[str]) -> str:
    """The narrowest dtype that holds every value of the given ones."""
    distinct = set(names)
    if len(distinct) == 1:
        return distinct.pop()
    return "float64" if "float64" in distinct else "float32"


def tolerance(names: Iterable[str]) -> float:
    """The relative error up to which two updates count as the same: one rounding in the coarsest of these dtypes."""
    return max(1e-6, *(EPSILON[name] for name in names))
