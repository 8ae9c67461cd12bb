"""Output that is whole or absent: written to a hidden folder, synced, and only then put in its place."""

from __future__ import annotations

import fcntl
import os
import shutil
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...common.errors import LoraBridgeError
from ..file_kinds import MODEL_CONFIG
from ..tasks import in_background
from .destination import WITHDRAWN_CONFIG, refuse_overlap, require_replaceable, users_files
from .publishing import Publisher, publisher_for

_SYNC_SECONDS = 0.02


class Stage:
    """The hidden folder. It remembers the files that it made, so that one which goes missing is noticed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: list[Path] = []

    def create(self, name: str, data: bytes = b"") -> Path:
        """Start a file. Later writes must open it without creating it."""
        path = self.folder / name
        self._make_folders_for(path)
        path.write_bytes(data)
        self._files.append(path)
        return path

    def keep(self, folder: Path, name: PurePosixPath) -> None:
        """Link to a file of the folder that this one will replace, unless it has one of that name itself."""
        if not os.path.lexists(self.folder / name):
            self._make_folders_for(self.folder / name)
            os.link(folder / name, self.folder / name, follow_symlinks=False)

    def _make_folders_for(self, path: Path) -> None:
        """Never the stage's own: that would hide that it was removed."""
        for parent in reversed(path.relative_to(self.folder).parents[:-1]):
            (self.folder / parent).mkdir(exist_ok=True)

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
    with _replacing(destination, force, sources, keep) as output:
        with _being_written(output.stage):
            yield output.stage
        output.finish()
        output.publish()


@contextmanager
def staged_with_base(
    adapter: Path, base: Path, force: bool, sources: Collection[Path], keep: Collection[Path]
) -> Iterator[tuple[Stage, Stage]]:
    """As `staged`, for an adapter and the base that it is for. The new base is never seen beside the old adapter."""
    with (
        _replacing(adapter, force, [*sources, base], keep) as of_adapter,
        _replacing(base, force, [*sources, *keep], ()) as of_base,
    ):
        with _being_written(of_adapter.stage), _being_written(of_base.stage):
            yield of_adapter.stage, of_base.stage
        of_adapter.finish()
        of_base.finish()
        config, withdrawn = (of_adapter.destination / name for name in ("adapter_config.json", WITHDRAWN_CONFIG))
        new_config = (of_base.stage.folder / MODEL_CONFIG).stat()
        try:
            if config.exists():  # two folders cannot be replaced in one step, so no reader may take the old one
                config.rename(withdrawn)
                sync(of_adapter.destination)
            of_base.publish()
            of_adapter.publish()
            withdrawn.unlink(missing_ok=True)
        except BaseException:
            in_base = of_base.destination / MODEL_CONFIG
            is_base_old = in_base.exists() and not os.path.samestat(in_base.stat(), new_config)
            if withdrawn.exists() and not config.exists() and is_base_old:
                withdrawn.rename(config)
            raise


@dataclass(frozen=True)
class _Output:
    """A destination that is locked, and its stage."""

    destination: Path
    force: bool
    stage: Stage
    publisher: Publisher

    def finish(self) -> None:
        """Check again what may have changed during the work, and take over the user's own files."""
        self.stage.require_whole()
        require_replaceable(self.destination, self.force)
        for name in users_files(self.destination):
            self.stage.keep(self.destination, name)

    def publish(self) -> None:
        """Put the stage in the destination's place."""
        self.publisher.publish(self.stage.folder)
        sync(self.stage.folder.parent)


@contextmanager
def _replacing(destination: Path, force: bool, sources: Iterable[Path], keep: Iterable[Path]) -> Iterator[_Output]:
    destination = Path(os.path.realpath(destination))
    refuse_overlap(destination, sources, keep)
    destination.parent.mkdir(parents=True, exist_ok=True)
    publisher = publisher_for(destination)
    with only_writer(destination, publisher.lock_file) as alone:
        if alone:
            publisher.clear_leftovers()
        require_replaceable(destination, force)
        stage = Stage(publisher.new_stage())
        try:
            publisher.prepare(stage.folder)
            yield _Output(destination, force, stage, publisher)
        finally:
            shutil.rmtree(stage.folder, ignore_errors=True)


@contextmanager
def _being_written(stage: Stage) -> Iterator[None]:
    with kept_synced(stage.folder):
        try:
            yield
        except (OSError, LoraBridgeError):
            stage.require_whole()  # the better explanation, if it applies
            raise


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
