"""The versions that are pushed, and the folder through which they reach a server that takes no upload.

    step-40-20260314-092653-1f0c/
        vllm/  sglang/     an export for each kind of server
        needed-by-3b9e…    an empty file for each server and name that may read them
        source             a hash of where the adapter came from
        known-of-71c2…     what pushes have learnt of one server, which holds while it has this version

vLLM's prefix cache may be keyed by an adapter's path, so no path is used twice. Both servers read a folder again after
they have evicted its adapter, so a version stays until no server needs it. Nothing else in the folder is touched.
An upload has a path of the same build, which names no file: lora-bridge:SOURCE/VERSION/ANYTHING.
"""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from ..adapter.adapter import Adapter
from ..common.errors import LoraBridgeError, ServerError
from ..conversion.steps import STEP_DEPTH, step_number
from ..storage.buckets import full_name_of
from ..storage.places import local_path
from ..storage.staging import only_writer

_NEEDED_BY, _SOURCE = "needed-by-", "source"
UPLOADED = "lora-bridge:"  # how an upload's path begins
VERSION = re.compile(r"(?:step-\d+-)?\d{8}-\d{6}-[0-9a-f]{4}")
STEP_PLACEHOLDER, VERSION_PLACEHOLDER = "{step}", "{version}"


def through_folder(given: str | os.PathLike[str] | None) -> Path:
    """The one given, or else one in this user's cache, which a server on this machine can read."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.abspath(local_path(Path(cache, "lora_bridge", "pushed") if given is None else given)))


def new_version(step: int | None) -> str:
    """A name with the step, if that is known, and the time in UTC."""
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    return name if step is None else f"step-{step}-{name}"


def is_pushed(folder: str) -> bool:
    """Whether an adapter's folder is an export in one of our versions."""
    return bool(VERSION.fullmatch(Path(folder).parent.name))


def version_in(folder: str) -> str:
    """The version that an export belongs to. Any other folder stands for itself."""
    return Path(folder).parent.name if is_pushed(folder) else folder


def is_from(folder: str, source: str) -> bool:
    """Whether an adapter's folder is one that we have pushed from this source."""
    if folder.startswith(UPLOADED):
        return folder.startswith(f"{UPLOADED}{digest(source)}/")
    return is_pushed(folder) and _read(Path(folder).parent / _SOURCE) == digest(source).encode()


class Known(msgspec.Struct):
    """What pushes have learnt of a server since it started.

    Attributes:
        applies: The kinds of module that have had an effect there.
        names: Those under which we have loaded an adapter, if it caches prompts by name.
    """

    applies: set[str] = set()
    names: set[str] = set()


def _known_file(url: str) -> str:
    return f"known-of-{digest(server_identity(url))}"


def server_identity(url: str) -> str:
    """Machines that share a folder each have a localhost of their own."""
    host = urlsplit(url).hostname or ""
    is_local = host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")
    return f"{url} on {socket.gethostname()}" if is_local else url


def digest(text: str) -> str:
    """A short stand-in for a path or a URL, which tells nothing of it."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:  # another user's, or from before these files were kept
        return b""


class Ledger(ABC):
    """What one name on one server has been given. Only a shared folder has anything to lock, claim or release."""

    @abstractmethod
    def path_of(self, version: str, source: str) -> Path:
        """Under which the exports of this version lie."""

    @abstractmethod
    def known(self, adapters: Mapping[str, str]) -> Known:
        """From the versions that the server has. A restart unloads them all, and so nothing is known of it."""

    @abstractmethod
    def record(self, version: str, source: str, known: Known) -> None:
        """Keep with a version what the next push must know."""

    @abstractmethod
    def pushed_among(self, adapters: Mapping[str, str]) -> list[str]:
        """The names of those that were pushed this way, from the oldest to the newest."""

    def locked(self) -> AbstractContextManager[None]:
        """Keep other pushes to this name away."""
        return nullcontext()

    def add(self, version: str) -> None:  # noqa: B027
        """Claim a version."""

    def release(self, version: str) -> None:  # noqa: B027
        """Give up a version."""

    def keep_only(self, versions: Collection[str], and_newest: int = 0) -> None:  # noqa: B027
        """Release all the others."""


class Claims(Ledger):
    """The versions in a shared folder that a name needs. They outlast the process, so that a later push clears them."""

    def __init__(self, through: Path, url: str, name: str) -> None:
        self._through, self._url, self._holder = through, url, f"{name} at {url}"
        self._file = _NEEDED_BY + digest(f"{name} at {server_identity(url)}")

    def path_of(self, version: str, source: str) -> Path:
        """The version's folder."""
        return self._through / version

    def known(self, adapters: Mapping[str, str]) -> Known:
        """From the files beside the exports that the server has."""
        known = Known()
        for folder in filter(is_pushed, adapters.values()):
            with suppress(msgspec.DecodeError):
                recorded = msgspec.json.decode(_read(Path(folder).parent / _known_file(self._url)), type=Known)
                known = Known(known.applies | recorded.applies, known.names | recorded.names)
        return known

    def record(self, version: str, source: str, known: Known) -> None:
        """In the version's folder."""
        (self._through / version / _known_file(self._url)).write_bytes(msgspec.json.encode(known))
        (self._through / version / _SOURCE).write_text(digest(source))

    def pushed_among(self, adapters: Mapping[str, str]) -> list[str]:
        """Those whose versions are claimed."""
        claimed = {version: number for number, version in enumerate(self.versions())}
        names = [name for name, folder in adapters.items() if version_in(folder) in claimed]
        return sorted(names, key=lambda name: claimed[version_in(adapters[name])])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other pushes to this name away, or one might clear what the other is loading."""
        self._through.mkdir(parents=True, exist_ok=True)
        lock_file = self._through / f".{self._file}.lock"
        with ExitStack() as held:
            try:
                held.enter_context(only_writer(lock_file, lock_file))
            except LoraBridgeError:
                raise ServerError(f"another push to {self._holder} is under way", "Wait for it.") from None
            yield

    def add(self, version: str) -> None:
        """Claim a version, before anything is written for it."""
        (self._through / version).mkdir(exist_ok=True)
        (self._through / version / self._file).touch()

    def release(self, version: str) -> None:
        """Give up a version, and remove it if no other server needs it."""
        folder = self._through / version
        (folder / self._file).unlink(missing_ok=True)
        if not any(folder.glob(f"{_NEEDED_BY}*")):
            shutil.rmtree(folder, ignore_errors=True)

    def versions(self) -> list[str]:
        """Those that are claimed, from the oldest to the newest."""
        claims = [claim for claim in self._through.glob(f"*/{self._file}") if VERSION.fullmatch(claim.parent.name)]
        return [claim.parent.name for claim in sorted(claims, key=lambda claim: claim.stat().st_mtime_ns)]

    def keep_only(self, versions: Collection[str], and_newest: int = 0) -> None:
        """Release all the others, but for some of the newest, which a server may be about to load or still read."""
        others = [version for version in self.versions() if version not in versions]
        for version in others[: max(len(others) - and_newest, 0)]:
            self.release(version)


def step_of(adapter: Adapter) -> int | None:
    """The number of the run's step that it was read from, or at which it was copied."""
    if adapter.origin.step is not None:
        return adapter.origin.step
    return next((number for number in map(step_number, _folders_around(adapter)) if number is not None), None)


def source_of(adapter: Adapter) -> str:
    """The same for every step of a run, and for every model in this machine's memory that has one base."""
    around = _folders_around(adapter)
    if not around:
        return f"{adapter.base} in the memory of {socket.gethostname()}"
    steps = [folder for folder in around if step_number(folder) is not None]
    return full_name_of(steps[-1].parent if steps else around[0])


def _folders_around(adapter: Adapter) -> list[Path]:
    folder = adapter.origin.folder and Path(os.path.abspath(adapter.origin.folder))
    return [folder, *folder.parents[:STEP_DEPTH]] if folder else []


def filled_in(name: str, step: int | None, version: str) -> str:
    """The name of one version. An adapter that is no run's step has its version in that place too.

    >>> filled_in("policy-{step}", 40, "step-40-20260314-092653-1f0c")
    'policy-40'
    """
    return name.replace(STEP_PLACEHOLDER, version if step is None else str(step)).replace(VERSION_PLACEHOLDER, version)


def is_one_of(name: str, pattern: str) -> bool:
    """Whether filling in the pattern can give this name."""
    texts = re.split(f"{re.escape(STEP_PLACEHOLDER)}|{re.escape(VERSION_PLACEHOLDER)}", pattern)
    return re.fullmatch(r"[\w-]+".join(map(re.escape, texts)), name) is not None
