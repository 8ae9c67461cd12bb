"""One writer at a time for a destination. A lock dies with its process."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...errors import LoraBridgeError


@contextmanager
def only_writer(destination: Path, lock_file: Path | None) -> Iterator[bool]:
    """Yield whether other writers are kept out: some network file systems have no locks.

    The folder itself is locked if it exists. `lock_file` stands in for a folder that is absent or will be swapped.
    """
    with ExitStack() as held:
        alone = False
        if lock_file:
            alone = _lock(held.enter_context(lock_file.open("a")).fileno(), lock_file, destination)
            held.callback(lock_file.unlink, missing_ok=True)
        if destination.is_dir():
            descriptor = os.open(destination, os.O_RDONLY)
            held.callback(os.close, descriptor)
            alone |= _lock(descriptor, destination, destination)
        yield alone


def _lock(descriptor: int, path: Path, destination: Path) -> bool:
    busy = LoraBridgeError(f"another process is writing {destination}", "Wait for it, or choose another destination.")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), path.stat()):  # its last holder replaced it after our open
            raise busy
    except (BlockingIOError, FileNotFoundError):
        raise busy from None
    except OSError:
        return False
    return True
