"""Output that is whole or absent: written beside its destination, synced, then renamed."""

from __future__ import annotations

import ctypes
import fcntl
import glob
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from ..base.errors import LoraBridgeError

# A folder may be replaced if it matches every pattern of one row.
_REPLACEABLE = (
    ("adapter_config.json", "adapter_model*"),
    ("config.json", "model*.safetensors"),
    ("latest_checkpointed_iteration.txt", "iter_*/run_config.yaml"),
)
_SYNC_SECONDS = 0.02
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged(destination: Path, force: bool, sources: Iterable[Path], keep: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield an empty folder that becomes `destination` if the body ends well.

    The destination may not overlap any of `sources`, nor hold any of `keep`.
    """
    destination = Path(os.path.realpath(destination.expanduser()))
    sources = [source.resolve() for source in sources]
    linked = [
        path for source in sources for name in ("*", "iter_*/*") for path in source.glob(name) if path.is_symlink()
    ]
    for path in (*sources, *(Path(os.path.realpath(path)) for path in (*keep, *linked))):
        if path.is_relative_to(destination) or (path in sources and destination.is_relative_to(path)):
            raise LoraBridgeError(f"{destination} overlaps the input {path}", "Choose a destination outside it.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    stem = destination.with_name(f".{destination.name}.lora-bridge")
    with _only_writer(Path(f"{stem}-lock"), destination) as locked:
        if locked:
            _clear_leftovers(stem, destination)
        _check_replaceable(destination, force)
        stage = Path(f"{stem}-new-{secrets.token_hex(4)}")
        try:
            stage.mkdir()
            with _syncing(stage):
                yield stage
            _check_replaceable(destination, force)
            _publish(stage, destination, Path(f"{stem}-old"))
            _sync(destination.parent)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _occupied(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def _check_replaceable(destination: Path, force: bool) -> None:
    if not _occupied(destination):
        return
    if not force:
        raise LoraBridgeError(f"{destination} already exists", "Choose another destination, or pass --force.")
    known = destination.is_dir() and any(all(any(destination.glob(name)) for name in row) for row in _REPLACEABLE)
    if not known:
        raise LoraBridgeError(f"{destination} is neither an adapter nor a model", "--force will not remove it.")
    folders = [path.name for path in destination.iterdir() if path.is_dir() and path.name != ".cache"]
    if folders and not (len(folders) == 1 and folders[0].startswith("iter_")):
        raise LoraBridgeError(
            f"{destination} holds more than an adapter or a model: the folder {folders[0]}",
            "--force will not remove it.",
        )


@contextmanager
def _only_writer(lock: Path, destination: Path) -> Iterator[bool]:
    """Yield whether the lock is held: some network file systems have none. It dies with its process."""
    busy = LoraBridgeError(f"another process is writing {destination}", "Wait for it, or choose another destination.")
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = os.path.samestat(os.fstat(file.fileno()), lock.stat())
            if not locked:  # its last holder removed this file between our open and our lock
                raise busy
        except (BlockingIOError, FileNotFoundError):
            raise busy from None
        except OSError:
            locked = False
        try:
            yield locked
        finally:
            lock.unlink(missing_ok=True)


def _clear_leftovers(stem: Path, destination: Path) -> None:
    old = Path(f"{stem}-old")
    if old.exists() and not destination.exists():  # a writer died between its two renames
        old.rename(destination)
    for leftover in (old, *stem.parent.glob(f"{glob.escape(stem.name)}-new-*")):
        shutil.rmtree(leftover, ignore_errors=True)


def _publish(stage: Path, destination: Path, old: Path) -> None:
    if not _occupied(destination):
        stage.rename(destination)
    elif not _exchange(stage, destination):
        try:
            destination.rename(old)
            stage.rename(destination)
        finally:
            if not destination.exists():
                old.rename(destination)
        shutil.rmtree(old)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0


@contextmanager
def _syncing(folder: Path) -> Iterator[None]:
    """Sync the folder while the body writes it, so that the disk is never idle, and once more at the end."""
    ended = threading.Event()

    def sync_all() -> None:
        for path in (*folder.rglob("*"), folder):
            _sync(path)

    def keep_syncing() -> None:
        while not ended.wait(_SYNC_SECONDS):
            with suppress(FileNotFoundError):  # a writer that starts again removes its files
                sync_all()

    with ThreadPoolExecutor(1) as pool:
        try:
            background = pool.submit(keep_syncing)
            yield
        finally:
            ended.set()
    background.result()  # the system reports a failed write only once
    sync_all()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(*([OSError] if path.is_dir() else [])):  # not every file system syncs folders
            os.fsync(descriptor)
        # What is on disk leaves the page cache, or that would grow with the output, at a trainer's expense.
        if sys.platform == "linux" and not path.is_dir():
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)
