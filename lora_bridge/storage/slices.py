"""A tensor that ranks saved in slices: proving that they cover it and are of one save, and joining them.

Each kind of checkpoint only lists its slices.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..common import arrays, dtypes
from ..common.arrays import Array
from ..common.errors import FindingKind, LoraBridgeError
from .files import SourceFile, empty
from .hub import hub_id_of
from .tensors import Info

Box = tuple[slice, ...]
RESAVE = "Wait for the save to end, or copy every rank's files of this one step again."


class Slice(NamedTuple):
    """One rank's copy of a box of a tensor.

    Attributes:
        offsets: Where the box begins, on each axis.
        sizes: Its shape.
        file: The file that has it, for messages.
        fill: Given an array and a box within this one, reads that box into the array.
    """

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: Path
    fill: Callable[[Array, Box], None]


class SlicedTensor:
    """A whole tensor. Making it raises unless its slices are the cells of a grid, each there once or more.

    Attributes:
        grid: How many ways each axis is cut.
    """

    def __init__(
        self, name: str, info: Info, slices: Iterable[Slice], file_with: Callable[[tuple[int, ...]], Path] | None = None
    ) -> None:
        """`file_with` tells which file should have the slice at some offsets, if the files' names show that."""
        self._name, self._info = name, info
        self._replicas: dict[tuple[int, ...], list[Slice]] = {}
        filled = [one for one in slices if all(one.sizes)]  # with more ranks than rows, the last have nothing
        for one in filled:
            if not len(one.offsets) == len(one.sizes) == len(info.shape):
                raise self._misfit(one)
            self._replicas.setdefault(one.offsets, []).append(one)
        starts = [self._starts(filled, axis) for axis in range(len(info.shape))]
        gap = next((offsets for offsets in product(*starts) if offsets not in self._replicas), None)
        if gap is not None:
            raise self._missing(gap, file_with(gap) if file_with else None)
        self.grid = tuple(len(on_axis) or 1 for on_axis in starts)

    @property
    def is_replicated(self) -> bool:
        """Whether several ranks saved every slice. Reading compares them, and so finds a file from another save."""
        return all(len(replicas) > 1 for replicas in self._replicas.values())

    def read(self, leading: Sequence[range] = ()) -> Array:
        """A run of each of the first axes, and all of the others. It is in numpy if a factor may have its dtype."""
        dtype, shape = self._info
        wanted = [*leading, *map(range, shape[len(leading) :])]
        result = (arrays.new if dtype in dtypes.EPSILON else empty)([len(run) for run in wanted], dtype)
        for first, *others in self._replicas_in(wanted):
            ends = [
                (max(run.start, offset), min(run.stop, offset + size))
                for run, offset, size in zip(wanted, first.offsets, first.sizes, strict=True)
            ]
            if any(low >= high for low, high in ends):
                continue
            target = result[_box(ends, [run.start for run in wanted]) or ...]
            first.fill(target, _box(ends, first.offsets))
            for other in others:
                copy = arrays.new_like(target, target.shape)
                other.fill(copy, _box(ends, first.offsets))
                if not arrays.same_bits(copy, target):
                    problem = f"the replicas of {self._name} in {first.file} and {other.file.name} disagree"
                    advice = "One is from another save, or the ranks drifted apart in training."
                    raise LoraBridgeError(problem, advice, RESAVE, kind=FindingKind.SLICES)
        return result

    def _replicas_in(self, wanted: Sequence[range]) -> Iterator[list[Slice]]:
        """Those that may overlap. A tensor of all layers is read a layer at a time, and has slices for each."""
        for rows, replicas in self._by_first_axis.items():
            if not wanted or (rows.start < wanted[0].stop and wanted[0].start < rows.stop):
                yield from replicas

    @cached_property
    def _by_first_axis(self) -> dict[range, list[list[Slice]]]:
        found: dict[range, list[list[Slice]]] = {}
        for offsets, replicas in self._replicas.items():
            rows = range(offsets[0], offsets[0] + replicas[0].sizes[0]) if offsets else range(1)
            found.setdefault(rows, []).append(replicas)
        return found

    def _starts(self, slices: Sequence[Slice], axis: int) -> list[int]:
        """Where the grid's cells begin on this axis, those that no slice fills among them."""
        starts, end, size = [], 0, self._info.shape[axis]
        for (offset, length), one in sorted({(one.offsets[axis], one.sizes[axis]): one for one in slices}.items()):
            if offset < end or offset + length > size:
                raise self._misfit(one)
            starts += [end, offset] if offset > end else [offset]
            end = offset + length
        return [*starts, end] if end < size else starts

    def _misfit(self, one: Slice) -> LoraBridgeError:
        problem = (
            f"{one.file} has a slice of {self._name} of shape {list(one.sizes)} at {list(one.offsets)}, which does "
            f"not fit the others, or the whole of shape {list(self._info.shape)}"
        )
        return LoraBridgeError(problem, RESAVE, kind=FindingKind.SLICES)

    def _missing(self, offsets: tuple[int, ...], file: Path | None) -> LoraBridgeError:
        if file:
            return lacking_file(file, self._name)
        problem = f"no rank's file has the slice of {self._name} at {list(offsets)}, of {list(self._info.shape)} in all"
        return LoraBridgeError(problem, RESAVE, kind=FindingKind.MISSING_SLICE)


def lacking_file(file: Path, what: str) -> LoraBridgeError:
    """The error for a rank's file that is absent, or does not have its part of something."""
    problem = f"{file} lacks its part of {what}" if file.exists() else f"{file} is missing, with its part of {what}"
    return LoraBridgeError(problem, RESAVE, kind=FindingKind.MISSING_SLICE)


def _box(ends: Sequence[tuple[int, int]], origin: Sequence[int]) -> Box:
    return tuple(slice(low - start, high - start) for (low, high), start in zip(ends, origin, strict=True))


_SAMPLE_BYTES = 2**12
_BLOCK_BYTES = 2**22
_SECONDS_OF_A_SAVE = 600
_SLOWEST_COPY = 10**7  # bytes in a second


def find_stale(paths: Collection[Path]) -> tuple[Path, Path, float] | None:
    """The oldest file, the newest and the seconds between them, if that is longer than saving or copying them takes."""
    files = [SourceFile(path) for path in paths if not _is_downloaded(path)]
    times = {file.path: file.saved_at for file in files if file.saved_at is not None}
    by_age = sorted(times, key=times.__getitem__)
    if not by_age:
        return None
    seconds = times[by_age[-1]] - times[by_age[0]]
    most = _SECONDS_OF_A_SAVE + sum(file.size for file in files) / _SLOWEST_COPY
    return (by_age[0], by_age[-1], seconds) if seconds > most else None


def _is_downloaded(path: Path) -> bool:
    """In the Hub's cache, a file's time is that of its download."""
    return any(map(hub_id_of, path.absolute().parents))


def find_copies(starts: Mapping[SourceFile, int]) -> tuple[Path, Path] | None:
    """Two files that are equal from their `starts` on, and not all zeros there. Only likely ones are read whole."""
    likely: dict[tuple[int, bytes], list[SourceFile]] = defaultdict(list)
    for file, start in starts.items():
        offsets = (start + (file.size - start) * quarter // 4 for quarter in range(4))
        likely[file.size - start, b"".join(_read(file, offsets, _SAMPLE_BYTES))].append(file)
    seen: dict[bytes, SourceFile] = {}
    for file in (file for files in likely.values() if len(files) > 1 for file in files):
        digest, all_zeros = hashlib.blake2b(), True
        for block in _read(file, range(starts[file], file.size, _BLOCK_BYTES), _BLOCK_BYTES):
            digest.update(block)
            all_zeros = all_zeros and block.count(0) == len(block)
        if not all_zeros and (first := seen.setdefault(digest.digest(), file)) is not file:
            return first.path, file.path
    return None


def _read(file: SourceFile, offsets: Iterable[int], length: int) -> Iterator[bytearray]:
    return (file.bytes_at(offset, min(length, file.size - offset)) for offset in offsets)
