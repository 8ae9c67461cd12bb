"""Which base model an adapter is for."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..adapter.adapter import Adapter
from ..architectures.derived import spec_of
from ..architectures.spec import ModelSpec
from ..common.errors import BaseModelError, FindingKind, LoraBridgeError, UsageError
from ..common.messages import is_printable, listing, option, shell_word
from ..storage.buckets import HUB, BucketPlace, full_name_of, is_plain_url, parse_url, url_of
from ..storage.checkpoint import Checkpoint, open_checkpoint
from ..storage.documents import read_config
from ..storage.file_kinds import MERGE_RECORD, MODEL_CONFIG
from ..storage.hub import HubPlace, RecordedName, hub_id_of, is_hub_id, locate, locate_file, names_subfolder
from ..storage.places import URL


class BaseModel(NamedTuple):
    """The model that an adapter changes.

    Attributes:
        spec: Its matrices.
        folder: Where its config is, if that is a file.
        naming: The fields by which an output's config names it.
        location: The folder or the hub id from which this machine gets it.
    """

    spec: ModelSpec
    folder: Path | None
    naming: Mapping[str, Any]
    location: str | None = None


def find_base(model: Any, config: Mapping[str, Any] | None = None, beside: Path = Path()) -> BaseModel:
    """`model` if it is given, and otherwise the base that an adapter's `config` records."""
    recorded = recorded_base(config or {}, beside)
    advice = f"Pass {option('model')}: a folder, a config.json or a hub id."
    if model is not None and not isinstance(model, str | os.PathLike):
        return BaseModel(spec_of(as_dict(model)), None, _naming(recorded), recorded)
    if model is not None:
        file = locate_file(model, MODEL_CONFIG, "the model", also=MERGE_RECORD)
    elif recorded is None:
        raise BaseModelError("the adapter does not name its base model", advice)
    else:
        try:
            file = locate_file(recorded, MODEL_CONFIG, "the adapter's base model", also=MERGE_RECORD)
        except LoraBridgeError as error:
            raise BaseModelError(error.findings[0].problem, advice, *error.findings[0].advice[1:]) from None
    spec = spec_of(read_config(file), lambda: _shapes(file.parent, model or recorded))
    name = location = recorded
    if model is not None and (url := parse_url(model)):
        place = locate(model, "the model").folder
        if not recorded or place.glob("*.safetensors"):
            location = str(url.key) if url.scheme == HUB and url.is_root else str(place)
            name = location if url.scheme == HUB else _name_of_folder(file.parent, recorded)
    elif model is not None and not os.path.exists(os.path.expanduser(model)):
        name = location = str(model)
    elif model is not None and (not recorded or has_weights(file.parent)):  # a config alone cannot be served
        location = os.path.abspath(file.parent)
        name = _name_of_folder(Path(location), recorded)
    return BaseModel(spec, file.parent, _naming(name), location)


def _name_of_folder(folder: Path, recorded: str | None) -> str:
    """People share their outputs, so a local copy of a published model goes by its hub id."""
    cached = hub_id_of(folder)
    is_another = (folder / MERGE_RECORD).exists()
    if cached and recorded:
        is_another = cached.partition("@")[0] != recorded.partition("@")[0]
    return recorded if recorded and is_hub_id(recorded) and not is_another else cached or full_name_of(folder)


def common_base(adapters: Iterable[Adapter]) -> str | None:
    """The base that these adapters name. It raises if they name several."""
    named = sorted(filter(None, {adapter.base for adapter in adapters}))
    if len(named) > 1:
        raise LoraBridgeError(
            f"the adapters name different bases: {listing(named)}",
            f"Give {option('model')} the folder or the hub id of the one that the sum is for.",
            kind=FindingKind.BASE,
        )
    return next(iter(named), None)


def _shapes(folder: Path, name: Any) -> Mapping[str, tuple[int, ...]]:
    """Those of the base's tensors, if it has weights here or on the Hub. Only headers are read."""
    place = locate(name, "the model")
    if isinstance(place, HubPlace) and not place.name and (shapes := place.repository.tensor_shapes()):
        return shapes
    if isinstance(place, BucketPlace) and place.folder.glob("model*.safetensors"):
        return {key: info.shape for key, info in open_checkpoint(name).infos.items()}
    return {key: info.shape for key, info in Checkpoint(folder).infos.items()} if has_weights(folder) else {}


def has_weights(folder: Path) -> bool:
    """Whether it has a model's safetensors files, and not just its config."""
    return any(not path.name.startswith("adapter_") for path in folder.glob("*.safetensors"))


def recorded_base(config: Mapping[str, Any], beside: Path = Path()) -> str | None:
    """An absolute path if it is a folder here, and otherwise `name[@revision]`."""
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not (name := name.strip()):
        return None
    if URL.match(name):
        return RecordedName(name)
    for folder in (beside / name, name):
        if os.path.isdir(folder) and not url_of(Path(folder)):
            return os.path.abspath(folder)
    has_revision = revision and isinstance(revision, str) and not os.path.isabs(name)
    return RecordedName(f"{name}@{revision}" if has_revision else name)


def _naming(name: str | None) -> dict[str, Any]:
    revision = None
    if name and URL.match(name) and not is_plain_url(name):  # an output must not repeat its secret
        name = None
    if name and not (os.path.isabs(name) or URL.match(name)) and "@" in name:
        name, _, revision = name.partition("@")
    return {"base_model_name_or_path": name and str(name), "revision": revision}


def as_dict(config: Any) -> dict[str, Any]:
    """The fields of a dict, or of a config object of PEFT or transformers."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise UsageError(f"a {type(config).__name__} is no config", "Pass a dict, or an object with to_dict().")
    return dict(fields)


def base_argument(adapter: Adapter) -> str:
    """The adapter's base, for a server's command line on this machine."""
    naming = naming_here(adapter)
    if names_subfolder(str(naming["base_model_name_or_path"])):
        return "MODEL"
    name, revision = map(_word, naming.values())
    return f"{name} --revision {revision}" if name and revision else name or "MODEL"


def naming_here(adapter: Adapter) -> dict[str, Any]:
    """The name and the revision by which this machine gets the adapter's base."""
    return _naming(adapter.base)


def _word(text: object) -> str | None:
    """It comes from a file, so it must not pass for a flag."""
    usable = isinstance(text, str) and text and is_printable(text) and not text.startswith("-")
    return shell_word(str(text)) if usable else None
