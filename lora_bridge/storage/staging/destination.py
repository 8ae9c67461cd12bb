"""What a destination holds, and whether it may be replaced."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ...common.errors import DestinationError, LoraBridgeError
from ...common.messages import option
from ..buckets import full_name_of
from ..documents import read_config, read_yaml
from ..file_kinds import MERGE_RECORD, RECIPE_LINES, SIDE_FILES, TENSOR_FILES, VALUE_HEADS, VERL_OVERRIDES, is_named
from ..places import files_under

HIDDEN = ".lora-bridge"  # in the name of everything that we keep beside or inside a destination
# No reader takes a folder without one of these, so they arrive last and leave first.
KEY_FILES = ("adapter_config.json", "config.json", "latest_checkpointed_iteration.txt")

WITHDRAWN_CONFIG = f"{HIDDEN}-withdrawn"  # an adapter's config, while the base that it is for is replaced

# A folder may be replaced if it matches every pattern of one row.
_REPLACEABLE = (
    ("adapter_config.json", "adapter_model*"),
    ("adapter_config.json", "adapters.safetensors"),
    (WITHDRAWN_CONFIG,),
    ("adapter_model.gguf",),
    ("config.json", "model*.safetensors"),
    ("latest_checkpointed_iteration.txt", "iter_*/run_config.yaml"),
)
_MODEL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "consolidated*")
_KINDS_THAT_WE_WRITE = (
    *KEY_FILES,
    *SIDE_FILES,
    *(RECIPE_LINES, VERL_OVERRIDES),
    *("adapter_model*.safetensors", "adapter_model.gguf", "adapters.safetensors", "adapter_manifest-*.json"),
    *("model*.safetensors", "model.safetensors.index.json", "hf_quant_config.json", MERGE_RECORD, *VALUE_HEADS),
)
_ITERATION = "iter_0000001"
_HUB_METADATA = ".cache"


def contents(folder: Path) -> list[Path]:
    """Its entries, key files first, without our hidden ones and the one that a new volume comes with."""
    entries = (path for path in folder.iterdir() if not path.name.startswith(HIDDEN) and path.name != "lost+found")
    return sorted(entries, key=lambda path: (path.name not in KEY_FILES, path.name))


def is_occupied(destination: Path) -> bool:
    """Whether writing here would replace something."""
    return destination.exists() and (not destination.is_dir() or bool(contents(destination)))


def is_writable(folder: Path) -> bool:
    """Whether this process may add and remove entries."""
    return os.access(folder, os.W_OK | os.X_OK, effective_ids=True)


def refuse_overlap(destination: Path, sources: Iterable[Path], keep: Iterable[Path]) -> None:
    """Raise if writing the destination could change a source, a file that a source links to, or one of `keep`."""
    sources = [Path(os.path.realpath(source)) for source in sources]
    linked = [
        path for source in sources for name in ("*", "iter_*/*") for path in source.glob(name) if path.is_symlink()
    ]
    for path in (*sources, *(Path(os.path.realpath(path)) for path in (*keep, *linked))):
        if path.is_relative_to(destination) or (path in sources and destination.is_relative_to(path)):
            raise DestinationError(
                f"{full_name_of(destination)} overlaps the input {full_name_of(path)}",
                "Choose a destination outside it.",
            )


def require_replaceable(destination: Path, force: bool, label: object = None) -> None:
    """Raise unless the destination is absent or empty, or `force` allows replacing what it holds.

    `label` is what messages call it, if it is only the outline of a folder elsewhere.
    """
    label = label or destination
    if destination.is_dir() and not is_writable(destination):
        raise _read_only(destination)
    if not is_occupied(destination):
        return
    if obstacle := _obstacle(destination):
        advice = (
            f"Choose another destination: {option('force', True)} will not remove it."
            if force
            else "Choose another destination."
        )
        raise DestinationError(f"{label} already exists, and {obstacle}", advice)
    if not force and _holds_model(destination):
        raise DestinationError(f"{label} already exists, and holds a whole model", "Choose another destination.")
    if not force:
        raise DestinationError(
            f"{label} already exists", f"Choose another destination, or pass {option('force', True)}."
        )
    for folder in (path for path in contents(destination) if path.is_dir() and not path.is_symlink()):
        if not is_writable(folder):
            raise _read_only(folder)


def _holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(any(folder.glob(name)) for name in _MODEL_WEIGHTS)


def _obstacle(destination: Path) -> str | None:
    """Why not even `force` removes it."""
    if not (destination.is_dir() and any(all(any(destination.glob(name)) for name in row) for row in _REPLACEABLE)):
        return "holds a whole model" if _holds_model(destination) else "is neither an adapter nor a model"
    held = "a whole model" if _holds_model(destination) else "an adapter"
    for file in users_files(destination):
        if file.parent.name and file.parts[0] != _HUB_METADATA:
            return f"holds the folder {file.parts[0]} beside {held}"
        if is_named(file.name, (*TENSOR_FILES, "trainer_state.json")):  # these would then go with other weights
            return f"holds {file}, which is from training and could not be written again"
    return None


def users_files(destination: Path) -> list[PurePosixPath]:
    """Those that are of no kind that we write. They stay when the destination is replaced."""
    written = _listed_as_ours(destination)
    return [
        file
        for file in files_under(destination)
        if not file.parts[0].startswith((HIDDEN, "lost+found"))
        and str(file) not in written
        and not is_named(file, (kind for kind in _KINDS_THAT_WE_WRITE if kind.count("/") == len(file.parts) - 1))
    ]


def _listed_as_ours(destination: Path) -> set[str]:
    """The files that a merge has copied from its base, and those of a checkpoint that has our marker."""
    record, run_config = destination / MERGE_RECORD, destination / _ITERATION / "run_config.yaml"
    if record.is_file() and isinstance(listed := read_config(record).get("files"), list):
        return set(map(str, listed))
    if run_config.is_file() and "lora_bridge" in read_yaml(run_config):
        return {f"{_ITERATION}/{file}" for file in files_under(run_config.parent)}
    return set()


def _read_only(folder: Path) -> LoraBridgeError:
    return DestinationError(f"{folder} is read-only", "Make it writable, or choose another destination.")
