"""Finding the signs that the ranks' files are not all of one save: two that are the same, or one that is older."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from .hub import hub_id_of
from .raw import SourceFile

_SAMPLE_BYTES = 2**12
_BLOCK_BYTES = 2**22
_SECONDS_OF_A_SAVE = 600
_SLOWEST_COPY = 10**7  # bytes in a second


def find_stale(paths: Collection[Path]) -> tuple[Path, Path, float] | None:
    """The oldest file, the newest and the seconds between them, if that is longer than saving or copying them takes."""
    statuses = {path: path.stat() for path in paths if not _is_downloaded(path)}
    by_age = sorted(statuses, key=lambda path: statuses[path].st_mtime)
    if not by_age:
        return None
    seconds = statuses[by_age[-1]].st_mtime - statuses[by_age[0]].st_mtime
    most = _SECONDS_OF_A_SAVE + sum(status.st_size for status in statuses.values()) / _SLOWEST_COPY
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
