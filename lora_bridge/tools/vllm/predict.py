"""What vLLM does with an adapter as it stands."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ...adapter.adapter import Adapter
from ...adapter.extras import Extra, ExtraTensor, is_under_a_pair
from ...adapter.permutations import ROTARY_HALVES
from ...adapter.piece import Piece
from ...architectures.names import for_each_expert
from ...architectures.site import Site
from ...architectures.spec import ModelSpec
from ...common.errors import FindingKind
from ...common.versions import Version
from ...conversion.options import WriteOptions
from ...conversion.verdict import (
    Outcome,
    Problem,
    Verdict,
    add_if_another_file,
    add_if_not_utf8,
    add_if_not_whole,
    add_unsupported,
)
from ...pairs.names import INNER, PREFIX, has_adapter_name
from ...pairs.read import WEIGHTS_FILES
from ...pairs.settings import Patterns
from ...storage.file_kinds import CONFIG_FILE
from .model_types import VllmClass, table, vllm_class
from .names import CLASSIFIER_HEADS, has_text_prefix, modules_of, name_of, served_name, split_at_layer
from .support import (
    MAX_LORA_RANKS,
    SKIPS_PRE_CLASSIFIER,
    caveats,
    class_in,
    head_name,
    held_in,
    is_judged,
    is_proved,
    release_of,
    require_settled,
    serve_flags,
    unproved_parts,
    unsupported,
    vllm_reorders,
)

_REQUIRED = ("r", "lora_alpha", "target_modules")
_FEATURES_THAT_IT_LACKS = ("use_dora", "lora_bias", "alora_invocation_tokens", "use_bdlora", "use_qalora")
_INITS_THAT_IT_TAKES = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
# It refuses the variants of LoRA that it knows of. Any other it runs as a plain LoRA.
KNOWN_VARIANTS = frozenset({*_FEATURES_THAT_IT_LACKS, "init_lora_weights"})


class VllmSettings:
    """How vLLM reads a config that we have accepted. Unlike us, it tells a null field from an absent one."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields
        self._ranks: Mapping[str, int] = fields.get("rank_pattern") or {}
        self._alphas: Mapping[str, float] = fields.get("alpha_pattern") or {}
        self._rank_patterns = Patterns("rank_pattern", self._ranks)
        self._alpha_patterns = Patterns("alpha_pattern", self._alphas)

    @property
    def patterned(self) -> bool:
        """Whether modules may differ in rank or scale."""
        return bool(self._ranks or self._alphas)

    @property
    def highest_rank(self) -> int:
        """What it holds against `--max-lora-rank`, whether or not any tensor has that rank."""
        return int(max([self._fields.get("r") or 1, *self._ranks.values()]))

    @property
    def has_alpha(self) -> bool:
        """Whether it can compute a scale. Any number will do, even 0."""
        alpha = self._fields.get("lora_alpha")
        return isinstance(alpha, float) or (isinstance(alpha, int) and abs(alpha) <= sys.float_info.max)

    def refusals(self, release: Version) -> Iterator[str]:
        """Each reason for which it raises an error, before it has looked at a tensor."""
        fields = self._fields
        yield from (f"it needs {field}" for field in _REQUIRED if field not in fields)
        if "lora_alpha" in fields and not self.has_alpha:
            yield "it needs a number as lora_alpha"
        if fields.get("bias", "none") != "none":
            yield 'it wants bias to be "none"'
        yield from (f"it does not take {field}" for field in _FEATURES_THAT_IT_LACKS if fields.get(field))
        init = fields.get("init_lora_weights")
        if isinstance(init, str) and init.lower() not in _INITS_THAT_IT_TAKES:
            yield f"it does not take init_lora_weights={init!r}"
        is_skipped = release >= SKIPS_PRE_CLASSIFIER and fields.get("task_type") in ("SEQ_CLS", "TOKEN_CLS")
        taken = (*CLASSIFIER_HEADS, *["pre_classifier"] * is_skipped)
        if any(module not in taken for module in fields.get("modules_to_save") or ()):
            yield "it wants modules_to_save to list nothing but a classifier's head"
        if not all(isinstance(rank, int) for rank in self._ranks.values()):
            yield "it wants the ranks in rank_pattern without a decimal point"

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """The rank and scale that vLLM gives a module as its key names it, or a parameter of fused experts."""
        rank_key, alpha_key = self._rank_patterns.first(name), self._alpha_patterns.first(name)
        rank = self._fields["r"] if rank_key is None else self._ranks[rank_key]
        alpha = self._fields["lora_alpha"] if alpha_key is None else self._alphas[alpha_key]
        return rank, alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)


ON_INVALID: Mapping[FindingKind, Outcome] = {
    FindingKind.RANK: "misread",
    FindingKind.FUSED_RANK: "misread",
    FindingKind.LAYER: "dropped",
    FindingKind.PATH: "dropped",
    FindingKind.NESTING: "dropped",
    FindingKind.MISSING_EXPERT: "refused",
    FindingKind.UNKNOWN_KEY: "refused",
}


def predict(adapter: Adapter, options: WriteOptions) -> Verdict:
    """What vLLM does with the adapter, given the flags in the verdict's notes."""
    verdict, settings = Verdict("vLLM"), VllmSettings(adapter.config)
    release = release_of(options)
    served = class_in(release.version, adapter.spec)
    served.require_lora("vLLM", adapter.spec)
    if add_if_not_whole(verdict, adapter):
        return verdict
    add_if_not_utf8(verdict, adapter)
    add_if_another_file(verdict, adapter, [*WEIGHTS_FILES, "adapter_model.pt"])
    if adapter.origin.folder and not (adapter.origin.folder / CONFIG_FILE).is_file():  # ours came from elsewhere
        verdict.add("refused", "this folder", f"it needs {CONFIG_FILE}")
    for reason in settings.refusals(release.version):
        verdict.add("refused", "the config", reason)
    head = held_in(release.version, adapter)
    for extra in adapter.extras:
        if extra not in head:
            _add_extra(verdict, extra)
        elif extra.name.split(".")[-2] != head_name(adapter.spec):
            verdict.add("refused", extra.name, "it wants a classifier's head under the key that PEFT saves")
    for site, piece in adapter.each_piece():
        if site.experts and served.fused_experts != vllm_class(adapter.spec).fused_experts:
            verdict.add_problem(piece.key, _problem_of_older_experts(adapter.spec, site, piece, served))
        else:
            _add_piece(verdict, adapter, site, piece, settings, release.version)
    if verdict.outcome == "applied":
        require_settled(release, adapter)
    if not is_judged(release.version):
        verdict.add("unproved", "this adapter", f"{release} has been run on a few model types at most")
        verdict.mendable = verdict.outcome != "unproved"
    if not is_proved(adapter):
        verdict.add_unproved(adapter.spec.family)
    for part in unproved_parts(adapter):
        verdict.add("unproved", part, f"it has not been run with one on a {adapter.spec.family} model")
        verdict.mendable = False
    rank = max(settings.highest_rank, *(piece.rank for _, piece in adapter.each_piece()))
    if rank > MAX_LORA_RANKS[-1]:
        verdict.add("refused", f"rank {rank}", f"it stops at {MAX_LORA_RANKS[-1]}")
    elif verdict.outcome == "applied":
        verdict.notes.append(f"serve it with {serve_flags(adapter, rank, release.version)}")
    if settings.patterned or adapter.config.get("use_rslora"):
        verdict.notes.append("vLLM 0.19 and 0.20 ignore rank_pattern, alpha_pattern and rsLoRA on experts")
    verdict.notes = list(dict.fromkeys([*verdict.notes, *caveats(adapter, release.version)]))
    return verdict


def _problem_of_older_experts(spec: ModelSpec, site: Site, piece: Piece, served: VllmClass) -> Problem | None:
    """In a release that wants a pair for each expert, where the newest wants them fused."""
    if (
        name_of(site, piece) in (served_name(spec, site, leaf, served) for leaf in site.separate)
        and piece.form != "fused"
    ):
        return None
    return "dropped" if served.renames else "refused", "this release wants a pair for each expert, under its own names"


def _add_extra(verdict: Verdict, extra: Extra) -> None:
    if is_under_a_pair(extra):  # `check` holds it against the base's
        return
    if isinstance(extra, ExtraTensor):
        verdict.add("refused", extra.name, f"it does not take {extra.kind.value}")
    elif KNOWN_VARIANTS.isdisjoint(extra.settings):
        verdict.add("misread", extra.name, f"it does not know {extra.kind.value}, and runs a plain LoRA")
    elif "init_lora_weights" in extra.settings and verdict.outcome != "refused":
        verdict.add(
            "misread", extra.name, "training has changed the base, and it adds the pairs to the one that it has"
        )


def _add_piece(
    verdict: Verdict, adapter: Adapter, site: Site, piece: Piece, settings: VllmSettings, release: Version
) -> None:
    in_release = partial(unsupported, release=release)
    if site.tower and add_unsupported(verdict, adapter, site, piece, in_release):
        return
    misnamed = _key_problem(adapter.spec, site, piece)
    verdict.add_problem(piece.key, misnamed)
    # Even under a wrong name, since the command that mends the adapter must leave these out.
    add_unsupported(verdict, adapter, site, piece, in_release)
    if misnamed:
        return
    verdict.add_problem(piece.key, _layout_problem(adapter, site, piece) or _scale_problem(site, piece, settings))
    if adapter.spec.multimodal and has_text_prefix(adapter.spec, site, piece):
        verdict.notes.append("vLLM 0.19 and 0.20 silently drop keys without language_model on this model class")


def _key_problem(spec: ModelSpec, site: Site, piece: Piece) -> Problem | None:
    if has_adapter_name(piece.key):
        return "refused", "its keys hold the adapter's name"
    if site.experts and piece.form != "fused" and (piece.form == "stacked" or vllm_class(spec).fused_experts):
        return "refused", _wanted_experts(spec)
    if piece.leaf == site.leaf and site.name_in_layer(site.leaf) in vllm_class(spec).cuts:
        return table()[spec.family].outcome(site.name_in_layer(site.leaf)), "it wants a pair for each projection there"
    return _name_problem(spec, site, piece)


def _name_problem(spec: ModelSpec, site: Site, piece: Piece) -> Problem | None:
    """It refuses a leaf that it does not know, and skips a known one whose path leads nowhere."""
    ours = [split_at_layer(site, served_name(spec, site, leaf)) for leaf in modules_of(spec, site)]
    stack, module = split_at_layer(site, name_of(site, piece))
    if (stack, module) in ours:
        return None
    served = vllm_class(spec)
    if site.tower or not served.takes:
        return "unproved", "the names under which this model class finds its modules are not on record"
    leaves = {
        name.rpartition(".")[2] for name in (*site.separate, *site.stored, *(served_name for _, served_name in ours))
    }
    if piece.form != "fused" and (piece.leaf not in leaves or served.outcome(module) == "refused"):
        wanted = "a module each for an expert's gate, up and down" if site.experts else "other modules than this"
        return "refused", f"it wants {wanted}"
    known = [
        served_name
        for served_name in (*served.takes, *(served_name for _, served_name in ours))
        if served_name.rpartition(".")[2] in leaves
    ]
    has_parent = module.rpartition(".")[0] in (served_name.rpartition(".")[0] for served_name in known)
    if stack not in (ours[0][0], *served.stacks) or not has_parent or served.outcome(module) == "dropped":
        return "dropped", "this model class has no module at that path"
    return None


def _layout_problem(adapter: Adapter, site: Site, piece: Piece) -> Problem | None:
    spec, stored = adapter.spec, adapter.stored
    takes_fused = vllm_class(spec).fused_experts and stored.orientation == "standard" and not stored.nesting_reversed
    if piece.form == "fused" and not takes_fused:
        return "refused", _wanted_experts(spec)
    if site.experts and (piece.absent_experts or not adapter.has_all_parts_beside(site)):
        return "refused", "every expert of a layer needs gate, up and down"
    if piece.form == "fused" and stored.packing == "by-expert" and piece.rank > 1:
        return "misread", "its B is packed by expert"
    if piece.permutation is ROTARY_HALVES and vllm_reorders(spec, site, piece.layout):
        return None
    if adapter.is_stored_in_other_order(site, piece):
        return "misread", "its rows are not in transformers' order"
    if vllm_reorders(spec, site, piece.layout):
        return "misread", "it reorders the base rows of q and k, but not the adapter's"
    return None


def _scale_problem(site: Site, piece: Piece, settings: VllmSettings) -> Problem | None:
    """It knows nothing of a stated alpha, and holds patterns against a key's name, which is not always PEFT's."""
    if not settings.has_alpha:
        return None
    names = [piece.name.removeprefix(PREFIX)]
    if piece.form == "fused":
        names = [f"{names[0].removesuffix(INNER)}.{site.leaf}"]
    elif site.experts and settings.patterned:
        names = for_each_expert(names[0], range(site.experts))
    scalings = set(map(settings.rank_and_scale, names))
    if len({rank for rank, _ in scalings}) > 1:
        return "refused", "it wants one rank for all the experts of a projection"
    _, scale = max(scalings)  # as in a piece whose experts differ
    if math.isclose(scale, piece.scale, rel_tol=1e-9):
        return None
    return "misread" if scale else "dropped", "the config, as it reads it, gives another scale"


def _wanted_experts(spec: ModelSpec) -> str:
    form = "fused, in the standard orientation" if vllm_class(spec).fused_experts else "as a pair for each expert"
    return f"this model class wants experts {form}"
