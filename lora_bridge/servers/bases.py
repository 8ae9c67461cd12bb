"""Whether a server's base is an adapter's. Neither server checks that, and both load some adapters of other models."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ..adapter import Adapter
from ..common import shell
from ..common.spelling import option
from ..conversion.base_model import find_base, naming_here
from ..errors import LoraBridgeError
from .server import ServedBase, Server

_IN_HUB_CACHE = re.compile(r"--([^/]+)/snapshots/[^/]+$")


def require_same_base(server: Server, adapter: Adapter, same_base: bool) -> list[str]:
    """Raise if the shapes differ or, unless the user has stated `same_base`, the names. Returns notes."""
    served, own = server.base(), naming_here(adapter)["base_model_name_or_path"]
    restart = f"Start it with {server.base_flag} {shell.quote(str(own or 'BASE'))}."
    if _has_other_matrices(served, adapter):
        raise LoraBridgeError(
            f"{server} serves {served.path}, whose matrices are not those of the adapter's base", restart
        )
    if same_base:
        return []
    if not own:
        return [f"the adapter does not name its base, so nothing shows that {served.path} at {server.url} is that one"]
    names = {_short_name(str(name)) for name in (own, adapter.config.get("base_model_name_or_path"))}
    if names.isdisjoint(map(_short_name, (served.path, *server.base_names))):
        raise LoraBridgeError(
            f"{server} serves {served.path}, but the adapter is for {own}",
            restart,
            f"If that is the same model, renamed or quantised, pass {option('same_base', True)}.",
        )
    return []


def _has_other_matrices(served: ServedBase, adapter: Adapter) -> bool:
    """As far as we can tell: the server's config is at hand only if its folder is on this machine too."""
    if served.model_type and served.model_type.removesuffix("_text") != adapter.spec.family.removesuffix("_text"):
        return True
    config = Path(served.path) / "config.json"
    if not (config.is_absolute() and os.path.isfile(config) and os.access(config, os.R_OK)):
        return False
    try:
        spec = find_base(config).spec
    except LoraBridgeError:  # it is no model that we know, and the adapter's is one
        return True
    return spec.family != adapter.spec.family or not spec.is_same_model(adapter.spec)


def _short_name(name: str) -> str:
    """What a hub id, its folder in the Hub's cache and a plain download of it have in common.

    >>> {_short_name(name) for name in ("Qwen/Qwen3-8B", "/c/models--Qwen--Qwen3-8B/snapshots/1a", "/m/qwen3-8b/")}
    {'qwen3-8b'}
    """
    name = name.rstrip("/")
    cached = _IN_HUB_CACHE.search(name)
    return (cached[1].rpartition("--")[2] if cached else name.rpartition("/")[2]).casefold()
