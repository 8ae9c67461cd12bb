"""Publishing to storage that cannot rename: a bucket, mounted or at a URL, and the Hub.

The result is made in a temporary folder here, and each file is then written once, from start to end.
"""

from __future__ import annotations

import os
import re
import secrets
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ...common.errors import DestinationError
from ..buckets import BucketPlace, Status, Url
from ..documents import read_bounded
from ..file_kinds import CARD, MERGE_RECORD, TENSOR_FILES, is_named
from ..places import files_under
from ..tasks import Task, run_all
from .destination import HIDDEN, KEY_FILES, WITHDRAWN_CONFIG, require_replaceable, users_files

_MOUNTS = Path("/proc/self/mounts")
_BUCKET_DRIVERS = re.compile("gcsfuse|mountpoint-s3|s3fs|goofys|geesefs|blobfuse|rclone")
_RECORDS = (MERGE_RECORD, "run_config.yaml")  # they list the files that are ours
_RECORD_BYTES = 2**24
_OF_ANY_REPOSITORY = (".gitattributes", CARD)


def is_mounted_bucket(path: Path) -> bool:
    """Whether it is on a FUSE file system that is known to be one, or that cannot rename."""
    mounts = [line.split() for line in _MOUNTS.read_text(errors="replace").splitlines()] if _MOUNTS.exists() else []
    drivers = {point.replace("\\040", " "): (kind, source) for source, point, kind, *_ in mounts}
    kind, source = next((drivers[str(one)] for one in (path, *path.parents) if str(one) in drivers), ("", ""))
    return kind.startswith("fuse") and (bool(_BUCKET_DRIVERS.search(f"{kind} {source}")) or not _renames(path))


def _renames(path: Path) -> bool:
    probe = next(filter(Path.is_dir, (path, *path.parents))) / f"{HIDDEN}-{secrets.token_hex(4)}"
    probe.mkdir()
    try:
        probe = probe.rename(f"{probe}-renamed")
    except OSError:
        return False
    finally:
        probe.rmdir()
    return True


class Upload:
    """Without its key files, no reader takes a folder. So the old ones go first, and the new ones come last.

    Attributes:
        has_card: The destination has a model card.
    """

    def __init__(self, url: Url, label: object, force: bool) -> None:
        """`label` is what messages call the destination."""
        self._url, self._label, self._force = url, label, force
        self._old: list[PurePosixPath] = []
        self.has_card = False

    def require_replaceable(self) -> None:
        """By the rules for a local folder, which are held against an outline of this one."""
        status, place = self._url.status(), BucketPlace(self._url)
        if status and not status.is_dir:
            raise DestinationError(f"{self._label} already exists, and is a file", "Choose another destination.")
        names = [name for name in place.names() if not self._comes_with_it(name)]
        is_a_result = any(
            is_named(name, (*KEY_FILES, *TENSOR_FILES, "*.gguf", "iter_0000001", MERGE_RECORD)) for name in names
        )
        with tempfile.TemporaryDirectory() as scratch:
            outline = Path(scratch)
            for file in place.files() if is_a_result else map(PurePosixPath, names):  # a whole bucket is not walked
                if not self._comes_with_it(str(file)):
                    (outline / file).parent.mkdir(parents=True, exist_ok=True)
                    is_record = file.name in _RECORDS and (place / file).is_file()
                    data = read_bounded((place / file).fetched(), _RECORD_BYTES) if is_record else b""
                    (outline / file).write_bytes(data)
            files = files_under(outline)
            if is_a_result and not set(KEY_FILES).intersection(names):  # a write was cut short
                (outline / WITHDRAWN_CONFIG).touch()
            require_replaceable(outline, self._force, self._label)
            self._old = sorted(set(files) - set(users_files(outline)))
        self.has_card = CARD in place.names()

    def _comes_with_it(self, name: str) -> bool:
        return False

    def withdraw(self) -> None:
        """Make what is there incomplete."""
        self._remove([file for file in self._old if _turn(file) > 1])

    def publish(self, stage: Path) -> None:
        """A failure leaves the destination as it was, or without its config."""
        files, written = files_under(stage), dict[PurePosixPath, Status | None]()

        def put(file: PurePosixPath) -> Task:
            url, file_system = self._url / file, self._url.file_system
            with url.explaining_failures():
                if not file_system.async_impl:  # those are buckets, which have no folders
                    file_system.makedirs(str(self._url / file.parent), exist_ok=True)
                file_system.put_file(os.fspath(stage / file), str(url))
            written[file] = url.status()
            yield 1

        self.withdraw()
        self._remove(self._old)
        for turn in range(4):
            if turn == 3 and any((self._url / file).status() != status for file, status in written.items()):
                raise DestinationError(f"another process is writing {self._label}", "Choose another destination.")
            run_all(put(file) for file in files if _turn(file) == turn)

    def _remove(self, files: Sequence[PurePosixPath]) -> None:
        for file in sorted(files, key=_turn, reverse=True):
            with (self._url / file).explaining_failures():
                self._url.file_system.rm_file(str(self._url / file))
            self._old.remove(file)


def _turn(file: PurePosixPath) -> int:
    """The records come first, so that what a killed writer leaves is known to be ours."""
    if str(file) in KEY_FILES:
        return 3
    return 2 if file.name == ".metadata" or file.suffix == ".gguf" else 0 if file.name in _RECORDS else 1


class Commit(Upload):
    """One commit to a model's repository on the Hub, which is made if need be."""

    def __init__(self, url: Url, force: bool, is_public: bool) -> None:
        super().__init__(url, url, force)
        self._is_public = is_public

    def _comes_with_it(self, name: str) -> bool:
        return name in _OF_ANY_REPOSITORY

    def withdraw(self) -> None:
        """A commit replaces all at once, and the repository keeps what was there."""

    def publish(self, stage: Path) -> None:
        """A repository that exists stays as private or as public as it is."""
        import huggingface_hub

        repository, revision, folder = self._url.in_repository
        files = files_under(stage)
        changes: list[Any] = [
            *(huggingface_hub.CommitOperationDelete(str(folder / file)) for file in self._old if file not in files),
            *(huggingface_hub.CommitOperationAdd(str(folder / file), stage / file) for file in files),
        ]
        with self._url.explaining_failures():
            api = huggingface_hub.HfApi()
            api.create_repo(repository, private=not self._is_public, exist_ok=True)
            api.create_commit(repository, changes, commit_message="Upload with lora-bridge", revision=revision)
