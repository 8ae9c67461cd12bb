"""Loading into a running model: plan on every rank, agree, and only then write. A recipe can do that as it starts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from ..adapter.adapter import Adapter, Omission, files_of, measure_omission, without_mtp
from ..adapter.compact import compact, compact_site
from ..adapter.extras import ExtraKind, RouterBias, refuse_extras
from ..architectures.site import Site
from ..common.errors import FindingKind, Findings, LiveModelError
from ..common.lazy import torch
from ..common.messages import listing, option
from ..common.notes import log_notes, skip_notes
from ..common.ranks import Ranks
from ..conversion.base_model import find_base
from ..conversion.options import (
    ExpertFc2,
    MergeOptions,
    ModelLike,
    ReadOptions,
    Rounding,
    WriteOptions,
    must_keep_update,
    pick,
    rounding_of,
)
from ..conversion.public import public
from ..conversion.slots import Fidelity, Kept
from ..megatron.bridge.recipe import recipe_for
from ..megatron.live.fill import FoldedSlice, RankReport, Writes, plan_fill
from ..megatron.live.folding import Folding, require_edits_placed
from ..megatron.live.lora_modules import find_lora_modules
from ..megatron.live.model import LocalModel, chunks_of, known_bases
from ..megatron.names import EXPERT_BIAS, module_of
from ..sources.opening import AdapterLike, open_one
from ..tools.table import live_loras
from ..weights.identity import require_unmerged
from ..weights.rounding import RoundingCost, rounding_lines, shares_by_kind
from ..weights.simplifying import simplified
from .display import Shown


@dataclass(frozen=True)
class Loading(Shown):
    """What `load_into_megatron` did, over all ranks.

    Attributes:
        kept: As for a conversion, or "folded". It is "lossy" if the model's dtype is narrower, or after exclusions.
        error: The largest relative error of any one module's update.
        unfilled: The LoRA modules and experts that the adapter has nothing for. Their B is now zero.
        lost: For a fold, the norm of the rounding error over the norm of the update.
        notes: What it found worth saying.
        share_kept, shares_kept: For a fold, as for a `Merge`.
    """

    kept: Kept | Literal["folded"]
    error: float
    unfilled: tuple[str, ...]
    lost: float = 0.0
    notes: tuple[str, ...] = ()
    share_kept: float = 1.0
    shares_kept: Mapping[str, float] = field(default_factory=dict)

    def summary(self) -> list[str]:
        """What was kept."""
        if self.kept == "folded":
            return rounding_lines(self.share_kept, self.shares_kept, self.lost)
        return [f"kept: {self.kept} (largest relative error {self.error:.2g})"]


@public
def load_into_megatron(
    chunks: Any,
    adapter: AdapterLike,
    *,
    model: ModelLike | None = None,
    fold: bool = False,
    rounding: Rounding = "dithered",
    lossy: bool = False,
    expert_fc2: ExpertFc2 | None = None,
    group: Any = None,
) -> Loading:
    """Fill the LoRA modules of a running Megatron model. Every rank of the group must call it.

    It checks everything on every rank before it writes, and one rank's refusal raises on all.

    Args:
        chunks: The Megatron model, or its list of pipeline chunks.
        adapter: A folder, a file, a hub id, a PeftModel or an open adapter.
        model: The base model's folder, hub id or config, if the adapter does not name it.
        fold: Apply the adapter to the base weights of a model that has no LoRA modules, as a merge would.
        rounding, lossy: For a fold, as for `merge`.
        expert_fc2: As for `open_adapter`, but of the running model.
        group: A torch.distributed group that spans the model. By default, all ranks.

    >>> loading = lora_bridge.load_into_megatron(chunks, "adapter", model="base")
    >>> loading.kept, loading.unfilled
    ('same update', ())
    """
    ranks = Ranks.group_or_world(group)
    merging = pick(MergeOptions, {"rounding": rounding, "lossy": lossy}) if fold else None
    with torch.no_grad():
        with ranks.explaining("The model is untouched on every rank."):
            opened = ranks.each(lambda: open_for_loading(adapter, model, fold))
            local = ranks.each(lambda: LocalModel(chunks, opened.spec))
            plan, foreign = ranks.each(
                lambda: _plan(local, opened, merging, pick(ReadOptions, {"expert_fc2": expert_fc2}))
            )
            writes = _finish_folding(plan, ranks) if isinstance(plan, Folding) else plan
            writes.report.unfilled += [f"{name} (not known, and left as it is)" for name in foreign]
            ranks.each(lambda: _plan_router_biases(local, opened, writes))
            reports = ranks.together(lambda: writes.report)
            placed = without_mtp(opened, {site for report in reports for site, _ in report.places}.__contains__)
            ranks.together(lambda: _require_a_place_for_all(placed, reports, fold))
            if merging and must_keep_update(merging):
                cost = RoundingCost.total(folded.cost for folded in _folded_slices(reports).values())
                cost.require_update_above_noise("Load it into LoRA modules, or fold it into a model in float32.")
            omission = ranks.together(lambda: measure_omission(opened) if ranks.index == 0 else Omission())[0]
        with ranks.explaining("The model is partly written: load it again."):
            ranks.together(writes.run)
    known_bases[chunks_of(chunks)[0]] = find_base(opened.spec.config, opened.config)._replace(location=opened.base)
    loading = _summarise(placed, reports, omission, fold)
    if ranks.index:
        skip_notes(loading.notes)
    return loading


def open_for_loading(source: AdapterLike, model: ModelLike | None, fold: bool) -> Adapter:
    """It raises if the adapter has something that a running model cannot be given."""
    opened = open_one(source, pick(ReadOptions, {"model": model}))
    adapter = simplified(opened, most_rows=0) if fold else simplified(opened)
    log_notes(adapter.notes)
    unheld = [e for e in adapter.extras if not fold or e.kind is ExtraKind.DECOMPOSING_INIT or e in files_of(adapter)]
    refuse_extras((extra for extra in unheld if not isinstance(extra, RouterBias)), "Megatron")
    require_unmerged(adapter)
    return adapter


def _plan(
    local: LocalModel, adapter: Adapter, merging: MergeOptions | None, options: ReadOptions
) -> tuple[Folding | Writes, Sequence[str]]:
    adapter = _without_router_biases(adapter)
    modules, foreign = find_lora_modules(local, live_loras(), options.get("expert_fc2"))
    if merging and (modules or foreign):
        raise LiveModelError("the model has LoRA modules, and fold=True would go around them", "Drop fold=True.")
    return Folding(adapter, local, rounding_of(merging)) if merging else plan_fill(adapter, modules), foreign


def _without_router_biases(adapter: Adapter) -> Adapter:
    return replace(adapter, extras=[extra for extra in adapter.extras if not isinstance(extra, RouterBias)])


def _plan_router_biases(local: LocalModel, adapter: Adapter, writes: Writes) -> None:
    edits = {extra.router: extra for extra in adapter.extras if isinstance(extra, RouterBias)}
    for place, bias in local.router_biases() if edits else ():
        if edit := edits.get(place.site):
            writes.report.add_place(place.site, [EXPERT_BIAS], place.experts)
            writes.steps.append(partial(bias.copy_, edit.load(None).flatten()))


def _finish_folding(folding: Folding, ranks: Ranks) -> Writes:
    squares = ranks.together(folding.squares)
    return ranks.each(lambda: folding.writes(squares))


def _require_a_place_for_all(adapter: Adapter, reports: Sequence[RankReport], fold: bool) -> None:
    """Every part of the adapter must have found its place, for every expert, on some rank."""
    everyone, findings = RankReport(), Findings()
    for report in reports:
        for (site, part), experts in report.places.items():
            everyone.add_place(site, [part], experts)
    if not everyone.places and not fold:
        advice = "Apply Bridge's or ART's LoRA first, or pass fold=True to add the update to the base weights."
        raise LiveModelError("the model has no LoRA modules", advice)
    for site, pieces in adapter.pieces.items():
        homeless = {part for part in site.outputs.parts if len(everyone.places.get((site, part), ())) < site.batch}
        # Zeros that only fill a gap need no place, and compacting drops them.
        strays = compact_site(site, [piece for piece in pieces if not homeless.isdisjoint(piece.layout.parts)])
        homeless &= {part for piece in strays for part in piece.layout.parts}
        for leaf in (leaf for leaf, rows in site.separate.items() if not homeless.isdisjoint(rows.parts)):
            module = module_of(adapter.spec, site).name
            findings.add(
                FindingKind.COVERAGE,
                f"the adapter changes {site.name(leaf)}, but the model's {module} has no place for it",
                f"Target it and pass every pipeline chunk, or use {option('exclude', site.name_in_layer(leaf))}.",
                group=(site.role, leaf),
            )
    for extra in adapter.extras:
        if isinstance(extra, RouterBias) and (extra.router, EXPERT_BIAS) not in everyone.places:
            findings.add(FindingKind.COVERAGE, f"the model has no place for {extra.name}", "Pass every pipeline chunk.")
    require_edits_placed(_without_router_biases(adapter), everyone, findings)
    findings.raise_any()


def _summarise(adapter: Adapter, reports: Sequence[RankReport], omission: Omission, fold: bool) -> Loading:
    fidelity = Fidelity.combined(report.fidelity for report in reports)
    fidelity.add_source(adapter, omission)
    slices = _folded_slices(reports)
    by_matrix: dict[tuple[Site, str, int], list[FoldedSlice]] = {}
    for (site, leaf, expert, _), folded in slices.items():
        by_matrix.setdefault((site, leaf, expert), []).append(folded)
    for of_matrix in by_matrix.values():
        update, gap, _ = RoundingCost.total(folded.cost for folded in of_matrix)
        if gap:
            fidelity.errors.append(math.sqrt(gap / max(update, math.fsum(folded.change for folded in of_matrix))))
    cost = RoundingCost.total(folded.cost for folded in slices.values())
    shares = shares_by_kind((site.name_in_layer(leaf), folded.cost) for (site, leaf, *_), folded in slices.items())
    unfilled = tuple(dict.fromkeys(name for report in reports for name in report.unfilled))
    notes = [*adapter.notes, *omission.notes, *cost.notes()]
    if unfilled:
        notes.append(f"the adapter has nothing for {len(unfilled)} LoRA modules: {listing(unfilled, 4)}")
    kept: Kept | Literal["folded"] = "folded" if fold else fidelity.kept
    return Loading(kept, fidelity.error, unfilled, cost.noise, tuple(notes), cost.share_kept, shares)


def _folded_slices(reports: Sequence[RankReport]) -> dict[tuple[Site, str, int, int], FoldedSlice]:
    """Replicas count once."""
    return {key: folded for report in reports for key, folded in report.folded.items()}


@public
def set_up_recipe(cfg: Any, adapter: AdapterLike, *, model: ModelLike | None = None) -> None:
    """Make one of Megatron-Bridge's recipes train on from an adapter. Call it after all other changes to the recipe.

    It sets `cfg.peft` to the least LoRA that holds the adapter, and has the model filled once Bridge has built it. A
    job that has a checkpoint of its own resumes from that, and is not filled.

    Args:
        cfg: The recipe's `ConfigContainer`.
        adapter: A folder, a file, a hub id, a PeftModel or an open adapter.
        model: The base model's folder, hub id or config, if the adapter does not name it.

    >>> lora_bridge.set_up_recipe(cfg, "adapter")
    """
    from megatron.bridge.package_info import __version__ as bridge_version
    from megatron.bridge.peft.utils import create_peft
    from megatron.bridge.training.utils.checkpoint_utils import checkpoint_exists

    opened = open_for_loading(adapter, model, fold=False)
    layout = WriteOptions(tp=cfg.model.tensor_model_parallel_size, bridge_version=bridge_version)
    recipe = recipe_for(compact(opened), layout, held=opened.extras)
    cfg.peft = create_peft({"type": recipe.choice.type, **recipe.lora})
    for name, value in recipe.model.items():
        setattr(cfg.model, name, value)
    if recipe.new_base:
        cfg.checkpoint.pretrained_checkpoint = recipe.pretrained_checkpoint
        record = getattr(cfg.model, "extra_checkpoint_metadata", None) or vars(cfg.model)
        record.update(hf_model_id=recipe.new_base, hf_model_revision=None)
    if checkpoint_exists(cfg.checkpoint.save):
        cfg.checkpoint.load = cfg.checkpoint.save

    def fill(chunks: Any) -> Any:
        # A resumed job needs it too if its own checkpoint lacks the routers' biases. The trainer loads the rest later.
        if opened.extras or not checkpoint_exists(cfg.checkpoint.load):
            load_into_megatron(chunks, opened)
        return chunks

    if hasattr(cfg.model, "post_wrap_hooks"):  # a builder's config
        cfg.model.post_wrap_hooks.append(fill)
    else:
        cfg.model.register_post_wrap_hook(fill)
