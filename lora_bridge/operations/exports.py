"""Converting an adapter for one running server."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..adapter.adapter import Adapter
from ..conversion.options import WriteOptions, pick
from ..servers.server import Export, Server
from ..servers.versions import UPLOADED
from ..storage.tasks import Progress
from .convert import convert, convert_in_memory, require_format_takes


def export_for(
    server: Server, adapter: Adapter, path: Path, options: WriteOptions, progress: Progress | None = None
) -> tuple[Export, tuple[str, ...]]:
    """Write the folder or, if the path is an upload's, convert in memory. Returns the conversion's notes too."""
    settings: dict[str, Any] = {"to": server.format, **options, **server.export_options}
    if not str(path).startswith(UPLOADED):
        done = convert(adapter, path, progress=progress, **settings)
        return Export(path, done.config, adapter), done.notes
    writing = pick(WriteOptions, settings)
    require_format_takes(server.format, writing)
    done = convert_in_memory(adapter, settings["to"], writing, views=True, repack=server.packed)
    return Export(path, done.config, adapter, done.tensors), done.notes
