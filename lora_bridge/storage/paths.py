"""Paths on this machine."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

from ..errors import LoraBridgeError

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/")  # a Path has already made one slash of the two


def local_path(name: str | os.PathLike[str]) -> Path:
    """The path that a user means. A URL is refused, or it would become a folder called `s3:`."""
    if url := _URL.match(os.fspath(name)):
        raise LoraBridgeError(  # the rest of it may hold a password
            f"{url[1]}://... is a URL, and only files on this machine can be read or written",
            "Give a local folder, and copy from it or to it with the storage's own tool.",
        )
    return Path(os.path.expanduser(name))


def files_under(folder: Path) -> list[PurePosixPath]:
    """Relative to the folder, in order. A link to a folder counts as a file."""
    found = []
    for parent, folders, names in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [PurePosixPath(os.path.relpath(parent, folder), name) for name in (*names, *links)]
    return sorted(found)
