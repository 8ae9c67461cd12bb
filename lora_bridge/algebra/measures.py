"""Measuring updates from their factors alone: how far apart two are, and how much of one each rank would keep."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..common import dtypes
from ..common.lazy import torch
from .layout import Layout
from .lora import EXPERTS_AT_ONCE, Lora, TorchLora, Update, regroup

_SCALE_BITS = 45  # scales are quotients, and two that agree in this many bits are one number
_TINY = 1e-300
_NARROW = ("bfloat16", "float16")


def relative_error(first: Sequence[Update], second: Sequence[Update], rows: Layout) -> torch.Tensor:
    """For each expert, the norm of the difference on these rows over the larger of the two norms.

    One side at least must touch them.
    """
    squares = torch.zeros(3, 1, dtype=torch.float64)
    for part in rows.parts:
        sides = [_on_part(updates, rows.only([part])) for updates in (first, second)]
        if any(sides):
            squares = squares + _squares(*sides)
    gap, one, other = squares.unbind()
    return (gap / torch.maximum(one, other).clamp_min(_TINY)).sqrt()


def explained_rounding(first: Sequence[Update], second: Sequence[Update], rows: Layout) -> float:
    """The relative error on these rows that a cast or a rescaling of one side explains, if the other is just that.

    Training moves both factors, and by no rule. A cast rounds each value, and a rescaling leaves A as it was.
    """
    allowed = 0.0
    for part in (rows.only([part]) for part in rows.parts):
        sides = [_on_part(updates, part) for updates in (first, second)]
        if not (sides[0] and sides[1]):
            continue
        for dtype in _NARROW:
            one, other = (lora.cast(dtype).in_torch() for lora in sides if lora)
            has_one_in_it = any(_is_held_in(lora, dtype) for lora in sides if lora)
            if has_one_in_it and _are_alike(one, other.to(one.a.device)):
                allowed = max(allowed, dtypes.EPSILON[dtype])
                break
        else:
            if float(_squares(*sides)[0].max()):
                return 0.0
    return allowed


def _is_held_in(lora: TorchLora, dtype: str) -> bool:
    narrow = lora.cast(dtype).in_torch()
    return bool(narrow.a.to(lora.a.dtype).equal(lora.a) and narrow.b.to(lora.b.dtype).equal(lora.b))


def _are_alike(one: TorchLora, other: TorchLora) -> bool:
    """Whether they have the same As and, unless their scales differ, the same Bs."""
    rank, experts = max(one.rank, other.rank), max(one.experts, other.experts)
    x, y = (_in_order(lora.expand(experts), rank) for lora in (one, other))
    return bool(x.a.equal(y.a) and (not math.isclose(x.scale, y.scale, rel_tol=1e-12) or x.b.equal(y.b)))


def _on_part(updates: Sequence[Update], part: Layout) -> TorchLora | None:
    return regroup(updates, part).in_torch() if any(update.layout.overlaps(part) for update in updates) else None


def _squares(one: TorchLora | None, other: TorchLora | None) -> torch.Tensor:
    """The squared norms of the difference, of one and of the other: `[3, experts]`, on the CPU."""
    if one is None or other is None:
        (lone,) = (lora.norms().cpu().square() for lora in (one, other) if lora)
        return torch.stack([lone, lone * (one is not None), lone * (other is not None)])
    other = other.to(one.a.device)
    experts = max(one.experts, other.experts)
    mantissa, exponent = math.frexp(other.scale / one.scale)
    ratio = math.ldexp(round(mantissa * 2**_SCALE_BITS), exponent - _SCALE_BITS)
    if ratio == 1 and torch.equal(one.a, other.a) and torch.equal(one.b, other.b):
        squared_norms = one.norms().cpu().square()
        return torch.stack([torch.zeros_like(squared_norms), squared_norms, squared_norms])
    rank, squares = max(one.rank, other.rank), []
    for start in range(0, experts, EXPERTS_AT_ONCE):
        some = range(start, min(start + EXPERTS_AT_ONCE, experts))
        x, y = (_in_order(lora.of(some).expand(len(some)), rank) for lora in (one, other))
        y = Lora(y.a, y.b * ratio, x.scale)
        # B A - B'A' = (B - B')A + B'(A - A'). What is equal cancels here, before anything is rounded.
        gap = Lora(torch.cat([x.a, x.a - y.a], 1), torch.cat([x.b - y.b, y.b], 2), x.scale)
        differs = (gap.a.any(2) & gap.b.any(1)).any(1)
        squares.append(torch.stack([gap.norms().square() + differs.double() * _TINY, x.norms() ** 2, y.norms() ** 2]))
    return torch.cat(squares, 1).cpu()


def _in_order(lora: TorchLora, rank: int) -> TorchLora:
    """In float64 and padded to `rank`, with its terms in an order and sign that depend on nothing but their As."""
    pad = torch.nn.functional.pad
    a, b = pad(lora.a.double(), (0, 0, 0, rank - lora.rank)), pad(lora.b.double(), (0, rank - lora.rank))
    keys = (a * torch.linspace(1, 2, a.shape[2], dtype=a.dtype, device=a.device)).sum(2)
    signs = torch.where(keys < 0, -1, 1) * (a.any(2) & b.any(1))  # zero for a term that has no effect
    order = (signs * (keys + signs)).argsort(dim=1, descending=True, stable=True)
    a, b = a * signs[:, :, None], b * signs[:, None, :]
    return Lora(a.take_along_dim(order[:, :, None], 1), b.take_along_dim(order[:, None, :], 2), lora.scale)


def squares_by_rank(lora: Lora, layout: Layout, modules: Sequence[Layout]) -> torch.Tensor:
    """`[module, expert, rank]`: the squared norm that each singular direction has in each module's rows, largest first.

    The directions are orthogonal, so what `truncate` loses of a module is the sum of those that it drops.

    >>> rows, lora = Layout.of(out=2), Lora(torch.eye(2)[None], torch.tensor([[[1.0, 0], [0, 3]]]), 1.0)
    >>> squares_by_rank(lora, rows, [rows]).tolist()
    [[[9.0, 1.0]]]
    """
    found = []
    for start in range(0, lora.experts, EXPERTS_AT_ONCE):
        some = lora.of(range(start, start + EXPERTS_AT_ONCE)).to(torch.float64)
        scaled = (
            some.b @ torch.linalg.qr(some.a.mT).R.mT * some.scale
        )  # the update, in an orthonormal basis of A's rows
        rows = (scaled @ torch.linalg.eigh(scaled.mT @ scaled).eigenvectors.flip(-1)).square()
        by_module = [
            sum(layout.view(rows, part).sum((1, 2)) for part in module.only(layout.parts).parts) for module in modules
        ]
        found.append(torch.stack(list(map(torch.as_tensor, by_module))).cpu())
    return torch.cat(found, 1)


def lost_at_each_rank(squares: torch.Tensor) -> torch.Tensor:
    """From such squares to the relative errors at ranks 1, 2 and so on."""
    dropped = torch.nn.functional.pad(squares.flip(-1).cumsum(-1).flip(-1), (0, 1))
    return (dropped[..., 1:] / dropped[..., :1]).nan_to_num(0).sqrt()
