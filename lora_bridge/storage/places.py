"""A file or a folder, wherever it is. Finding an adapter needs no more of one than to list it and to fetch from it."""

from __future__ import annotations

import fnmatch
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import ClassVar

from ..common.errors import UsageError


class Place(ABC):
    """A file or a folder, which may not exist. `location` is its whole path within its storage."""

    is_remote: ClassVar[bool]

    def __init__(self, location: PurePath) -> None:
        self.location = location

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and other.location == self.location

    def __hash__(self) -> int:
        return hash(self.location)

    @abstractmethod
    def __truediv__(self, name: str | PurePath) -> Place: ...

    @property
    @abstractmethod
    def parent(self) -> Place:
        """The folder that it is in. A root is its own."""

    @property
    @abstractmethod
    def path(self) -> Path:
        """Where it is on this machine, once it has been fetched."""

    @abstractmethod
    def is_file(self) -> bool:
        """Whether it exists, and is no folder."""

    @abstractmethod
    def is_dir(self) -> bool:
        """Whether it is a folder."""

    @abstractmethod
    def names(self) -> list[str]:
        """Those of its entries, in order. There are none in a file."""

    @abstractmethod
    def fetch(self, files: Iterable[Place]) -> None:
        """Bring to this machine those of these files, of the same storage, that exist."""

    def saved_at(self) -> float | None:
        """When it was last written, if its storage keeps that."""
        return None

    def stamp(self) -> object:
        """Something that differs once this file has been written again."""
        return self.saved_at()

    def link_target(self) -> str | None:
        """The name that it leads to, if it is a link to anything but a file."""
        return None

    def is_listed_whole(self) -> bool:
        """False if its storage cannot be reached, and so only shows what has been fetched before."""
        return True

    @property
    def name(self) -> str:
        """The last part of its path."""
        return self.location.name

    @property
    def folder(self) -> Place:
        """Itself if it is a folder, and otherwise the one that it is in."""
        return self if self.is_dir() else self.parent

    def exists(self) -> bool:
        """Whether it is a file or a folder."""
        return self.is_dir() or self.is_file()

    def fetched(self) -> Path:
        """This file, on this machine."""
        self.fetch([self])
        return self.path

    def outwards(self, depth: int) -> list[Place]:
        """Itself, and up to this many of the folders around it."""
        return [self] if not depth or self.parent == self else [self, *self.parent.outwards(depth - 1)]

    def glob(self, *patterns: str) -> list[Place]:
        """What matches any of these relative paths. A `*` stays within a name, and `..` leads outwards."""
        found: list[Place] = []
        for pattern in patterns:
            first, _, rest = pattern.partition("/")
            matches = [self.parent] if first == ".." else [self / name for name in fnmatch.filter(self.names(), first)]
            found += [inner for match in matches for inner in match.glob(rest)] if rest else matches
        return found

    def files(self) -> Iterator[PurePosixPath]:
        """Those in it and in its folders, relative to it."""
        for name in self.names():
            inner = self / name
            yield from (name / file for file in inner.files()) if inner.is_dir() else [PurePosixPath(name)]

    def matching(self, pattern: re.Pattern[str]) -> dict[Place, re.Match[str]]:
        """The entries whose whole names match, in order."""
        return {self / name: match for name in self.names() if (match := pattern.fullmatch(name))}


class LocalPlace(Place):
    """A path on this machine. A folder that may not be read counts as empty."""

    is_remote = False

    def __init__(self, path: Path) -> None:
        super().__init__(PurePath(os.path.abspath(path)))
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def __truediv__(self, name: str | PurePath) -> Place:
        return LocalPlace(self._path / name)

    @property
    def parent(self) -> Place:
        """As the user spelled it, as far as their path goes."""
        return LocalPlace(Path(self.location.parent) if self._path.name in ("", os.pardir) else self._path.parent)

    @property
    def path(self) -> Path:
        """As the user spelled it."""
        return self._path

    def is_file(self) -> bool:
        """A pipe or a device counts too, so that its reader can say what is wrong with it."""
        return os.path.exists(self._path) and not self.is_dir()

    def is_dir(self) -> bool:
        """Links are followed."""
        return os.path.isdir(self._path)

    def names(self) -> list[str]:
        """Hidden ones among them."""
        try:
            return sorted(os.listdir(self._path))
        except OSError:
            return []

    def fetch(self, files: Iterable[Place]) -> None:
        """They are here already."""

    def saved_at(self) -> float:
        """In seconds."""
        return self._path.stat().st_mtime

    def stamp(self) -> object:
        """Its size and its time."""
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    def link_target(self) -> str | None:
        """It may lead nowhere."""
        return self._path.readlink().name if os.path.islink(self._path) and not self.is_file() else None


URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):(?=/|:\w+:/)")  # a Path has already made one slash of the two


def local_path(name: str | os.PathLike[str]) -> Path:
    """The path that a user means. A URL is refused, or it would become a folder called `s3:`."""
    if url := URL.match(os.fspath(name)):
        raise UsageError(  # the rest of it may hold a password
            f"{url[1]}://... is a URL, where a path on this machine is needed",
            "Give a local one, and copy from it or to it with the storage's own tool.",
        )
    return Path(os.path.expanduser(name))


def files_under(folder: Path) -> list[PurePosixPath]:
    """Relative to the folder, in order. A link to a folder counts as a file."""
    found = []
    for parent, folders, names in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [PurePosixPath(os.path.relpath(parent, folder), name) for name in (*names, *links)]
    return sorted(found)
