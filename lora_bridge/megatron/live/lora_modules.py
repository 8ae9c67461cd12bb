"""The LoRA modules on this rank, in one form for every trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...adapter.permutations import Permutation
from ...algebra.layout import Layout
from ...architectures.site import Role, Site
from ...common.errors import LiveModelError
from ...common.lazy import torch
from ...conversion.options import ExpertFc2
from ..modules import Fault
from .model import LocalModel, LocalSlice, TensorGroup, find_slice


@dataclass(frozen=True)
class LoraSignature:
    """What a LoRA module computes. It is the same on every rank that has a share of it.

    Attributes:
        site: What it adapts.
        layout: The rows of its B, over all ranks.
        rows: How many those are, with any padding of the vocabulary.
        rank: The rank of its factors.
        scale: What their product is multiplied by.
        fc2_fault_ranks: If it follows Bridge's fault in the second linear, the size of the group that causes that.
        permutation: How the rows of its B differ from `layout`, if they do.
        fault: Why it computes no LoRA, if it does not.
    """

    site: Site
    layout: Layout
    rows: int
    rank: int
    scale: float
    fc2_fault_ranks: int | None = None
    permutation: Permutation | None = None
    fault: Fault | None = None

    def as_held(self, b: torch.Tensor) -> torch.Tensor:
        """A whole B in `layout`, with its rows as the module has them."""
        if self.permutation:
            return self.permutation.apply(self.site, b)
        return torch.nn.functional.pad(b, (0, 0, 0, self.rows - self.layout.rows))

    def in_layout(self, b: torch.Tensor) -> torch.Tensor:
        """The inverse of `as_held`."""
        return self.permutation.undo(self.site, b) if self.permutation else b[:, : self.layout.rows]


@dataclass(frozen=True)
class LocalFactor:
    """This rank's A or B.

    Attributes:
        values: A view of the parameter, `[experts, rows, columns]`.
        slice: Which slice of each expert's matrix that is.
        shared: All the site's experts have this one, on every rank.
    """

    values: torch.Tensor
    slice: LocalSlice
    shared: bool


@dataclass(frozen=True)
class LoraModule:
    """This rank's share of a LoRA module. `experts` has global numbers, or is `range(1)`."""

    name: str
    signature: LoraSignature
    experts: range
    a: LocalFactor
    b: LocalFactor

    @property
    def shares_a_factor(self) -> bool:
        """Whether all the site's experts have one A or one B."""
        return self.a.shared or self.b.shared


class LiveLora(NamedTuple):
    """One trainer's kind of LoRA module.

    Attributes:
        is_lora: Whether a module is of this kind, wherever in the model it is.
        find: Yields each such module whose place is known, with the factors that it has on this rank.
    """

    is_lora: Callable[[Any], bool]
    find: Callable[[LocalModel, ExpertFc2 | None], Iterable[tuple[Any, Iterable[LoraModule]]]]


def find_lora_modules(
    model: LocalModel, kinds: Iterable[LiveLora], expert_fc2: ExpertFc2 | None
) -> tuple[list[LoraModule], list[str]]:
    """Those whose places are known, and the names of any others."""
    found, unknown = list[LoraModule](), list[str]()
    for kind in kinds:
        names = {id(module): name for _, name, module in model.modules if kind.is_lora(module)}
        for module, loras in kind.find(model, expert_fc2) if names else ():
            found += loras
            names.pop(id(module), None)
        unknown += names.values()
    return found, unknown


def padded_rows(site: Site, layout: Layout, b: torch.Tensor, group: TensorGroup) -> int:
    """How many rows a B has over all ranks. The head's vocabulary may be padded."""
    return max(layout.rows, b.shape[-2] * group.size) if site.role is Role.HEAD else layout.rows


def checked_module(
    name: str,
    signature: LoraSignature,
    experts: range,
    factors: tuple[torch.Tensor, torch.Tensor],
    group: TensorGroup,
    grouped: bool,
) -> LoraModule:
    """In a `grouped` module, a factor with no axis of experts serves them all."""
    site = signature.site

    def factor(values: torch.Tensor, whole: tuple[int, int]) -> LocalFactor:
        local = find_slice(name, values, whole, group)
        return (
            LocalFactor(values[None], local, shared=grouped)
            if values.ndim == 2
            else LocalFactor(values, local, shared=False)
        )

    a, b = factor(factors[0], (signature.rank, site.inputs)), factor(factors[1], (signature.rows, signature.rank))
    if experts.stop > site.batch or any(not factor.shared and len(factor.values) != len(experts) for factor in (a, b)):
        raise LiveModelError(f"{name} does not hold experts {experts.start} to {experts.stop - 1} of {site.batch}")
    return LoraModule(name, signature, experts, a, b)
