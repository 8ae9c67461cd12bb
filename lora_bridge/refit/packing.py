"""Layouts that kernels hold weights in. One object owns both directions, so they cannot be switched on separately."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from einops import rearrange

from ..common.lazy import torch
from ..errors import LoraBridgeError

_PLAIN, _PACKED = "... row (blocks block)", "... blocks row block"


class Packing(ABC):
    """How a kernel holds a weight. A subclass gives `pack` and `unpack`.

    Args:
        shape: The weight's plain shape.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)

    @abstractmethod
    def pack(self, plain: torch.Tensor) -> torch.Tensor:
        """The weight as the kernel holds it."""

    @abstractmethod
    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """The inverse of `pack`."""

    def check(self, packed: torch.Tensor) -> None:
        """Raise unless this can be the packed weight."""
        if packed.numel() != math.prod(self.shape):
            raise LoraBridgeError(
                f"a tensor of shape {list(packed.shape)} has {packed.numel():,} elements, "
                f"but the plain shape {list(self.shape)} has {math.prod(self.shape):,}"
            )

    @contextmanager
    def opened(self, parameter: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the plain weight to change. Whatever happens, the parameter ends packed, at the same address."""
        self.check(parameter)
        plain = self.unpack(parameter.detach()).clone()
        try:
            yield plain
        finally:
            parameter.detach().copy_(self.pack(plain).reshape(parameter.shape))


class BlockMajorK(Packing):
    """The reference layout: each row is cut into blocks, and the first blocks of all rows come first.

    Args:
        shape: The weight's plain shape.
        rows: A permutation: packed row i is plain row `rows[i]`.
        block_bytes: The size of a block.

    >>> plain = torch.zeros(4, 768, 2048, dtype=torch.bfloat16)
    >>> lora_bridge.refit.BlockMajorK(plain.shape).pack(plain).shape
    torch.Size([4, 32, 768, 64])
    """

    def __init__(
        self, shape: Sequence[int], rows: Sequence[int] | torch.Tensor | None = None, block_bytes: int = 128
    ) -> None:
        super().__init__(shape)
        if len(self.shape) < 2:
            raise LoraBridgeError(f"the plain shape {list(self.shape)} is no matrix")
        self._block_bytes, self._rows = block_bytes, None if rows is None else torch.as_tensor(rows).cpu().clone()
        if self._rows is not None and (
            self._rows.dtype not in (torch.int32, torch.int64)
            or self._rows.ndim != 1
            or sorted(self._rows.tolist()) != list(range(self.shape[-2]))
        ):
            raise LoraBridgeError(f"rows is no bijection: it must hold each of 0 to {self.shape[-2] - 1} once")

    def _packed_shape(self, like: torch.Tensor) -> tuple[int, ...]:
        block, rest = divmod(self._block_bytes, like.element_size())
        if rest or block < 1 or self.shape[-1] % block:
            raise LoraBridgeError(
                f"rows of {self.shape[-1]} {like.dtype} values do not fill {self._block_bytes}-byte blocks"
            )
        return (*self.shape[:-2], self.shape[-1] // block, self.shape[-2], block)

    def check(self, packed: torch.Tensor) -> None:
        """Raise unless this has the packed shape."""
        super().check(packed)
        if tuple(packed.shape) != self._packed_shape(packed):
            raise LoraBridgeError(f"the packed shape is {list(self._packed_shape(packed))}, not {list(packed.shape)}")

    def pack(self, plain: torch.Tensor) -> torch.Tensor:
        """A contiguous tensor, `[..., blocks, rows, block]`."""
        if tuple(plain.shape) != self.shape:
            raise LoraBridgeError(f"the plain shape is {list(self.shape)}, not {list(plain.shape)}")
        ordered = plain if self._rows is None else plain[..., self._rows, :]
        return rearrange(ordered, f"{_PLAIN} -> {_PACKED}", block=self._packed_shape(plain)[-1]).contiguous()

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """The inverse of `pack`."""
        self.check(packed)
        ordered = rearrange(packed, f"{_PACKED} -> {_PLAIN}")
        return ordered if self._rows is None else ordered[..., self._rows.argsort(), :]
