"""The folder through which adapters reach servers. Each push writes a new version there.

    step-40-20260314-092653-1f0c/
        vllm/  sglang/     an export for each kind of server
        needed-by-3b9e…    an empty file for each server and name that may read them

vLLM's prefix cache is keyed by an adapter's path, so no path is used twice. Both servers read a folder again after
they have evicted its adapter, so a version stays until no server needs it. Nothing else in the folder is touched.
"""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import LoraBridgeError
from ..storage.paths import local_path
from ..storage.staging.locking import only_writer

_NEEDED_BY = "needed-by-"
_VERSION = re.compile(r"(?:step-\d+-)?\d{8}-\d{6}-[0-9a-f]{4}")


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
    return bool(_VERSION.fullmatch(Path(folder).parent.name))


def version_in(folder: str) -> str:
    """The version that an export belongs to. Any other folder stands for itself."""
    return Path(folder).parent.name if is_pushed(folder) else folder


class Claims:
    """The versions that one name on one server needs. They outlast the process, so that a later push can clear them."""

    def __init__(self, through: Path, url: str, name: str) -> None:
        self._through, self._holder = through, f"{name} at {url}"
        self._file = _NEEDED_BY + hashlib.sha256(self._holder.encode()).hexdigest()[:16]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other pushes to this name away, or one might clear what the other is loading."""
        self._through.mkdir(parents=True, exist_ok=True)
        lock_file = self._through / f".{self._file}.lock"
        with ExitStack() as held:
            try:
                held.enter_context(only_writer(lock_file, lock_file))
            except LoraBridgeError:
                raise LoraBridgeError(f"another push to {self._holder} is under way", "Wait for it.") from None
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

    def keep_only(self, versions: Collection[str]) -> None:
        """Release all the others."""
        for claim in list(self._through.glob(f"*/{self._file}")):
            if claim.parent.name not in versions and _VERSION.fullmatch(claim.parent.name):
                self.release(claim.parent.name)
