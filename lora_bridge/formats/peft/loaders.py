"""Functions that load a pair's factors for a run of experts, by how the source holds them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from einops import rearrange

from ...algebra.lora import Lora
from ...common import dtypes
from ...common.arrays import Array, as_torch
from ...conversion.reading import finite
from ...storage.tensors import Tensors, factors
from .names import Pair
from .settings import Scaling

Loader = Callable[[range], Lora]
Scalings = Mapping[int | None, Scaling]  # by expert


def whole_loader(tensors: Tensors, pair: Pair, scale: float, dtype: str) -> Loader:
    """A loader for one A and one B, which may have an axis of experts."""

    def factor(key: str, experts: range) -> Array:
        shape = tensors.infos[key].shape
        if len(shape) == 2:
            return _stack(tensors, [key])
        return finite(factors(tensors, [key], experts if shape[0] > 1 else None)[0], [key])

    def load(experts: range) -> Lora:
        return Lora(factor(pair.a[None], experts), factor(pair.b[None], experts), scale).cast(dtype)

    return load


def convolution_loader(tensors: Tensors, pair: Pair, scale: float, dtype: str) -> Loader:
    """A loader for factors that have the axes of a kernel. Those of A are inputs, and those of B have length 1."""

    def load(experts: range) -> Lora:
        a, b = (rearrange(_stack(tensors, [keys[None]]), "1 rows ... -> 1 rows (...)") for keys in (pair.a, pair.b))
        return Lora(a, b, scale).cast(dtype)

    return load


def stack_loader(tensors: Tensors, pair: Pair, scale: float, dtype: str) -> Loader:
    """A loader for a pair of the same shapes and scale in every expert."""

    def factor(keys: list[str]) -> Array:
        stack = _stack(tensors, keys[:1] if keys[0] == pair.shared else keys)
        return stack.reshape(-1, *stack.shape[-2:])

    def load(experts: range) -> Lora:
        a, b = (factor([keys[expert] for expert in experts]) for keys in (pair.a, pair.b))
        return Lora(a, b, scale).cast(dtype)

    return load


def ragged_loader(tensors: Tensors, pair: Pair, matrix: tuple[int, int], scalings: Scalings, dtype: str) -> Loader:
    """A loader for experts that are absent or unlike. They are batched at the highest rank, and its scale."""
    (rows, inputs), (rank, scale) = matrix, max(scalings.values())

    def load(experts: range) -> Lora:
        like = tensors.read(pair.keys[0]).to(dtypes.to_torch(dtype))
        a, b = like.new_zeros((len(experts), rank, inputs)), like.new_zeros((len(experts), rows, rank))
        for index, expert in enumerate(experts):
            if own := scalings.get(expert):
                a[index, : own.rank] = as_torch(_stack(tensors, [pair.a[expert]])[0])
                b[index, :, : own.rank] = as_torch(_stack(tensors, [pair.b[expert]])[0]).to(b.dtype) * (
                    own.scale / scale
                )
        return Lora(a, b, scale)

    return load


def _stack(tensors: Tensors, keys: Sequence[str]) -> Array:
    return finite(factors(tensors, keys), keys)
