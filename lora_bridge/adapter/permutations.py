"""Orders in which tools hold a B's rows, and which no `Layout` expresses. Markers name them, so none may change."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from einops import rearrange

from ..algebra.layout import Layout
from ..architectures.site import Role, Site
from ..common.arrays import SomeArray
from ..common.lazy import numpy


@dataclass(frozen=True)
class Permutation:
    """An order of rows, and so its inverse too.

    Attributes:
        touches: Whether it moves these rows of a site.
        order: Given the site and a count of rows: for each row as the tool holds it, its number in the layout.
    """

    touches: Callable[[Site, Layout], bool]
    order: Callable[[Site, int], Any]

    def apply(self, site: Site, b: SomeArray) -> SomeArray:
        """B, as the tool holds it."""
        return b[:, self.order(site, b.shape[1])]

    def undo(self, site: Site, b: SomeArray) -> SomeArray:
        """The inverse of `apply`."""
        return b[:, self.order(site, b.shape[1]).argsort()]


def _is_rotated(site: Site, rows: Layout) -> bool:
    return site.role is Role.QKV and rows.parts in (("q",), ("k",))


def _rotary_halves(site: Site, rows: int) -> Any:
    head_size = site.outputs.only(["k"]).rows // site.groups
    return rearrange(numpy.arange(rows), "(head pair two) -> (head two pair)", pair=head_size // 2, two=2)


def _rotary_pairs(site: Site, rows: int) -> Any:
    return _rotary_halves(site, rows).argsort()


def has_gated_experts(site: Site, rows: Layout | None = None) -> bool:
    """Whether these are experts' gate and up."""
    return site.role is Role.EXPERTS_IN and "gate" in site.outputs.parts


def _swapped_quarters(site: Site, rows: int) -> Any:
    gate, up = numpy.arange(rows).reshape(2, -1)
    half = (len(gate) + 1) // 2
    return numpy.concatenate([gate[:half], up[:half], gate[half:], up[half:]]).argsort()


# In each head of q and k, the first row of every pair that rotates together is in the first half.
ROTARY_HALVES = Permutation(_is_rotated, _rotary_halves)
# The other way round: the two rows of every such pair are next to each other.
ROTARY_PAIRS = Permutation(_is_rotated, _rotary_pairs)
# What comes out in order when a loader swaps the middle quarters of the experts' gate and up rows.
SWAPPED_QUARTERS = Permutation(has_gated_experts, _swapped_quarters)
