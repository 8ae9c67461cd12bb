"""What all codecs have in common, and the one for plain floats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...common.lazy import torch
from ..rounding import to_dtype

WAY_OUT = "Merge into the unquantised model, and quantise the result."


class Part(NamedTuple):
    """One of the tensors that hold a matrix, seen as rows of which each stands for `height` rows of the matrix."""

    key: str
    rows: int
    height: int = 1


class Codec(Protocol):
    """Between a band of a matrix's rows and the same band of each of its parts."""

    @property
    def parts(self) -> Sequence[Part]:
        """The weight first, and then its scales."""

    def decode(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The values, in float32 or wider."""

    def encode(
        self, values: torch.Tensor, before: Sequence[torch.Tensor], bits: torch.Tensor | None
    ) -> Sequence[torch.Tensor]:
        """The parts for these values: dithered by these random bits, or else the nearest.

        A scale stays as it was `before` wherever the values still fit.
        """


@dataclass(frozen=True)
class Plain:
    """Floating-point values, which are written in `dtype`."""

    parts: Sequence[Part]
    dtype: torch.dtype

    def decode(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """They may be the part itself."""
        return parts[0].to(torch.promote_types(parts[0].dtype, torch.float32))

    def encode(
        self, values: torch.Tensor, before: Sequence[torch.Tensor], bits: torch.Tensor | None
    ) -> Sequence[torch.Tensor]:
        """Rounded once."""
        return [to_dtype(values, self.dtype, bits)]
