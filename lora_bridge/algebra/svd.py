"""The leading singular directions of a batch of matrices, by randomised subspace iteration."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..common.lazy import torch

Bands = Callable[[], Iterable["torch.Tensor"]]  # runs of the rows of `[batch, rows, columns]`, in order, at each call

_SPARE_DIRECTIONS = 8
_LEAST_GAIN = 0.003  # of what is kept, or of what is lost if that is less. docs/extracting.md has the effect
_MOST_ROUNDS = 12
_CANCELLING = 1e-3  # below this share, a difference of two float32 norms is mostly rounding


class Directions(NamedTuple):
    """`b @ a` is each matrix within its leading directions, of which the first is the largest.

    Attributes:
        a: `[batch, directions, columns]`, with orthonormal rows.
        b: `[batch, rows, directions]`.
        rest: `[batch, rows]`: the squared norm of what they leave of each row.
    """

    a: torch.Tensor
    b: torch.Tensor
    rest: torch.Tensor


def leading_directions(bands: Bands, row_squares: torch.Tensor, columns: int, rank: int, seed: int) -> Directions:
    """About twice `rank` of them. `row_squares` is `[batch, rows]`, on the device that does the work.

    >>> matrix = torch.tensor([[[3.0, 0], [0, 4]]])
    >>> found = leading_directions(lambda: [matrix], matrix.square().sum(2), 2, rank=1, seed=0)
    >>> found.b.norm(dim=1).round().tolist()
    [[4.0, 3.0]]
    """
    (batch, rows), total = row_squares.shape, row_squares.sum(1)
    count = min(2 * rank + _SPARE_DIRECTIONS, rows, columns)
    start = torch.randn(rows, count, generator=torch.Generator().manual_seed(seed), device="cpu")
    basis = _orthonormal(_transposed_times(bands, start.to(row_squares.device).expand(batch, -1, -1)))
    kept = torch.zeros_like(total)
    for number in range(_MOST_ROUNDS):
        image = torch.cat([band @ basis for band in bands()], 1)
        squares, rotation = (found.flip(-1) for found in torch.linalg.eigh((image.mT @ image).double()))
        basis, image = basis @ rotation.float(), image @ rotation.float()
        before, kept = kept, squares[:, :rank].sum(1)
        enough = _LEAST_GAIN * torch.minimum(kept, (total - kept).clamp_min(0)) + 1e-6 * total
        if count == min(rows, columns) or number + 1 == _MOST_ROUNDS or (kept - before <= enough).all():
            break
        # Shifting the spectrum widens its gaps, which a fine-tune's has few of.
        shift = squares[:, -1].clamp_min(0).float()[:, None, None] / 2
        basis = _orthonormal(_transposed_times(bands, image) - shift * basis)
    rest = (row_squares - image.double().square().sum(2)).clamp_min(0)
    if (rest.sum(1) < _CANCELLING * total).any():
        rest = torch.cat([squares_by_row(band - part @ basis.mT) for band, part in _beside(bands, image)], 1)
    return Directions(basis.mT, image, rest)


def squares_by_row(matrices: torch.Tensor) -> torch.Tensor:
    """The squared norm of each row, in float64."""
    norms: torch.Tensor = torch.linalg.vector_norm(matrices, dim=-1)
    return norms.double().square()


def _beside(bands: Bands, factor: torch.Tensor) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """Each band, with the same rows of the factor."""
    start = 0
    for band in bands():
        yield band, factor[:, start : start + band.shape[1]]
        start += band.shape[1]


def _transposed_times(bands: Bands, factor: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(sum(part.mT @ band for band, part in _beside(bands, factor))).mT


def _orthonormal(columns: torch.Tensor) -> torch.Tensor:
    basis: torch.Tensor = torch.linalg.qr(columns).Q
    return basis
