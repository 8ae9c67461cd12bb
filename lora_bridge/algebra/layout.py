"""Which part (q, k, v, gate, up...) each row of a matrix belongs to."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from ..common.arrays import Array, SomeArray


@dataclass(frozen=True)
class Layout:
    """Runs of rows, repeated. Megatron's QKV is `[q, k, v] × groups`; gpt-oss has `[gate, up] × width`.

    The rows of one part keep their order in every layout, so two layouts say all about a permutation.
    """

    runs: tuple[tuple[str, int], ...]
    repeats: int = 1

    @staticmethod
    def of(repeats: int = 1, /, **runs: int) -> Layout:
        """These runs, repeated. One of length 0 is left out."""
        present = tuple((part, length) for part, length in runs.items() if length)
        if len(present) == 1:  # one spelling for one order, so that equal layouts compare equal
            return Layout(((present[0][0], present[0][1] * repeats),))
        return Layout(present, repeats)

    @property
    def parts(self) -> tuple[str, ...]:
        """Their names, in order."""
        return tuple(part for part, _ in self.runs)

    @property
    def rows(self) -> int:
        """How many there are in all."""
        return self.repeats * sum(length for _, length in self.runs)

    def overlaps(self, other: Layout) -> bool:
        """Whether the two have a part in common."""
        return not set(self.parts).isdisjoint(other.parts)

    def only(self, parts: Container[str]) -> Layout:
        """The layout of these parts alone."""
        return Layout.of(self.repeats, **{part: length for part, length in self.runs if part in parts})

    def concatenated(self) -> Layout:
        """The layout in which each part is one run."""
        return Layout.of(**{part: length * self.repeats for part, length in self.runs})

    def interleaved(self, blocks: int) -> Layout:
        """The order in which equal blocks of rows each hold a slice of every part.

        >>> Layout.of(gate=4, up=4).interleaved(2)
        Layout(runs=(('gate', 2), ('up', 2)), repeats=2)
        """
        if any(length * self.repeats % blocks for _, length in self.runs):
            raise ValueError(f"{blocks} does not divide every part of {self}")
        return Layout.of(blocks, **{part: length * self.repeats // blocks for part, length in self.runs})

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many rows each part has."""
        return tuple(length * self.repeats for _, length in self.runs)

    def view(self, b: SomeArray, part: str) -> SomeArray:
        """The rows of one part of `b[experts, rows, r]`, as a view `[experts, repeats, run, r]`."""
        index = self.parts.index(part)
        start = sum(length for _, length in self.runs[:index])
        return b.reshape(len(b), self.repeats, self.rows // self.repeats, b.shape[2])[
            :, :, start : start + self.runs[index][1]
        ]

    def place(self, b: Array, other: Layout, rows: Array) -> None:
        """Copy into `b`, which has this layout, every part that it shares with `rows`, which has the other."""
        for part in set(self.parts) & set(other.parts):
            target = self.view(b, part)
            target[...] = other.view(rows, part).reshape(-1, *target.shape[1:])
