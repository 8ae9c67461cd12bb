"""Finding files whose contents are the same, as when one rank's file was copied over another's."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .raw import SourceFile

_SAMPLE_BYTES = 2**12
_BLOCK_BYTES = 2**22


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
