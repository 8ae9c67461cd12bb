"""Getting written files onto the disk."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..tasks import in_background

_SYNC_SECONDS = 0.02


@contextmanager
def kept_synced(folder: Path) -> Iterator[None]:
    """Sync the folder while the body writes it, so that the disk is never idle, and once more at the end."""
    ended = threading.Event()

    def sync_all() -> None:
        for path in (*folder.rglob("*"), folder):
            sync(path)

    def keep_syncing() -> None:
        while not ended.wait(_SYNC_SECONDS):
            with suppress(FileNotFoundError):  # a writer that starts again removes its files
                sync_all()

    with in_background(keep_syncing, ended):  # the system reports a failed write only once, so that must count
        yield
    sync_all()


def sync(path: Path) -> None:
    """Return once a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if path.is_dir():
            with suppress(OSError):  # not every file system syncs folders
                os.fsync(descriptor)
            return
        os.fsync(descriptor)
        # What is on disk leaves the page cache, or that would grow with the output, at a trainer's expense.
        if sys.platform == "linux":
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)
