"""Putting a finished stage in the destination's place: by a swap of folders, or file by file where none can work."""

from __future__ import annotations

import ctypes
import errno
import glob
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from pathlib import Path

from .destination import HIDDEN, contents, is_occupied, is_writable

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Publisher(ABC):
    """Owns the hidden names of one destination, which all begin with `stem`."""

    lock_file: Path | None = None

    def __init__(self, destination: Path, stem: Path) -> None:
        self._destination, self._stem = destination, stem
        self._old = Path(f"{stem}-old")

    def new_stage(self) -> Path:
        """A name that no other writer has."""
        return Path(f"{self._stem}-new-{secrets.token_hex(4)}")

    def prepare(self, stage: Path) -> None:
        """Make the empty stage."""
        stage.mkdir()

    @abstractmethod
    def publish(self, stage: Path) -> None:
        """Give the destination the stage's files, and no others."""

    @abstractmethod
    def _restore(self) -> None:
        """Put back what an unfinished `publish` moved away."""

    def clear_leftovers(self) -> None:
        """Undo what a killed writer left."""
        self._restore()
        for leftover in (self._old, *self._stem.parent.glob(f"{glob.escape(self._stem.name)}-new-*")):
            shutil.rmtree(leftover, ignore_errors=True)


class Swap(Publisher):
    """The stage lies beside the destination, and takes its name in one step."""

    def __init__(self, destination: Path) -> None:
        super().__init__(destination, destination.with_name(f".{destination.name}{HIDDEN}"))
        self.lock_file = Path(f"{self._stem}-lock")

    def prepare(self, stage: Path) -> None:
        """Give the stage the owner, mode and access lists of the folder that it replaces, before it gets any file."""
        stage.mkdir()
        if self._destination.is_dir():
            owner, staged = self._destination.stat(), stage.stat()
            if (owner.st_uid, owner.st_gid) != (staged.st_uid, staged.st_gid):
                os.chown(stage, owner.st_uid, owner.st_gid)
            shutil.copystat(self._destination, stage)

    def publish(self, stage: Path) -> None:
        """Where the system cannot swap, by two renames."""
        if not self._destination.exists():
            stage.rename(self._destination)
        elif not _exchange(stage, self._destination):
            try:
                if is_occupied(self._destination):
                    self._destination.rename(self._old)
                stage.rename(self._destination)
            finally:
                self._restore()
            shutil.rmtree(self._old, ignore_errors=True)

    def _restore(self) -> None:
        if self._old.exists() and not self._destination.exists():
            self._old.rename(self._destination)


class FileByFile(Publisher):
    """The stage lies inside the destination. While files move, the folder has no config, so no reader takes it."""

    def __init__(self, destination: Path) -> None:
        super().__init__(destination, destination / HIDDEN)
        # While this exists, what the destination shows is old. While `_old` does, it is new.
        self._some_old = Path(f"{self._stem}-some-old")

    def publish(self, stage: Path) -> None:
        """A failure at any point puts the old files back."""
        try:
            self._some_old.mkdir()
            _move(contents(self._destination), self._some_old)
            self._some_old.rename(self._old)
            _move(contents(stage)[::-1], self._destination)
            self._old.rename(stage)  # the step that decides. The old files then go with the stage
        finally:
            self._restore()

    def _restore(self) -> None:
        if self._old.exists():
            discarded = self.new_stage()
            discarded.mkdir()
            _move(contents(self._destination), discarded)
            self._old.rename(self._some_old)
            shutil.rmtree(discarded)
        if self._some_old.exists():
            _move(contents(self._some_old)[::-1], self._destination)
            self._some_old.rmdir()


def publisher_for(destination: Path) -> Publisher:
    """A swap, unless it would fail, strand our own shell in a removed folder, or change the folder's owner."""
    if not destination.is_dir():
        return Swap(destination)
    status, user = destination.stat(), os.geteuid()
    ours = user == 0 or (status.st_uid == user and status.st_gid in (os.getegid(), *os.getgroups()))
    movable = ours and is_writable(destination.parent) and not _is_mount_point(destination)
    unfinished = any(destination.glob(f"{HIDDEN}*-old"))
    if movable and not unfinished and not os.path.samestat(status, os.stat(os.curdir)):
        return Swap(destination)
    return FileByFile(destination)


def _is_mount_point(folder: Path) -> bool:
    # A bind mount has its parent's device. But Linux refuses a move between mounts before it looks for the file.
    absent = f"{HIDDEN}-{secrets.token_hex(8)}"
    try:
        os.replace(folder / absent, folder.parent / absent)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return os.path.ismount(folder)


def _move(paths: list[Path], folder: Path) -> None:
    for path in paths:
        path.rename(folder / path.name)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0
