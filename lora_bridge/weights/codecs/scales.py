"""The number formats of scales. A byte is the exponent of a power of two."""

from __future__ import annotations

from ...common.lazy import torch

_EXPONENT_BIAS = 127


def from_scale(stored: torch.Tensor) -> torch.Tensor:
    """The values, in float32."""
    return torch.exp2(stored.float() - _EXPONENT_BIAS) if stored.dtype == torch.uint8 else stored.float()


def to_scale(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `from_scale`, for values that the format has."""
    if dtype == torch.uint8:
        return (torch.frexp(values).exponent - 1 + _EXPONENT_BIAS).clamp(0, 2 * _EXPONENT_BIAS).to(dtype)
    return values.to(dtype)


def scale_of_at_least(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Stored scales that are these or a little more, as far as the format goes."""
    if dtype == torch.uint8:
        return to_scale(torch.where(torch.frexp(values).mantissa > 0.5, 2 * values, values), dtype)
    limits = torch.finfo(dtype)
    return (values * (1 + limits.eps / 2)).clamp(max=limits.max).to(dtype)


def power_of_two_of_at_least(values: torch.Tensor) -> torch.Tensor:
    """The least that is no smaller than each of these positive values."""
    mantissa = torch.frexp(values).mantissa
    return torch.where(mantissa > 0.5, values / mantissa, values)
