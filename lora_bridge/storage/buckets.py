"""Places at fsspec's URLs, such as `s3://bucket/run`.

Readers find their way by local paths. So fetching a file only makes an empty stand-in for it, in a temporary mirror of
the storage, and a `SourceFile` reads a stand-in's bytes from the storage.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path, PosixPath, PurePath, PurePosixPath
from typing import Any, NamedTuple

from ..common.errors import FindingKind, LoraBridgeError, UsageError
from .places import URL, Place

HUB = "hf"
# The schemes that a file of the user's may send us to. Any other could make us ask a stranger's host.
BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", HUB)
_WITH_A_CONTAINER = ("abfs", "abfss")  # before the @
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "created")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "updated", "created")
_HUB_KINDS = ("datasets", "spaces", "buckets")

_mirror: tempfile.TemporaryDirectory[str] | None = None
_mirror_lock = threading.Lock()


class Url(NamedTuple):
    """A file or a folder in remote storage."""

    scheme: str
    key: PurePosixPath

    def __str__(self) -> str:
        return f"{self.scheme}://{'/' * (self.scheme == 'file')}{self.key}"

    def __truediv__(self, name: str | PurePath) -> Url:
        return Url(self.scheme, self.key / name)

    @property
    def is_root(self) -> bool:
        """Whether it is a bucket, a host or a repository."""
        depth = 2 + (self.key.parts[0] in _HUB_KINDS) if self.scheme == HUB else 1
        return len(self.key.parts) <= depth

    @property
    def is_on_hub(self) -> bool:
        """Whether it is in a model's repository."""
        return self.scheme == HUB and len(self.key.parts) > 1 and self.key.parts[0] not in _HUB_KINDS

    @property
    def in_repository(self) -> tuple[str, str | None, PurePosixPath]:
        """If so: that repository, the revision, and the folder within it."""
        name, _, revision = "/".join(self.key.parts[:2]).partition("@")
        return name, revision or None, PurePosixPath(*self.key.parts[2:])

    @property
    def file_system(self) -> Any:
        """fsspec's, which finds the credentials and retries by itself."""
        import fsspec

        try:
            fsspec.get_filesystem_class(self.scheme)
        except ImportError as error:
            advice = "Install lora-bridge with its extra `remote`, which has those for s3:// and gs://."
            raise UsageError(f"{self.scheme}:// needs a package that is not installed", advice, str(error)) from None
        except ValueError:
            raise UsageError(f"{self.scheme}:// is no kind of storage that fsspec knows") from None
        with self.explaining_failures():
            return fsspec.filesystem(self.scheme)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Name only the type of a library's error. Its text may have a key or a signed URL."""
        try:
            yield
        except LoraBridgeError:
            raise
        except PermissionError as error:
            advice = "Check the credentials that the storage's own tools use, and what they may do there."
            raise LoraBridgeError(f"access to {self} is denied", advice, kind=FindingKind.STORAGE) from error
        except Exception as error:  # the libraries' errors have no common base
            problem = f"the storage of {self} failed to answer as it should ({type(error).__name__})"
            advice = "Check the URL, the network and the credentials, and try again."
            raise LoraBridgeError(problem, advice, kind=FindingKind.STORAGE) from error

    def status(self) -> Status | None:
        """As it is now, or None if nothing is there."""
        file_system = self.file_system
        with self.explaining_failures():
            try:
                file_system.invalidate_cache(str(self))
                return Status.of(file_system.info(str(self)))
            except (FileNotFoundError, NotADirectoryError):
                return None


class Status(NamedTuple):
    """What a storage says of a file or a folder. `version` changes whenever a file is written."""

    is_dir: bool
    size: int
    version: str
    saved_at: float | None

    @staticmethod
    def of(info: Mapping[str, Any]) -> Status:
        """From fsspec's fields, which each storage names in its own way."""
        version, time = (next(filter(None, map(info.get, fields)), None) for fields in (_VERSION_FIELDS, _TIME_FIELDS))
        time = datetime.fromisoformat(time) if isinstance(time, str) else time
        seconds = time.timestamp() if isinstance(time, datetime) else time
        return Status(info["type"] == "directory", info.get("size") or 0, str(version), seconds)


def parse_url(name: str | os.PathLike[str]) -> Url | None:
    """None for a local path. A URL with a secret in it is refused, since messages and configs repeat it."""
    text = os.fspath(name)
    if not (match := URL.match(text)):
        return url_of(Path(text))
    scheme, key = match[1].lower(), PurePosixPath(text[match.end() :].lstrip("/"))
    if not is_plain_url(text):
        raise UsageError(
            f"the URL {scheme}://... has a user, a query or a chain in it, which may hold a password",
            "Give the plain URL, and set the credentials as for the storage's own tools.",
        )
    if not key.parts or os.pardir in key.parts:
        raise UsageError(f"{text} names no folder or file plainly", "Give the bucket and the path, with no `..`.")
    return Url(scheme, key)


def is_plain_url(url: str) -> bool:
    """Whether it has no place for a secret.

    >>> [is_plain_url(url) for url in ("s3://key:secret@bucket/run", "gs://bucket/run?token=1", "hf://a/b@main")]
    [False, False, True]
    """
    scheme, _, rest = url.partition(":")
    user, at, _ = rest.lstrip("/").partition("/")[0].rpartition("@")
    return not ("?" in url or "::" in url or (at and (":" in user or scheme not in _WITH_A_CONTAINER)))


class _StandIn(PosixPath):
    """A path in the mirror. Messages show it as the URL that it stands for."""

    def __format__(self, spec: str) -> str:
        return format(str(url_of(self) or self), spec)


def _mirror_folder() -> Path:
    global _mirror
    with _mirror_lock:
        _mirror = _mirror or tempfile.TemporaryDirectory(
            "", "lora-bridge-mirror-", os.path.realpath(tempfile.gettempdir())
        )
    return Path(_mirror.name)


def remove_mirror() -> None:
    """For a process that will end without Python's own cleaning up."""
    if _mirror:
        _mirror.cleanup()


def url_of(path: Path) -> Url | None:
    """What a path in the mirror stands for. None for any other path."""
    if _mirror is None or not path.is_relative_to(_mirror.name):
        return None
    scheme, *key = path.relative_to(_mirror.name).parts or ("",)
    return Url(scheme, PurePosixPath(*key)) if key else None


def full_name_of(path: Path) -> str:
    """The absolute path, or the URL that it stands for."""
    return str(url_of(path) or os.path.abspath(path))


_Listings = dict[Url, Mapping[str, Status] | None]  # None for a folder that may not be listed


class BucketPlace(Place):
    """The places that are reached from one another list each folder once, and so see one state of the storage."""

    is_remote = True

    def __init__(self, url: Url, listings: _Listings | None = None) -> None:
        super().__init__(url.key)
        self.url, self._listings = url, {} if listings is None else listings

    def __str__(self) -> str:
        return str(self.url)

    def __truediv__(self, name: str | PurePath) -> BucketPlace:
        return BucketPlace(self.url / name, self._listings)

    @property
    def parent(self) -> BucketPlace:
        """Nothing lies outside the bucket."""
        return self if self.url.is_root else BucketPlace(self.url._replace(key=self.url.key.parent), self._listings)

    @property
    def path(self) -> Path:
        """In the mirror."""
        return _StandIn(_mirror_folder(), self.url.scheme, self.url.key)

    def is_file(self) -> bool:
        """By its folder's listing."""
        return (status := self._status()) is not None and not status.is_dir

    def is_dir(self) -> bool:
        """A bucket has no empty folders."""
        return (status := self._status()) is not None and status.is_dir

    def names(self) -> list[str]:
        """A folder that may not be listed counts as empty."""
        return sorted(self._listing() or ())

    def fetch(self, files: Iterable[Place]) -> None:
        """Make their stand-ins."""
        for file in (file for file in files if file.is_file()):
            file.path.parent.mkdir(parents=True, exist_ok=True)
            file.path.open("a").close()

    def saved_at(self) -> float | None:
        """A folder has no time of its own, and takes that of its latest file."""
        if (status := self._status()) and not status.is_dir:
            return status.saved_at
        entries = [self / name for name in self.names()]
        files = [entry for entry in entries if entry.is_file()]
        return max(filter(None, (entry.saved_at() for entry in files or entries[:1])), default=None)

    def stamp(self) -> object:
        """All that its folder's listing says of it."""
        return self._status()

    def _status(self) -> Status | None:
        if not self.url.is_root and (siblings := self.parent._listing()) is not None:
            return siblings.get(self.name)
        if self._listing():
            return Status(True, 0, "", None)
        return None if self._listing() is None else self.url.status()

    def _listing(self) -> Mapping[str, Status] | None:
        if self.url not in self._listings:
            is_known = not self.url.is_root and self._listings.get(self.parent.url) is not None
            self._listings[self.url] = {} if is_known and not self.is_dir() else self._list()
        return self._listings[self.url]

    def _list(self) -> dict[str, Status] | None:
        file_system = self.url.file_system
        with self.url.explaining_failures():
            try:
                file_system.invalidate_cache(str(self))
                infos = file_system.ls(str(self), detail=True)
            except (FileNotFoundError, NotADirectoryError):
                infos = []
            except PermissionError:  # a key is often for one prefix, and not for the folders around it
                return None
            itself = file_system._strip_protocol(str(self)).strip("/")
            entries = {info["name"].strip("/"): Status.of(info) for info in infos}
        found = {path.rpartition("/")[2]: status for path, status in entries.items() if path != itself}
        for stand_in in self.path.iterdir() if self.path.is_dir() else ():
            if stand_in.name not in found and stand_in.is_dir():
                shutil.rmtree(stand_in, ignore_errors=True)
            elif stand_in.name not in found:
                stand_in.unlink(missing_ok=True)
        return {name: status for name, status in found.items() if name not in ("", os.curdir, os.pardir)}
