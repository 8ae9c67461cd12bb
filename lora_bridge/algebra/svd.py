"""The leading singular directions of a batch of matrices, by a randomised block Krylov method."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..common.lazy import torch

Bands = Callable[[], Iterable["torch.Tensor"]]  # runs of the rows of `[batch, rows, columns]`, in order, at each call

_SPARE_DIRECTIONS = 8
_LEAST_GAIN = 0.005  # of what is kept, or of what is lost if that is less. docs/extracting.md has the effect
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 10
_JITTER = 1e-4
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
    """Up to twice `rank` of them. `row_squares` is `[batch, rows]`, on the device that does the work.

    >>> matrix = torch.tensor([[[3.0, 0], [0, 4]]])
    >>> found = leading_directions(lambda: [matrix], matrix.square().sum(2), 2, rank=1, seed=0)
    >>> found.b.norm(dim=1).round().tolist()
    [[4.0, 3.0]]
    """
    (batch, rows), total = row_squares.shape, row_squares.sum(1)
    generator, step, most = torch.Generator().manual_seed(seed), rank + _SPARE_DIRECTIONS, min(rows, columns)
    step = most if most < _LEAST_ROUNDS * step else step  # then one round finds them all

    def noise(height: int) -> torch.Tensor:
        return torch.randn(height, step, generator=generator, device="cpu").to(row_squares.device)

    basis = _orthonormal(_transposed_times(bands, noise(rows).expand(batch, -1, -1)))
    image = latest = _times(bands, basis)
    kept = torch.zeros_like(total)
    while True:
        gram = (image.mT @ image).double()
        before, kept = kept, torch.linalg.eigvalsh(gram)[:, -rank:].sum(1)
        enough = _LEAST_GAIN * torch.minimum(kept, (total - kept).clamp_min(0)) + 1e-6 * total
        if basis.shape[2] + step > min(most, _MOST_ROUNDS * step) or (kept - before <= enough).all():
            break
        # A matrix of low rank has no more directions to give, and the jitter then keeps the new ones independent.
        new = torch.nn.functional.normalize(_transposed_times(bands, latest), dim=1, eps=1e-30)
        new += noise(columns) * (_JITTER / columns**0.5)
        for _ in range(2):  # once leaves the rounding of what was subtracted
            new = _orthonormal(new - basis @ (basis.mT @ new))
        latest = _times(bands, new)
        basis, image = torch.cat([basis, new], 2), torch.cat([image, latest], 2)
    rotation = torch.linalg.eigh(gram).eigenvectors.flip(2)[..., : 2 * rank].float()
    basis, image = basis @ rotation, image @ rotation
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


def _times(bands: Bands, factor: torch.Tensor) -> torch.Tensor:
    return torch.cat([band @ factor for band in bands()], 1)


def _transposed_times(bands: Bands, factor: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(sum(part.mT @ band for band, part in _beside(bands, factor))).mT


def _orthonormal(columns: torch.Tensor) -> torch.Tensor:
    basis: torch.Tensor = torch.linalg.qr(columns).Q
    return basis
