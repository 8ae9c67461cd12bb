"""What Bridge's trainer does with a folder that it is given to resume from."""

from __future__ import annotations

from pathlib import Path

from ...adapter.adapter import Adapter
from ...adapter.extras import RouterBias
from ...adapter.permutations import SWAPPED_QUARTERS
from ...adapter.piece import Piece
from ...architectures.site import Role
from ...common.errors import LoraBridgeError
from ...conversion.options import WriteOptions
from ...conversion.verdict import Outcome, Verdict, add_unsupported
from ...storage.torch_dist import COMMON, METADATA
from ...storage.torch_save import TorchSaveFile
from ..model_types import has_router_biases
from ..names import MegatronNames, parse_key
from .recipe import trainer
from .releases import (
    CONTENT_METADATA,
    RELEASES,
    BridgeRelease,
    chosen_release,
    is_newer_than_all,
    release_of,
    unproved_notes,
    which_release,
)

_CONSUMER = "Megatron-Bridge"


def predict(adapter: Adapter, options: WriteOptions, in_verl: bool = False) -> Verdict:
    """The verdict holds for a recipe with the checkpoint's own LoRA settings."""
    spec, folder, verdict = adapter.spec, adapter.origin.folder, Verdict("verl" if in_verl else _CONSUMER)
    release, consumer = release_of(options), trainer(options)
    if not release.has(spec):
        verdict.add_unproved(spec.family)
        return verdict
    verdict.notes += unproved_notes(spec, options)
    for extra in consumer.unheld(adapter):
        if isinstance(extra, RouterBias):
            verdict.add("dropped", extra.name, f"{release.name} loads no router's bias")
        else:
            verdict.add("refused", extra.name, f"it cannot hold {extra.kind.value}")
    for site, piece in adapter.each_piece():
        add_unsupported(verdict, adapter, site, piece, consumer.unsupported)
    if folder is None or not _is_bridge_checkpoint(adapter, folder):
        verdict.add("refused", "this folder", "it loads only checkpoints of its own LoRA modules")
        return verdict
    verdict.notes.append(
        "the trainer never reads a checkpoint's LoRA settings: give it the same, as the lines from convert do"
    )
    if is_newer_than_all(options) or (in_verl and not release.is_judged_in_verl):
        verdict.add("unproved", "this checkpoint", f"it has not been run with Bridge {chosen_release(options)}")
        verdict.mendable = False
    if release.needs_content_metadata and not in_verl and not _has_content_metadata(folder):
        verdict.add("refused", "this checkpoint", f"the trainer of {release.name} needs {CONTENT_METADATA} in {COMMON}")
    if in_verl and release.saves_router_biases and has_router_biases(spec) and not consumer.holds(adapter):
        verdict.add("refused", "this checkpoint", f"on {release.name}, it needs each router's bias")
    _add_loading(verdict, adapter, release)
    if chosen_release(options).is_assumed:
        _require_no_silent_difference(adapter)
    return verdict


def _require_no_silent_difference(adapter: Adapter) -> None:
    verdicts = {release: Verdict(_CONSUMER) for release in RELEASES.values() if release.has(adapter.spec)}
    for release, verdict in verdicts.items():
        _add_loading(verdict, adapter, release)
    outcomes = {verdict.outcome for verdict in verdicts.values()}
    if "misread" in outcomes and len(outcomes) > 1:
        raise which_release(", ".join(f"{release.name}: {verdict.outcome}" for release, verdict in verdicts.items()))


def _add_loading(verdict: Verdict, adapter: Adapter, release: BridgeRelease) -> None:
    spec, stored = adapter.spec, adapter.stored
    if not release.is_proved_on(spec):
        verdict.add("unproved", "this checkpoint", f"{release.name} has not given PEFT's logits on {spec.family}")
        verdict.mendable = False
    as_stored, asked = MegatronNames(spec, stored.layer_numbering or "hf"), MegatronNames(spec, release.numbering(spec))
    found = {site: asked.parse(as_stored.position(site), asked.module(site).name) for site in adapter.pieces}
    # With the same targets, the trainer may find a module of the same kind under each number.
    outcome: Outcome = "misread" if all(found.values()) else "refused"
    for site in (site for site, taken in found.items() if taken != site):
        verdict.add(outcome, as_stored.name(site), f"{release.name} numbers this model's layers another way")
    for site, piece in adapter.each_piece():
        swaps = release.swaps_expert_rows != (piece.permutation is SWAPPED_QUARTERS)
        if site.role is Role.EXPERTS_IN and swaps and _is_per_expert(piece):
            verdict.add("misread", piece.name, f"{release.name} loads grouped experts' rows in another order")
        parts = {part for other in adapter.pieces[site] for part in other.layout.parts}
        if site.role is Role.QKV and release.needs_all_of_qkv and len(parts) < len(site.outputs.parts):
            verdict.add("refused", piece.name, f"the CanonicalLoRA of {release.name} needs all of q, k and v")


def _is_per_expert(piece: Piece) -> bool:
    """Whether it is one matrix of gate and up, of which experts have their own."""
    b = piece.load(range(2)).b
    return len(piece.layout.parts) > 1 and len(b) > 1 and not b[0].equal(b[1])


def _is_bridge_checkpoint(adapter: Adapter, folder: Path) -> bool:
    is_distributed = adapter.stored.kind == "checkpoint" and (folder / METADATA).exists()
    return is_distributed and all(parse_key(piece.key) for _, piece in adapter.each_piece())


def _has_content_metadata(folder: Path) -> bool:
    try:
        return (folder / COMMON).exists() and CONTENT_METADATA in TorchSaveFile(folder / COMMON).contents
    except LoraBridgeError:  # it names a trainer's own classes, and trainers write that entry
        return True
