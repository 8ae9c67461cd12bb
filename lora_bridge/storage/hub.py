"""A path on this machine, or a repository on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import LoraBridgeError

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


def locate(name: str | os.PathLike[str], wanted: Sequence[str], what: str) -> Path:
    """The path itself if it exists, else the cached download of the `wanted` files of `owner/name[@revision]`."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        return path
    match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
    if not match or path.parent.is_dir():  # a mistyped local path is not sent to the Hub
        raise LoraBridgeError(f"{what} {name} does not exist", "Give a folder, a file, or a hub id (owner/name).")
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(match[1], revision=match[2], allow_patterns=list(wanted)))
    except Exception as error:  # the client's errors have no common base
        raise LoraBridgeError(
            f"{what} {name} is no local path, and the Hub did not serve it ({type(error).__name__})",
            "Check the name, your login and the network, or give a local folder.",
        ) from error
