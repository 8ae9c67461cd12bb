"""Whether a server's base is an adapter's. Neither server checks that, and both load some adapters of other models."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..adapter.adapter import Adapter
from ..common import limits
from ..common.errors import FindingKind, LoraBridgeError, ServerError
from ..common.messages import option, shell_word
from ..conversion.base_model import find_base, has_weights, naming_here
from ..conversion.side_files import side_files
from ..pairs.model_types import peft_facts
from ..storage.checkpoint import Checkpoint
from ..storage.documents import read_bounded, read_table
from ..storage.file_kinds import CHAT_TEMPLATE, TOKENIZER_CONFIG
from ..storage.hub import locate_file
from ..weights.identity import have_same_samples
from .server import ServedBase, Server

_IN_HUB_CACHE = re.compile(r"--([^/]+)/snapshots/[^/]+$")


def require_same_base(server: Server, adapter: Adapter, same_base: bool) -> list[str]:
    """Raise if the shapes differ or, unless the user has stated `same_base`, the weights. Returns notes.

    Names stand in for weights that cannot be read or compared here.
    """
    served, trained_on = server.base(), naming_here(adapter)["base_model_name_or_path"]
    restart = f"Start it with {server.base_flag} {shell_word(str(trained_on or 'BASE'))}."
    if _has_other_matrices(served, adapter):
        raise ServerError(f"{server} serves {served.path}, whose matrices are not those of the adapter's base", restart)
    if same_base:
        return []
    if (is_same := _have_same_weights(served.path, trained_on)) is False:
        advice = f"If the adapter is meant for those weights all the same, pass {option('same_base', True)}."
        problem = f"{server} serves another base: the weights in {served.path} are not those in {trained_on}"
        raise LoraBridgeError(problem, restart, advice, kind=FindingKind.BASE)
    if is_same:
        return []
    if not trained_on:
        return [f"the adapter does not name its base, so nothing shows that {served.path} at {server.url} is that one"]
    names = {_short_name(str(name)) for name in (trained_on, adapter.config.get("base_model_name_or_path"))}
    if names.isdisjoint(map(_short_name, (served.path, *server.base_names))):
        raise ServerError(
            f"{server} serves {served.path}, but the adapter is for {trained_on}",
            restart,
            f"If that is the same model, renamed or quantised, pass {option('same_base', True)}.",
        )
    return []


def _has_other_matrices(served: ServedBase, adapter: Adapter) -> bool:
    """As far as we can tell: the server's config is at hand only if its folder is on this machine too."""
    config = Path(served.path) / "config.json"
    if not (config.is_absolute() and os.path.isfile(config) and os.access(config, os.R_OK)):
        types = {
            str(model_type).removesuffix("_text")
            for model_type in (adapter.spec.family, adapter.spec.config.get("model_type"))
        }
        # A type that transformers lacks, such as kimi_k2, may be another name for the adapter's.
        return served.model_type in peft_facts() and str(served.model_type).removesuffix("_text") not in types
    try:
        spec = find_base(config).spec
    except LoraBridgeError:  # it is no model that we know, and the adapter's is one
        return True
    return spec.family != adapter.spec.family or not spec.is_same_model(adapter.spec)


def _have_same_weights(served: str, trained_on: object) -> bool | None:
    """None unless both are folders here, with weights that can be compared."""
    folders = [Path(str(name)) for name in (served, trained_on)]
    if not all(folder.is_absolute() and os.access(folder, os.R_OK) and has_weights(folder) for folder in folders):
        return None
    try:
        return os.path.samefile(*folders) or have_same_samples(Checkpoint(folders[0]), Checkpoint(folders[1]))
    except (LoraBridgeError, OSError):
        return None


def require_same_template(server: Server, adapter: Adapter) -> None:
    """Raise if the adapter was saved with another chat template than the server is known to prompt with."""
    of_adapter = _template_among(side_files(adapter))
    if of_adapter is None or "other-template" in adapter.allowed:
        return
    places = filter(None, (server.chat_template(), server.base().path, adapter.base))
    served = next(filter(None, map(_template_in, places)), None)
    if served != of_adapter:
        path = shell_word(str(side_files(adapter).get(CHAT_TEMPLATE, "FILE")))
        raise ServerError(
            f"the adapter was saved with a chat template that {server} is not known to use",
            f"Start it with --chat-template {path}.",
            f"If it has that template, or its clients send tokens, pass {option('allow', 'other-template')}.",
        )


def _template_in(place: str) -> str | None:
    """That in a file, in a model's folder or in a model on the Hub."""
    if os.path.isfile(place):
        return _template_among({CHAT_TEMPLATE: Path(place)})
    files = {}
    for name in (CHAT_TEMPLATE, TOKENIZER_CONFIG):
        with suppress(LoraBridgeError):
            files[name] = locate_file(place, name, "the server's base", also=name)
    return _template_among({name: path for name, path in files.items() if path.is_file()})


def _template_among(files: Mapping[str, Path]) -> str | None:
    if CHAT_TEMPLATE in files:
        return read_bounded(files[CHAT_TEMPLATE], limits.DOCUMENT_BYTES).decode(errors="replace").strip()
    template = read_table(files[TOKENIZER_CONFIG]).get("chat_template") if TOKENIZER_CONFIG in files else None
    if isinstance(template, list):  # of named templates
        template = next((entry.get("template") for entry in template if isinstance(entry, dict)), None)
    return template.strip() if isinstance(template, str) else None


def _short_name(name: str) -> str:
    """What a hub id, its folder in the Hub's cache and a plain download of it have in common.

    >>> {_short_name(name) for name in ("Qwen/Qwen3-8B", "/c/models--Qwen--Qwen3-8B/snapshots/1a", "/m/qwen3-8b/")}
    {'qwen3-8b'}
    """
    name = name.rstrip("/")
    cached = _IN_HUB_CACHE.search(name)
    return (cached[1].rpartition("--")[2] if cached else name.rpartition("/")[2]).casefold()
