"""What Bridge's trainer does with a folder that it is given to resume from."""

from __future__ import annotations

from pathlib import Path

from ....adapter import Adapter
from ....conversion.options import WriteOptions
from ....conversion.unsupported import add_unsupported
from ....conversion.verdict import Outcome, Verdict
from ....errors import LoraBridgeError
from ....storage.torch_dist import METADATA
from ....storage.torch_dist_writer import COMMON
from ....storage.torch_save import TorchSaveFile
from ..names import FAMILIES, HYBRID_FAMILIES, MegatronNames, module_name, parse_key
from .releases import CONTENT_METADATA, RELEASES, numbering_in, wants_content_metadata
from .write import recipe_notes, unsupported


def predict(adapter: Adapter, options: WriteOptions) -> Verdict:
    """The verdict holds for a recipe with the checkpoint's own LoRA settings."""
    spec, verdict = adapter.spec, Verdict("Megatron-Bridge")
    if spec.family not in FAMILIES:
        verdict.add_unproved(spec.family)
        return verdict
    wanted = numbering_in(options.bridge_version, spec)
    verdict.notes += recipe_notes(spec)
    for extra in adapter.extras:
        verdict.add("refused", extra.name, f"it cannot hold {extra.kind.value}")
    for site, piece in adapter.each_piece():
        add_unsupported(verdict, adapter, site, piece, unsupported)
    folder = adapter.origin.folder
    if folder is None or not _is_bridge_checkpoint(adapter, folder):
        verdict.add("refused", "this folder", "it loads only checkpoints of its own LoRA modules")
        return verdict
    verdict.notes.append("the trainer never reads a checkpoint's LoRA settings: give cfg.peft the same dim and alpha")
    if wants_content_metadata(options.bridge_version) and not _has_content_metadata(folder):
        verdict.add("refused", "this checkpoint", f"its trainer needs {CONTENT_METADATA} in {COMMON}; verl does not")
    stored = adapter.stored.layer_numbering or "hf"
    if spec.family in HYBRID_FAMILIES and options.bridge_version is None:
        verdict.notes.append(f"its layers are numbered for Megatron-Bridge {RELEASES[stored]}, and no other loads it")
    elif stored != wanted:
        own, asked = MegatronNames(spec, stored), MegatronNames(spec, wanted)
        found = {site: asked.parse(own.position(site), module_name(site)) for site in adapter.pieces}
        # With the same targets, the trainer may find a module of the same kind under each number.
        outcome: Outcome = "misread" if all(found.values()) else "refused"
        for site in (site for site, taken in found.items() if taken != site):
            verdict.add(outcome, own.name(site), f"its layers are numbered for the releases {RELEASES[stored]}")
    return verdict


def _is_bridge_checkpoint(adapter: Adapter, folder: Path) -> bool:
    is_distributed = adapter.stored.kind == "checkpoint" and (folder / METADATA).exists()
    return is_distributed and all(parse_key(piece.key) for _, piece in adapter.each_piece())


def _has_content_metadata(folder: Path) -> bool:
    try:
        return (folder / COMMON).exists() and CONTENT_METADATA in TorchSaveFile(folder / COMMON).contents
    except LoraBridgeError:  # it names a trainer's own classes, and trainers write that entry
        return True
