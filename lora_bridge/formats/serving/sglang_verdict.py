"""`check --for sglang`: what SGLang does when it is launched with an adapter as it stands."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

from ...adapter import Adapter, Extra, Piece
from ...spec import Site
from ..options import is_scale
from ..peft.keys import Pair, in_model
from ..peft.settings import Settings
from ..verdict import Outcome, Verdict, leaf_of, parts_in, pieces_of, settled
from .sglang_folder import judge_folder
from .sglang_modules import (
    DELTA_NET_PARTS,
    LATENT_PAIR,
    MLP_TARGETS,
    NO_FUSION_FLAG,
    Problem,
    all_linear_targets,
    caveats,
    has_alternating_rows,
    lacks,
    needs_unfused_shared_expert,
    require_servable,
    sized_targets,
    target_of,
    targets_named,
    wraps_a_layer,
    wraps_experts,
)

ON_INVALID: Mapping[str, Outcome] = {"rank": "refused", "layer": "refused"}


def judge_sglang(adapter: Adapter) -> Verdict:
    """The verdict for the flags that `--to sglang` prints."""
    spec, verdict = adapter.spec, Verdict("SGLang")
    require_servable(spec)
    if "shards" not in adapter.evidence and verdict.add_if_not_one_file(adapter):
        return verdict
    alpha = adapter.config.get("lora_alpha")
    # A config with no usable alpha has been opened with --source-alpha. Its other settings still count.
    settings = Settings(adapter.config, None if is_scale(alpha) else 1)
    _judge_fields(adapter.config, verdict)
    targets = _judge_targets(adapter, settings, verdict)
    if adapter.path:
        judge_folder(adapter, adapter.path, targets, verdict)
    for extra in adapter.extras:
        _judge_extra(extra, targets, verdict)
    for site, piece in pieces_of(adapter):
        if verdict.add_lacking(adapter, site, piece, lacks):
            continue
        problem = (
            _packing_problem(adapter, site, piece)
            or _skipping_problem(adapter, site, piece, targets)
            or _rank_problem(site, piece, settings)
            or _row_problem(adapter, site, piece)
            or _scale_problem(site, piece, settings, alpha)
        )
        if problem:
            verdict.add(problem[0], piece.key, problem[1])
    if wraps_experts(spec, targets):
        _judge_shared_factors(adapter, verdict)
    if needs_unfused_shared_expert(spec, targets):
        verdict.notes.append(f"launch SGLang with {NO_FUSION_FLAG}: on a GPU, its default can corrupt the output")
    verdict.notes += caveats(spec, targets)
    return verdict


def _judge_fields(config: Mapping[str, Any], verdict: Verdict) -> None:
    """SGLang has a default for none of these."""
    for field, kind, expected in (
        ("peft_type", str, "LORA"),
        ("r", int, "a whole number, written without a decimal point"),
        ("lora_alpha", int | float, "a number"),
    ):
        if not isinstance(config.get(field), kind):
            verdict.add("refused", "the config", f"{field} must be {expected}")


def _judge_targets(adapter: Adapter, settings: Settings, verdict: Verdict) -> set[str]:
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


def _judge_extra(extra: Extra, targets: Collection[str], verdict: Verdict) -> None:
    if extra.name.endswith(".base_layer.weight"):
        verdict.notes.append(f"SGLang ignores {extra.name}, which is right unless it was trained")
        return
    # In an enabled module, it takes any other tensor for lora_B. Only a bias comes early enough to be overwritten.
    segments = extra.name.split(".")
    in_enabled_module = "layers" in segments and any(target_of(segment) in targets for segment in segments)
    is_fatal = in_enabled_module and segments[-1] != "bias" if extra.info else extra.settings.get("use_dora")
    verdict.add("refused" if is_fatal else "dropped", extra.name, f"it does not take {extra.kind}")


def _siblings(adapter: Adapter, site: Site) -> dict[str, Piece]:
    """The pieces under the same parent module, by their last name."""
    return {
        leaf_of(piece): piece for other in adapter.spec.by_path[site.path] for piece in adapter.blocks.get(other, ())
    }


def _packing_problem(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    """SGLang packs tensors together as it reads them, even those that it will not use."""
    leaf, siblings = leaf_of(piece), _siblings(adapter, site)
    if leaf == "q_proj" and "v_proj" not in siblings:
        return "refused", "q_proj and v_proj must come together"
    if leaf in ("q_proj", "gate_proj", "w1", "in_proj_q", "q_a_proj"):
        packed = [other for name, other in siblings.items() if target_of(name) == target_of(leaf)]
        if any(other.rank != piece.rank for other in packed):
            return "refused", "every tensor must have the rank r"
    return None


def _skipping_problem(adapter: Adapter, site: Site, piece: Piece, targets: set[str]) -> Problem | None:
    leaf, leaves = leaf_of(piece), _siblings(adapter, site).keys()
    if piece.form == "fused":
        return "dropped", "it skips PEFT's fused experts, with only a warning"
    if site.experts and not targets >= MLP_TARGETS:
        return "dropped", "target_modules does not enable it (experts need gate, up and down)"
    if target_of(leaf) not in targets:
        return "dropped", "target_modules does not enable it"
    if leaf in DELTA_NET_PARTS and not leaves >= set(DELTA_NET_PARTS):
        return "dropped", "it wants in_proj_q, _k, _v and _z together, or in_proj_qkvz"
    if site.role == "qkv" and "q_proj" not in leaves:
        return "dropped", "q_proj and v_proj must come together"
    if leaf in LATENT_PAIR and not leaves >= set(LATENT_PAIR):
        return "refused" if leaf == "q_a_proj" else "dropped", "q_a_proj and kv_a_proj_with_mqa must come together"
    if piece.layout.parts == ("up",) and "gate" not in parts_in(adapter, site.path):
        return "dropped", "up_proj needs gate_proj"
    return None


def _expert_settings(site: Site, piece: Piece, settings: Settings) -> set[tuple[int, float]]:
    """The ranks and scales of a piece's experts, which patterns can set one by one."""
    if piece.form != "per-expert" or not settings.patterned:
        return set()
    names = map(Pair(in_model(piece.name)).of_expert, range(site.experts))
    return {
        settings.rank_and_scale(name) for name in names if not piece.absent_experts or settings.targets_module(name)
    }


def _rank_problem(site: Site, piece: Piece, settings: Settings) -> Problem | None:
    ranks = {piece.rank, *(rank for rank, _ in _expert_settings(site, piece, settings))}
    return None if ranks == {settings.rank} else ("refused", "every tensor must have the rank r")


def _row_problem(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    if has_alternating_rows(site) and piece.layout != site.fused:
        return "misread", "on this model class it needs one gate_up_proj, with rows [gate; up]"
    if "q_gate" in piece.layout.parts and settled(adapter, "row order") == "megatron":
        return "misread", "its rows are in Megatron's order"
    return None


def _scale_problem(site: Site, piece: Piece, settings: Settings, alpha: object) -> Problem | None:
    if not isinstance(alpha, int | float):
        return None  # the config is refused
    if alpha == 0:
        return "dropped", "it scales by the config's lora_alpha, which is 0"
    scales = {piece.scale, *(scale for _, scale in _expert_settings(site, piece, settings))}
    if not all(math.isclose(scale, alpha / settings.rank) for scale in scales):
        return "misread", "it scales by the config's lora_alpha / r, and ignores rsLoRA and alpha_pattern"
    return None


def _judge_shared_factors(adapter: Adapter, verdict: Verdict) -> None:
    """Experts may share both the A of gate and up and the B of down, or neither, and no other factor."""
    factors = [
        (piece, "down" in piece.layout.parts, *_shared_factors(site, piece))
        for site, piece in pieces_of(adapter)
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
