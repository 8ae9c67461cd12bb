"""The receiving side: tensors go into live parameters, which may be stacked, or packed as a kernel holds them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, Protocol

from einops import rearrange

from ..architectures.site import Site
from ..common import dtypes
from ..common.arrays import as_torch
from ..common.errors import FindingKind, Findings, LiveModelError
from ..common.lazy import torch
from ..conversion.base_model import find_base
from ..conversion.options import ModelLike
from ..storage.tensors import Info
from ..weights.codecs import scheme_of
from ..weights.codecs.fp8 import SCALE_SUFFIXES, Scales, find_scales
from ..weights.matrices import Matrix, find_matrices, identify
from .stream import TensorInfo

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
            raise LiveModelError(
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
            raise LiveModelError(f"the plain shape {list(self.shape)} is no matrix")
        self._block_bytes, self._rows = block_bytes, None if rows is None else torch.as_tensor(rows).cpu().clone()
        if self._rows is not None and (
            self._rows.dtype not in (torch.int32, torch.int64)
            or self._rows.ndim != 1
            or sorted(self._rows.tolist()) != list(range(self.shape[-2]))
        ):
            raise LiveModelError(f"rows is no bijection: it must hold each of 0 to {self.shape[-2] - 1} once")

    def _packed_shape(self, like: torch.Tensor) -> tuple[int, ...]:
        block, rest = divmod(self._block_bytes, like.element_size())
        if rest or block < 1 or self.shape[-1] % block:
            raise LiveModelError(
                f"rows of {self.shape[-1]} {like.dtype} values do not fill {self._block_bytes}-byte blocks"
            )
        return (*self.shape[:-2], self.shape[-1] // block, self.shape[-2], block)

    def check(self, packed: torch.Tensor) -> None:
        """Raise unless this has the packed shape."""
        super().check(packed)
        if tuple(packed.shape) != self._packed_shape(packed):
            raise LiveModelError(f"the packed shape is {list(self._packed_shape(packed))}, not {list(packed.shape)}")

    def pack(self, plain: torch.Tensor) -> torch.Tensor:
        """A contiguous tensor, `[..., blocks, rows, block]`."""
        if tuple(plain.shape) != self.shape:
            raise LiveModelError(f"the plain shape is {list(self.shape)}, not {list(plain.shape)}")
        ordered = plain if self._rows is None else plain[..., self._rows, :]
        return rearrange(ordered, f"{_PLAIN} -> {_PACKED}", block=self._packed_shape(plain)[-1]).contiguous()

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """The inverse of `pack`."""
        self.check(packed)
        ordered = rearrange(packed, f"{_PACKED} -> {_PLAIN}")
        return ordered if self._rows is None else ordered[..., self._rows.argsort(), :]


class _Route(NamedTuple):
    """Where a tensor goes: a parameter, and how to get from its plain value to the part that the tensor fills."""

    parameter: str
    part_of: Callable[[torch.Tensor], torch.Tensor] = lambda plain: plain


class Receiver(Protocol):
    """What `receive` hands an update to. Both methods raise to refuse."""

    def check(self, metadata: Sequence[TensorInfo]) -> None:
        """Called once, before any weight moves."""

    def load(self, bucket: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Called for each bucket."""


class LiveWeights:
    """A Receiver that writes into named parameters, each at the address that it has.

    Args:
        parameters: The tensors to fill, by name.
        packings: For those that a kernel holds packed, by name.
        model: The base model's folder, hub id or config. With it, per-expert tensors find their rows in stacked
            parameters, and stacked ones are turned where the published checkpoints hold them the other way round.

    >>> receiver = lora_bridge.refit.LiveWeights(parameters, model="base")
    >>> for bucket in lora_bridge.refit.WeightStream("base", "adapter").buckets():
    ...     receiver.load(bucket)
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        packings: Mapping[str, Packing] | None = None,
        *,
        model: ModelLike | None = None,
    ) -> None:
        self._parameters, self._packings = dict(parameters), dict(packings or {})
        for name, packing in self._packings.items():
            if name not in self._parameters:
                raise LiveModelError(f"{name} has a packing, but is no parameter")
            packing.check(self._parameters[name])
        self._infos = {
            name: Info(
                dtypes.name_of(value.dtype),
                self._packings[name].shape if name in self._packings else tuple(value.shape),
            )
            for name, value in self._parameters.items()
        }
        self._spec = None if model is None else find_base(model).spec
        self._by_key = find_matrices(self._infos, self._spec) if self._spec else {}
        self._matrices: dict[Site, list[Matrix]] = {}
        for matrix in self._by_key.values():
            self._matrices.setdefault(matrix.site, []).append(matrix)
        self._arrives_transposed = bool(self._spec and self._spec.storage.hub_transposed)

    def check(self, metadata: Sequence[TensorInfo]) -> None:
        """Raise unless each of these tensors has a place here, of its shape and dtype."""
        self._learn_orientation(metadata)
        findings = Findings()
        for name, shape, dtype in metadata:
            if (route := self._route(name)) is None:
                findings.add(
                    FindingKind.UNKNOWN_KEY,
                    f"{name} is no parameter here",
                    "For experts, pass model=, or send with keep_stacked.",
                )
                continue
            held = self._infos[route.parameter]
            expected = route.part_of(torch.empty(held.shape, device="meta")).shape
            if tuple(shape) != expected or dtypes.name_of(dtype) != held.dtype:
                problem = (
                    f"{name} comes as {dtypes.name_of(dtype)} {list(shape)}, but is {held.dtype} {list(expected)} here"
                )
                findings.add(
                    FindingKind.SHAPE, problem, "Sender and receiver must hold the same model in the same dtype."
                )
        findings.raise_any()

    def load(self, bucket: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Check these (name, tensor) pairs, and write them."""
        bucket = list(bucket)
        self.check([TensorInfo(name, tuple(tensor.shape), tensor.dtype) for name, tensor in bucket])
        by_parameter: dict[str, list[tuple[_Route, torch.Tensor]]] = {}
        for name, tensor in bucket:
            if route := self._route(name):
                by_parameter.setdefault(route.parameter, []).append((route, tensor))
        with torch.no_grad():
            for name, arrivals in by_parameter.items():
                parameter, packing = self._parameters[name], self._packings.get(name)
                with packing.opened(parameter) if packing else nullcontext(parameter) as plain:
                    for (_, part_of), tensor in arrivals:
                        part_of(plain).copy_(tensor)

    def _learn_orientation(self, metadata: Sequence[TensorInfo]) -> None:
        """A square matrix arrives the same way round as the last one whose shape proved it."""
        for name, shape, _ in metadata:
            matrix = self._by_key.get(name)
            if matrix and matrix.stacked and len(set(matrix.shape)) == 2 and set(shape[1:]) == set(matrix.shape):
                self._arrives_transposed = shape[1] == matrix.site.inputs

    def _route(self, name: str) -> _Route | None:
        weight, suffix = name, ""
        for ending in SCALE_SUFFIXES:
            if name.endswith(ending):
                weight, suffix = name.removesuffix(ending), ending
        if name in self._parameters:
            matrix = self._by_key.get(weight)
            turns = matrix is not None and matrix.stacked and matrix.transposed != self._arrives_transposed
            if turns and matrix and suffix:  # only block scales turn with their weight
                turns = self._scales(matrix).kind == "block"
            return _Route(name, lambda plain: plain.mT) if turns else _Route(name)
        if not self._spec or not (found := identify(weight, self._spec)):
            return None
        site, rows, expert = found
        for matrix in self._matrices.get(site, ()):
            if matrix.key + suffix not in self._parameters:
                continue
            if expert is None and not site.experts and matrix.layout == rows:  # under the checkpoint's other name
                return _Route(matrix.key + suffix)
            in_stack = matrix.stacked and len(rows.parts) == 1 and matrix.layout.overlaps(rows)
            if in_stack and expert is not None and expert in matrix.experts:
                if suffix:
                    return _Route(
                        matrix.key + suffix, _scales_of_expert(matrix, self._scales(matrix), expert, rows.parts[0])
                    )
                return _Route(matrix.key, partial(_rows_of_expert, matrix, expert, rows.parts[0]))
        return None

    def _scales(self, matrix: Matrix) -> Scales:
        scheme = scheme_of(self._spec.config if self._spec else {})
        scales = find_scales(matrix.key, self._infos, scheme, matrix.stacked, matrix.transposed)
        if scales is None:
            raise LiveModelError(f"{matrix.key} has no scales here")
        return scales


def _rows_of_expert(matrix: Matrix, expert: int, part: str, plain: torch.Tensor) -> torch.Tensor:
    of_expert = plain[expert : expert + 1]
    return as_torch(matrix.layout.view(of_expert.mT if matrix.transposed else of_expert, part)).view(
        -1, matrix.site.inputs
    )


def _scales_of_expert(matrix: Matrix, scales: Scales, expert: int, part: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """One projection's share of a stacked parameter's scales."""
    parts = matrix.layout.parts
    if not scales.parts_have_their_own(matrix.layout, matrix.transposed):
        raise LiveModelError(
            f"gate and up share a scale of {scales.key} here, but each arrives with its own",
            "Send from a base whose experts are stacked, with keep_stacked=True.",
        )

    def share(plain: torch.Tensor) -> torch.Tensor:
        if scales.kind == "tensor":
            return plain[expert].view(())
        grid = plain[expert].view(scales.grid)
        return (grid.mT if matrix.transposed else grid).chunk(len(parts))[parts.index(part)]

    return share
