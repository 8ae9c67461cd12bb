"""Which slice of a matrix a rank holds."""

from __future__ import annotations

from dataclasses import dataclass

from ..common.lazy import torch
from ..errors import LoraBridgeError
from .model import TensorGroup

ROWS, COLUMNS = -2, -1


@dataclass(frozen=True)
class LocalSlice:
    """Number `index` of `count` equal slices along `axis`. By default, the whole matrix."""

    axis: int = COLUMNS
    index: int = 0
    count: int = 1

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """This slice of the whole, as a view."""
        return whole.chunk(self.count, self.axis)[self.index]


def find_slice(name: str, local: torch.Tensor, whole: tuple[int, int], group: TensorGroup) -> LocalSlice:
    """Which slice this rank holds, by the shapes of its tensor and of the whole matrix."""
    is_plain = type(local.data) is torch.Tensor and not local.is_meta
    if not (is_plain and local.is_floating_point() and local.element_size() > 1):
        advice = "FSDP, FP8 and meta tensors are not supported."
        raise LoraBridgeError(f"{name} is no plain floating-point tensor", advice)
    rows, columns = local.shape[-2:]
    slices = {
        (rows * group.size, columns): LocalSlice(ROWS, *group),
        (rows, columns * group.size): LocalSlice(COLUMNS, *group),
        (rows, columns): LocalSlice(),
    }
    if whole not in slices:
        raise LoraBridgeError(
            f"{name} has shape {list(local.shape)}, which is no slice of {list(whole)} among {group.size} ranks",
            "Is this the model that the adapter and its config are for?",
        )
    return slices[whole]
