"""Output that is whole or absent: written to a hidden folder, synced, and only then put in its place."""

from __future__ import annotations

import fcntl
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...common.errors import DestinationError, LoraBridgeError, UsageError
from ...common.messages import option
from ..buckets import BucketPlace, Url, parse_url
from ..file_kinds import CARD, CONFIG_FILE, MODEL_CONFIG
from ..places import local_path
from ..tasks import in_background
from .destination import WITHDRAWN_CONFIG, refuse_overlap, require_replaceable, users_files
from .publishing import Publisher, publisher_for
from .uploading import Commit, Upload, is_mounted_bucket

_SYNC_SECONDS = 0.02


class Stage:
    """The hidden folder. It remembers the files that it made, so that one which goes missing is noticed.

    Attributes:
        folder: Where it is.
        has_card: The destination has a model card, which the user may have written. That one stays.
    """

    def __init__(self, folder: Path, has_card: bool = False) -> None:
        self.folder, self.has_card = folder, has_card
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
                raise DestinationError(
                    f"{path} was removed while it was written",
                    "The destination is as it was. Keep cleaning jobs out of that folder, and try again.",
                )


@dataclass(frozen=True)
class Destination:
    """Where a result goes.

    Attributes:
        name: Its folder as the user gave it, or its URL.
        url: By which it is written, unless it is a folder that can be renamed.
        is_public: For a repository on the Hub that is not there yet.
    """

    name: Path | str
    url: Url | None = None
    is_public: bool = False

    @staticmethod
    def of(given: str | os.PathLike[str], is_public: bool | None = None) -> Destination:
        """From a path or a URL."""
        url = parse_url(given)
        if is_public and not (url and url.is_on_hub):
            raise UsageError(f"{option('public')} is for a destination on the Hub, such as hf://owner/name")
        if url:
            return Destination(str(url), url, bool(is_public))
        path = local_path(given)
        real = Path(os.path.realpath(path))
        return Destination(path, Url("file", PurePosixPath(*real.parts[1:])) if is_mounted_bucket(real) else None)

    @property
    def is_on_hub(self) -> bool:
        """Whether it is in a model's repository."""
        return self.url is not None and self.url.is_on_hub

    @property
    def full_name(self) -> str:
        """How a config names it: by its absolute path, its hub id or its URL."""
        if self.url and self.url.is_on_hub and self.url.is_root:
            return str(self.url.key)
        return self.name if isinstance(self.name, str) else os.path.abspath(self.name)

    @property
    def local_folder(self) -> str:
        """For another tool's command line. Those read no URL, so this is then where a copy would be."""
        return self.full_name if isinstance(self.name, Path) else f"./{PurePosixPath(self.name).name}"

    @property
    def path(self) -> Path:
        """By which it is held against the sources' folders."""
        if isinstance(self.name, str) and self.url and self.url.scheme != "file":
            return BucketPlace(self.url).path
        return Path(os.path.realpath(Path("/", self.url.key) if self.url else self.name))


@contextmanager
def staged(
    destination: Destination, force: bool, sources: Iterable[Path], keep: Iterable[Path] = ()
) -> Iterator[Stage]:
    """Yield an empty stage, whose files become `destination` if the body ends well.

    The destination may not overlap any of `sources`, nor hold any of `keep`.
    """
    with _replacing(destination, force, sources, keep) as output:
        with output.being_written():
            yield output.stage
        output.finish()
        output.publish()


@contextmanager
def staged_with_base(
    adapter: Destination, base: Destination, force: bool, sources: Collection[Path], keep: Collection[Path]
) -> Iterator[tuple[Stage, Stage]]:
    """As `staged`, for an adapter and the base that it is for. The new base is never seen beside the old adapter."""
    with (
        _replacing(adapter, force, [*sources, base.path], keep) as of_adapter,
        _replacing(base, force, [*sources, *keep], ()) as of_base,
    ):
        with of_adapter.being_written(), of_base.being_written():
            yield of_adapter.stage, of_base.stage
        of_adapter.finish()
        of_base.finish()
        config, withdrawn = (adapter.path / name for name in (CONFIG_FILE, WITHDRAWN_CONFIG))
        new_config, in_base = (of_base.stage.folder / MODEL_CONFIG).stat(), base.path / MODEL_CONFIG
        try:
            of_adapter.withdraw()  # two folders cannot be replaced in one step, so no reader may take the old one
            of_base.publish()
            of_adapter.publish()
            if not adapter.url:
                withdrawn.unlink(missing_ok=True)
        except BaseException:
            is_base_old = not base.url and in_base.exists() and not os.path.samestat(in_base.stat(), new_config)
            if withdrawn.exists() and not config.exists() and is_base_old:
                withdrawn.rename(config)
            raise


@dataclass(frozen=True)
class _LocalOutput:
    """A destination that is locked, and its stage."""

    destination: Path
    force: bool
    stage: Stage
    publisher: Publisher

    @contextmanager
    def being_written(self) -> Iterator[None]:
        """Keep the stage synced."""
        with kept_synced(self.stage.folder):
            try:
                yield
            except (OSError, LoraBridgeError):
                self.stage.require_whole()  # the better explanation, if it applies
                raise

    def withdraw(self) -> None:
        """Hide the old adapter's config."""
        if (self.destination / CONFIG_FILE).exists():
            (self.destination / CONFIG_FILE).rename(self.destination / WITHDRAWN_CONFIG)
            sync(self.destination)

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


@dataclass(frozen=True)
class _RemoteOutput:
    """A stage on this machine, and what sends it."""

    stage: Stage
    upload: Upload

    def being_written(self) -> AbstractContextManager[None]:
        """The stage need not outlast a crash."""
        return nullcontext()

    def withdraw(self) -> None:
        """Remove the old adapter's config."""
        self.upload.withdraw()

    def finish(self) -> None:
        """Check again what may have changed during the work."""
        self.stage.require_whole()
        self.upload.require_replaceable()

    def publish(self) -> None:
        """Send the stage."""
        self.upload.publish(self.stage.folder)


def require_free(destination: Destination, force: bool, sources: Iterable[Path]) -> None:
    """Raise what staging would, before the long work that comes first."""
    with _replacing(destination, force, sources, ()):
        pass


def _replacing(
    destination: Destination, force: bool, sources: Iterable[Path], keep: Iterable[Path]
) -> AbstractContextManager[_LocalOutput | _RemoteOutput]:
    refuse_overlap(destination.path, sources, keep)
    if destination.url is None:
        return _replacing_folder(destination.path, force)
    if destination.is_on_hub:
        return _uploading(Commit(destination.url, force, destination.is_public))
    return _uploading(Upload(destination.url, destination.name, force))


@contextmanager
def _uploading(upload: Upload) -> Iterator[_RemoteOutput]:
    upload.require_replaceable()
    with tempfile.TemporaryDirectory(prefix="lora-bridge-stage-") as folder:
        yield _RemoteOutput(Stage(Path(folder), upload.has_card), upload)


@contextmanager
def _replacing_folder(destination: Path, force: bool) -> Iterator[_LocalOutput]:
    destination.parent.mkdir(parents=True, exist_ok=True)
    publisher = publisher_for(destination)
    with only_writer(destination, publisher.lock_file) as alone:
        if alone:
            publisher.clear_leftovers()
        require_replaceable(destination, force)
        stage = Stage(publisher.new_stage(), os.path.lexists(destination / CARD))
        try:
            publisher.prepare(stage.folder)
            yield _LocalOutput(destination, force, stage, publisher)
        finally:
            shutil.rmtree(stage.folder, ignore_errors=True)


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
    busy = DestinationError(f"another process is writing {destination}", "Wait for it, or choose another destination.")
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
