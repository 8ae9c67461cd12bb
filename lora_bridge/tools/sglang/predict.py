"""What SGLang does when it is launched with an adapter as it stands. It reads more files than PEFT does."""

from __future__ import annotations

import filecmp
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...adapter.adapter import Adapter
from ...adapter.extras import Extra, ExtraKind, ExtraTensor, is_under_a_pair
from ...adapter.piece import Piece
from ...architectures.names import for_each_expert, layer_of
from ...architectures.site import EMBEDDINGS, Role, Site
from ...common import limits
from ...common.errors import FileError, FindingKind, LoraBridgeError
from ...conversion.options import WriteOptions, is_alpha
from ...conversion.verdict import Outcome, Problem, Verdict, add_if_not_utf8, add_if_not_whole, add_unsupported
from ...megatron.shard_files import is_shard
from ...pairs.names import in_model, key_of_b
from ...pairs.settings import PeftSettings, Scaling
from ...storage.documents import read_bounded, read_table
from ...storage.safetensors import SafetensorsFile
from ...storage.tensors import Info, read_pickled
from .model_types import MODELS
from .support import (
    ADDED_TOKEN_TENSORS,
    DELTA_NET_PARTS,
    FIRST_OF_A_TARGET,
    LATENT_PAIR,
    MLP_TARGETS,
    NO_FUSION_FLAG,
    QUERIES,
    VALUES,
    all_linear_targets,
    caveats,
    needs_unfused_shared_expert,
    require_servable,
    sized_targets,
    target_of,
    targets_for,
    targets_named,
    unsupported,
    wraps_a_layer,
    wraps_experts,
)

ON_INVALID: Mapping[FindingKind, Outcome] = {FindingKind.RANK: "refused", FindingKind.LAYER: "refused"}


def predict(adapter: Adapter, options: WriteOptions) -> Verdict:
    """What SGLang does with the adapter, given the flags that our export prints."""
    spec, verdict = adapter.spec, Verdict("SGLang")
    require_servable(spec)
    if adapter.stored.kind != "shards" and add_if_not_whole(verdict, adapter):
        return verdict
    if spec.family not in MODELS:
        verdict.add_unproved(spec.family)
    add_if_not_utf8(verdict, adapter)
    alpha = adapter.config.get("lora_alpha")
    # A config with no usable alpha has been opened with a stated one. Its other settings still count.
    settings = PeftSettings(adapter.config, None if is_alpha(alpha) else 1)
    _add_fields(verdict, adapter.config)
    targets = _add_targets(verdict, adapter, settings)
    if adapter.origin.folder:
        add_folder(verdict, adapter, adapter.origin.folder, targets)
    for extra in adapter.extras:
        _add_extra(verdict, extra, targets)
    for site, piece in adapter.each_piece():
        if add_unsupported(verdict, adapter, site, piece, unsupported):
            continue
        problem = (
            _packing_problem(adapter, site, piece)
            or _skipping_problem(adapter, site, piece, targets)
            or _rank_problem(site, piece, settings)
            or _row_problem(adapter, site, piece)
            or _scale_problem(site, piece, settings, alpha)
        )
        verdict.add_problem(piece.key, problem)
    if wraps_experts(spec, targets):
        _add_shared_factors(verdict, adapter)
    if needs_unfused_shared_expert(spec, targets):
        verdict.notes.append(f"launch SGLang with {NO_FUSION_FLAG}: on a GPU, its default can corrupt the output")
    verdict.notes += caveats(spec, targets)
    return verdict


def _add_fields(verdict: Verdict, config: Mapping[str, Any]) -> None:
    """SGLang has a default for none of these."""
    for field, kind, expected in (
        ("peft_type", str, "LORA"),
        ("r", int, "a whole number, written without a decimal point"),
        ("lora_alpha", int | float, "a number"),
    ):
        if not isinstance(config.get(field), kind):
            verdict.add("refused", "the config", f"{field} must be {expected}")


def _add_targets(verdict: Verdict, adapter: Adapter, settings: PeftSettings) -> set[str]:
    """Returns the modules that the config enables."""
    spec, listed = adapter.spec, adapter.config.get("target_modules")
    is_shorthand = listed in ("all", "all-linear")
    if listed is None or (isinstance(listed, str) and not is_shorthand):
        verdict.add("refused", "the config", "target_modules must be a list of names, or all-linear")
        return set()
    targets = all_linear_targets(spec) if is_shorthand else targets_named(settings.modules)
    if wraps_a_layer(spec, targets):
        for name in sorted(targets - sized_targets(spec)):
            verdict.add("refused", f"{name} in target_modules", "it wants a list of the modules that it has LoRA for")
    return targets


def _add_extra(verdict: Verdict, extra: Extra, targets: Collection[str]) -> None:
    if not isinstance(extra, ExtraTensor):
        is_fatal = extra.kind is ExtraKind.DORA
    elif is_under_a_pair(extra):  # `check` holds it against the base's
        return
    else:
        # In an enabled module, it takes any other tensor for lora_B. Only a bias comes early enough to be overwritten.
        segments = extra.name.split(".")
        is_enabled = layer_of(extra.name) is not None and any(target_of(segment) in targets for segment in segments)
        is_fatal = is_enabled and segments[-1] != "bias"
    verdict.add("refused" if is_fatal else "dropped", extra.name, f"it does not take {extra.kind.value}")


def _siblings(adapter: Adapter, site: Site) -> dict[str, Piece]:
    """The pieces under the same parent module, by their last name."""
    return {piece.leaf: piece for piece in adapter.pieces_beside(site)}


def _packing_problem(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    """SGLang packs tensors together as it reads them, even those that it will not use."""
    leaf, siblings = piece.leaf, _siblings(adapter, site)
    if leaf == QUERIES and VALUES not in siblings:
        return "refused", f"{QUERIES} and {VALUES} must come together"
    if leaf in FIRST_OF_A_TARGET:
        packed = [other for name, other in siblings.items() if target_of(name) == target_of(leaf)]
        if any(other.rank != piece.rank for other in packed):
            return "refused", "every tensor must have the rank r"
    return None


def _skipping_problem(adapter: Adapter, site: Site, piece: Piece, targets: set[str]) -> Problem | None:
    leaf, leaves = piece.leaf, _siblings(adapter, site).keys()
    if piece.form == "fused":
        return "dropped", "it skips PEFT's fused experts, with only a warning"
    if site.experts and adapter.stored.expert_keys == "native":
        return "dropped", "it does not know the trainer's own keys for experts"
    if site.experts and not targets >= MLP_TARGETS:
        return "dropped", "target_modules does not enable it (experts need gate, up and down)"
    if target_of(leaf) not in targets:
        return "dropped", "target_modules does not enable it"
    if leaf in DELTA_NET_PARTS and not leaves >= set(DELTA_NET_PARTS):
        return "dropped", f"it wants {', '.join(DELTA_NET_PARTS)} together, or {target_of(leaf)}"
    if site.role is Role.QKV and QUERIES not in leaves:
        return "dropped", f"{QUERIES} and {VALUES} must come together"
    if leaf in LATENT_PAIR and not leaves >= set(LATENT_PAIR):
        return "refused" if leaf == LATENT_PAIR[0] else "dropped", f"{' and '.join(LATENT_PAIR)} must come together"
    if piece.layout.parts == ("up",) != site.outputs.parts and "gate" not in adapter.parts_beside(site):
        return "dropped", "it takes an up projection only with its gate"
    return None


def _expert_settings(site: Site, piece: Piece, settings: PeftSettings) -> set[Scaling]:
    """The ranks and scales of a piece's experts, which patterns can set one by one."""
    if piece.form != "per-expert" or not settings.patterned:
        return set()
    names = for_each_expert(in_model(piece.name), range(site.experts))
    return {
        settings.rank_and_scale(name) for name in names if not piece.absent_experts or settings.targets_module(name)
    }


def _rank_problem(site: Site, piece: Piece, settings: PeftSettings) -> Problem | None:
    ranks = {piece.rank, *(rank for rank, _ in _expert_settings(site, piece, settings))}
    return None if ranks == {settings.rank} else ("refused", "every tensor must have the rank r")


def _row_problem(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    if site.alternates and piece.layout != site.outputs:
        return "misread", f"on this model class it needs one {site.leaf}, with rows [gate; up]"
    if "q_gate" in piece.layout.parts and adapter.stored.row_order == "megatron":
        return "misread", "its rows are in Megatron's order"
    return None


def _scale_problem(site: Site, piece: Piece, settings: PeftSettings, alpha: object) -> Problem | None:
    if not isinstance(alpha, int | float):
        return None  # the config is refused
    if alpha == 0:
        return "dropped", "it scales by the config's lora_alpha, which is 0"
    scales = {piece.scale, *(scale for _, scale in _expert_settings(site, piece, settings))}
    if not all(math.isclose(scale, alpha / settings.rank) for scale in scales):
        return "misread", "it scales by the config's lora_alpha / r, and ignores rsLoRA and alpha_pattern"
    return None


def _add_shared_factors(verdict: Verdict, adapter: Adapter) -> None:
    """Experts may share both the A of gate and up and the B of down, or neither, and no other factor."""
    factors = [
        (piece, "down" in piece.layout.parts, *_shared_factors(site, piece))
        for site, piece in adapter.each_piece()
        if site.experts and piece.form != "fused"
    ]
    shares_outer = any(shares_a for _, is_down, shares_a, _ in factors if not is_down)
    for piece, is_down, shares_a, shares_b in factors:
        outer, inner = (shares_b, shares_a) if is_down else (shares_a, shares_b)
        if shares_outer and not outer:
            verdict.add("refused", piece.key, "if experts share gate's A, they must share up's A and down's B")
        elif inner or (outer and not shares_outer):
            verdict.add("dropped", piece.key, "it gives a factor that all experts share to the first alone")


def _shared_factors(site: Site, piece: Piece) -> tuple[bool, bool]:
    """Whether A, and whether B, is stored once for all experts. Only loading two experts tells."""
    if piece.form != "stacked" or site.experts == 1:
        return False, False
    lora = piece.load(range(2))
    return len(lora.a) == 1, len(lora.b) == 1


_ADDED_TOKENS = "added_tokens.json"
_MODEL_INDEX = "model.safetensors.index.json"
_TRAINER_STATE = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")


def add_folder(verdict: Verdict, adapter: Adapter, folder: Path, targets: Collection[str]) -> None:
    """Add what follows from the files beside the adapter's own, and from how its own are cut."""
    embedding = adapter.spec.embedding
    if embedding and _adds_tokens(folder / _ADDED_TOKENS, vocabulary=embedding.inputs):
        verdict.add("refused", _ADDED_TOKENS, "that file must be a table of tokens that the base has")
    adapter_files = _own_files(adapter, folder)
    try:
        read = _files_read(folder)
        others = {path: _infos(path) for path in read if path not in adapter_files}
    except LoraBridgeError as error:
        verdict.add("refused", "this folder", f"it fails on a file beside the adapter: {error.findings[0].problem}")
        return
    if not set(adapter_files).issubset(read):
        instead = f"it reads {read[0].name} instead" if read else "it finds no weights file that it would read"
        verdict.add("dropped" if read else "refused", adapter_files[0].name, instead)
    sharded = adapter.stored.kind == "shards"
    if not (others or sharded):
        return
    held = {key: (path, info) for path in adapter_files if path in read for key, info in _infos(path).items()}
    if sharded and not _all_whole(adapter, {key: info for key, (_, info) in held.items()}):
        verdict.add("refused", "these shards", "it does not join matrices that tensor parallelism has cut")
    for path, infos in others.items():
        if any(filecmp.cmp(path, own_file, shallow=False) for own_file in adapter_files if own_file in read):
            continue
        for key, info in infos.items():
            problem = _twice(path, info, *held[key]) if key in held else _stray(key, adapter.spec.layers, targets)
            if problem:
                verdict.add(problem[0], f"{key} in {path.name}", f"it reads every weights file, and {problem[1]}")


def _adds_tokens(path: Path, vocabulary: int) -> bool:
    """Whether SGLang refuses this file. It passes over one that is text, but no JSON."""
    if not path.exists():
        return False
    try:
        tokens = json.loads(read_bounded(path, limits.CONFIG_BYTES).decode())
    except json.JSONDecodeError:
        return False
    except (ValueError, RecursionError, LoraBridgeError):
        return True
    if not isinstance(tokens, dict):
        return tokens not in (None, [], "")
    return any(not isinstance(token, int | float) or token >= vocabulary for token in tokens.values())


def _own_files(adapter: Adapter, folder: Path) -> list[Path]:
    if adapter.origin.weights:
        return [adapter.origin.weights]
    return sorted(path for path in folder.glob("*.safetensors") if is_shard(path))


def _files_read(folder: Path) -> list[Path]:
    """SGLang takes an adapter's folder for a model's: it reads all files of the first kind that it finds."""
    safetensors, bins, pts = (sorted(folder.glob(f"[!.]*.{suffix}")) for suffix in ("safetensors", "bin", "pt"))
    if not safetensors:
        return [path for path in bins or pts if not path.name.endswith(_TRAINER_STATE)]
    if not (folder / _MODEL_INDEX).is_file():
        return safetensors
    listed = read_table(folder / _MODEL_INDEX).get("weight_map")
    names = {str(name) for name in listed.values()} if isinstance(listed, dict) else set()
    if not names <= {path.name for path in safetensors}:
        raise FileError(f"{_MODEL_INDEX} lists files that are not there")
    return [path for path in safetensors if path.name in names]


def _infos(path: Path) -> Mapping[str, Info]:
    return (SafetensorsFile(path) if path.suffix == ".safetensors" else read_pickled(path)).infos


def _all_whole(adapter: Adapter, stored: Mapping[str, Info]) -> bool:
    for site, piece in adapter.each_piece():
        a, b = stored.get(piece.key), stored.get(key_of_b(piece.key))
        if not (a and b and a.shape[-1] == site.inputs and b.shape[-2] == piece.layout.rows):
            return False
    return True


def _twice(path: Path, info: Info, own_file: Path, own_info: Info) -> Problem | None:
    if path.suffix == ".safetensors" and path < own_file:  # the later name wins; pickles are read in no fixed order
        return None
    return "misread" if info.shape == own_info.shape else "refused", "this tensor replaces the adapter's"


def _stray(key: str, layers: int, targets: Collection[str]) -> Problem | None:
    layer, is_factor = layer_of(key), ".lora_" in key
    if layer is not None and layer >= layers:
        return "refused", "this tensor is past the last layer"
    enabled = {target_of(segment) for segment in key.split(".")}.intersection(targets)
    if is_factor and (enabled & targets_for(*EMBEDDINGS) if layer is None else enabled):
        return "misread", "it adds this tensor to the adapter"
    if layer is not None and enabled:
        return "refused", "it takes this tensor for a lora_B"
    if layer is None and any(name in key for name in ADDED_TOKEN_TENSORS):
        return "refused", "it takes this tensor for added tokens"
    return None
