"""Output that is whole or absent: written to a hidden folder, synced, and only then put in its place."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import LoraBridgeError
from . import destination as checks
from .locking import only_writer
from .publishing import publisher_for
from .syncing import kept_synced, sync


class Stage:
    """The hidden folder. It remembers the files that it made, so that one which goes missing is noticed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: list[Path] = []

    def create(self, name: str, data: bytes = b"") -> Path:
        """Start a file. Later writes must open it without creating it."""
        path = self.folder / name
        if path.parent != self.folder:
            path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        self._files.append(path)
        return path

    def clear(self) -> None:
        """Remove what was written so far."""
        while self._files:
            self._files.pop().unlink()

    def require_whole(self) -> None:
        """Raise if another program has removed a file."""
        for path in self._files:
            if not path.exists():
                raise LoraBridgeError(
                    f"{path} was removed while it was written",
                    "The destination is as it was. Keep cleaning jobs out of that folder, and try again.",
                )


@contextmanager
def staged(destination: Path, force: bool, sources: Iterable[Path], keep: Iterable[Path] = ()) -> Iterator[Stage]:
    """Yield an empty stage, whose files become `destination` if the body ends well.

    The destination may not overlap any of `sources`, nor hold any of `keep`.
    """
    destination = Path(os.path.realpath(destination))
    checks.refuse_overlap(destination, sources, keep)
    destination.parent.mkdir(parents=True, exist_ok=True)
    publisher = publisher_for(destination)
    with only_writer(destination, publisher.lock_file) as alone:
        if alone:
            publisher.clear_leftovers()
        checks.require_replaceable(destination, force)
        stage = Stage(publisher.new_stage())
        try:
            publisher.prepare(stage.folder)
            with kept_synced(stage.folder):
                try:
                    yield stage
                except (OSError, LoraBridgeError):
                    stage.require_whole()  # the better explanation, if it applies
                    raise
            stage.require_whole()
            checks.require_replaceable(destination, force)
            publisher.publish(stage.folder)
            sync(stage.folder.parent)
        finally:
            shutil.rmtree(stage.folder, ignore_errors=True)
