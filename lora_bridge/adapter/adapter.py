"""An adapter: its pieces by site, what else holds in the trained model, and what is known of its source."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..algebra.lora import Lora
from ..architectures.names import ParsedName
from ..architectures.site import EMBEDDINGS, Role, Site
from ..architectures.spec import MTP, ModelSpec
from ..common.errors import Allowance, LoraBridgeError
from ..common.lazy import torch
from ..common.messages import percent
from ..common.notes import Note
from .extras import Extra, ExtraFile, ExtraKind, ExtraTensor, Replacement, RouterBias, SetRows
from .piece import Change, Piece

Orientation = Literal["standard", "transposed"]
ExpertPacking = Literal["rank-major", "by-expert"]
RowOrder = Literal["hf", "megatron"]
LayerNumbering = Literal["hf", "hybrid"]


@dataclass
class StoredLayout:
    """How a source holds its factors. A field is None where nothing in the source depends on it.

    Attributes:
        kind: One set of whole tensors, a file for each rank, or a distributed checkpoint.
        orientation: Of fused experts.
        packing: Of the B of fused experts.
        row_order: Of the modules whose rows transformers and Megatron order differently.
        layer_numbering: Of Megatron's own modules.
        nesting_reversed: The wrapper of the experts' first projection holds that of their second, unlike PEFT's.
        expert_keys: Its experts are fused under PEFT's keys but left with three axes, or under a trainer's own keys.
        like_peft: Its keys and its config are of PEFT's kind, if it is whole.
        saved_by_peft: PEFT itself saved it, or we did for PEFT. Its keys then show the class that was wrapped.
    """

    kind: Literal["whole", "shards", "checkpoint"] = "whole"
    orientation: Orientation | None = None
    packing: ExpertPacking | None = None
    row_order: RowOrder | None = None
    layer_numbering: LayerNumbering | None = None
    nesting_reversed: bool = False
    expert_keys: Literal["fused in 3-D", "native"] | None = None
    like_peft: bool = True
    saved_by_peft: bool = False


class Evidence(NamedTuple):
    """For people to read: the answer to a question of layout, and how we know."""

    value: str
    evidence: str


@dataclass
class LeftOut:
    """What exclusions took from a source.

    Attributes:
        updates: Functions that load it.
        unmeasured: There was more, which is no low-rank update that we can read.
    """

    updates: list[Callable[[], Lora]] = field(default_factory=list)
    unmeasured: bool = False


@dataclass(frozen=True)
class Origin:
    """Where an adapter's values are. All of these may be None.

    Attributes:
        given: The folder or file that the user named.
        folder: The adapter's folder.
        weights: The one file in it that was read, unless it is shards or a checkpoint.
        model_folder: The folder of its base's config.
        device: That of its tensors, if they are in memory.
        other_folders: Those of the other adapters, if it is a sum.
        live_config: That of the running model that it is in.
        step: The training step at which it was copied from that model.
    """

    given: Path | None = None
    folder: Path | None = None
    weights: Path | None = None
    model_folder: Path | None = None
    device: torch.device | None = None
    other_folders: Sequence[Path] = ()
    live_config: Mapping[str, Any] | None = None
    step: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    """An adapter whose shapes have been held against its model's config. It goes wherever a path does.

    Get one from `open_adapter` or `from_megatron`. Only these attributes and `describe` are public.

    Attributes:
        format: The format that it was read from.
        notes: What reading it found worth saying.
    """

    format: str
    spec: ModelSpec
    pieces: Mapping[Site, Sequence[Piece]]  # in the model's order
    config: Mapping[str, Any] = field(default_factory=dict)  # its adapter_config.json
    extras: Sequence[Extra] = ()
    stored: StoredLayout = field(default_factory=StoredLayout)
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    notes: Sequence[Note] = ()
    left_out: LeftOut = field(default_factory=LeftOut)
    changes: frozenset[Change] = frozenset()  # what reading and compacting did to its values
    origin: Origin = Origin()
    base: str | None = None  # the folder or hub id from which this machine gets its base
    is_base_new: bool = False  # that base is being written with it, and so is not what a recipe names
    is_extracted: bool = False  # it was made for one target from the base's own weights, and cannot be simplified
    allowed: frozenset[Allowance] = frozenset()  # the refusals that the user has overridden
    reopen: Callable[[], Adapter] | None = None  # reads its source again, as that is by then

    def __repr__(self) -> str:
        return f"<Adapter: {self.format}, {self.spec.family}, {sum(map(len, self.pieces.values()))} modules>"

    def describe(self) -> dict[str, Any]:
        """What it is and how we know, from headers alone. `lora-bridge inspect --json` prints this.

        >>> facts = lora_bridge.open_adapter("adapter").describe()
        >>> facts["family"], facts["layout"]["orientation"]["value"]
        ('qwen3_moe', 'standard')
        """
        modules: dict[tuple[object, ...], dict[str, Any]] = {}
        parameters = 0
        for site, piece in self.each_piece():
            name = " + ".join(map(site.name_in_layer, site.leaves(piece.layout)))
            facts = {"name": name, "rank": piece.rank, "scale": piece.scale, "dtype": piece.dtype}
            facts["experts"] = site.experts
            alike = modules.setdefault(tuple(facts.values()), facts | {"layers": []})
            if site.layer is not None:
                alike["layers"].append(site.layer)
            parameters += (site.batch - piece.absent_experts) * piece.rank * (site.inputs + piece.layout.rows)
        return {
            "format": self.format,
            "family": self.spec.family,
            "base_model": self.config.get("base_model_name_or_path"),
            "parameters": parameters,
            "layout": {question: answer._asdict() for question, answer in self.evidence.items()},
            "modules": list(modules.values()),
            "other": [{"name": extra.name, "kind": extra.kind.value} for extra in self.extras],
            "notes": [note.with_flags for note in self.notes],
        }

    def noting(self, *notes: str) -> Adapter:
        """The same adapter, with these notes after its own."""
        return replace(self, notes=[*self.notes, *map(Note, notes)])

    def each_piece(self) -> Iterator[tuple[Site, Piece]]:
        """Every piece with its site, in the model's order."""
        return ((site, piece) for site, pieces in self.pieces.items() for piece in pieces)

    def pieces_beside(self, site: Site) -> list[Piece]:
        """Those under the site's parent module, its own among them."""
        return [piece for sibling in self.spec.siblings(site) for piece in self.pieces.get(sibling, ())]

    def parts_beside(self, site: Site) -> set[str]:
        """The parts that are adapted under the site's parent module."""
        return {part for piece in self.pieces_beside(site) for part in piece.layout.parts}

    def has_all_parts_beside(self, site: Site) -> bool:
        """Whether every part under the site's parent module is adapted."""
        return self.parts_beside(site) == {part for other in self.spec.siblings(site) for part in other.outputs.parts}

    def is_stored_in_other_order(self, site: Site, piece: Piece) -> bool:
        """Whether the source holds the piece's rows in another order than transformers' module has them."""
        in_transformers = {**site.aliases, **site.modules}.get(piece.leaf, piece.layout)
        return piece.permutation is not None or (
            self.stored.row_order == "megatron" and in_transformers != piece.layout
        )

    @property
    def adapts_experts(self) -> bool:
        """Whether it changes any routed expert."""
        return any(site.experts for site in self.pieces)


def edits_of(adapter: Adapter) -> list[ExtraTensor]:
    """What holds in the trained model: one replacement of each tensor, and on both sides of a tie what reached both."""
    chosen: dict[object, ExtraTensor] = {}
    # PEFT saves a trained embedding under two keys, and the frozen one beside it. It loads the shortest.
    for edit in sorted(_tensors(adapter), key=lambda edit: (_is_copy(edit), len(edit.name))):
        chosen.setdefault((type(edit), edit.module or edit.tensor), edit)
    for edit in _across_the_tie(adapter) if adapter.spec.tied else ():
        chosen.setdefault((type(edit), edit.module), edit)
    return list(chosen.values())


def files_of(adapter: Adapter, kind: ExtraKind | None = None) -> list[ExtraFile]:
    """The files that travel with it: all, or those of one kind."""
    return [extra for extra in adapter.extras if isinstance(extra, ExtraFile) and kind in (None, extra.kind)]


def unties(adapter: Adapter) -> bool:
    """Whether a head that is tied to the embedding ends up different from it."""
    trained = [edit for edit in _on_vocabulary(adapter) if not _is_copy(edit)]
    scalings = [(piece.rank, piece.scale) for site, piece in adapter.each_piece() if site.role in EMBEDDINGS]
    # With this flag, the head's factors are the embedding's, though patterns may still give it another scale.
    pairs_are_tied = len(scalings) == 2 == 2 * len(set(scalings)) and adapter.config.get("ensure_weight_tying")
    is_alike = (pairs_are_tied or not scalings) and all(_reaches_both(adapter, edit) for edit in trained)
    return adapter.spec.tied and not is_alike


def _tensors(adapter: Adapter) -> list[ExtraTensor]:
    return [extra for extra in adapter.extras if isinstance(extra, ExtraTensor)]


def _on_vocabulary(adapter: Adapter) -> list[ExtraTensor]:
    return [edit for edit in _tensors(adapter) if edit.module and edit.module.site.role in EMBEDDINGS]


def _is_copy(edit: ExtraTensor) -> bool:
    return isinstance(edit, Replacement) and edit.is_copy


def _reaches_both(adapter: Adapter, edit: ExtraTensor) -> bool:
    """On a tied model, whether PEFT gives this to the embedding and the head alike."""
    on_embedding = [e for e in _on_vocabulary(adapter) if e.module and e.module.site.role is Role.EMBEDDING]
    if isinstance(edit, SetRows):
        rows = {tuple(other.indices) for other in _on_vocabulary(adapter) if isinstance(other, SetRows)}
        return len(rows) == 1 and any(isinstance(other, SetRows) for other in on_embedding)
    is_trained = any(other.kind is ExtraKind.SAVED_MODULE for other in on_embedding)
    follows = isinstance(edit, Replacement) and is_trained and bool(adapter.config.get("ensure_weight_tying"))
    return follows or _is_copy(edit)


def _across_the_tie(adapter: Adapter) -> Iterator[ExtraTensor]:
    sides: list[Site] = [site for site in adapter.spec.sites if site.role in EMBEDDINGS]
    for edit in sorted(_on_vocabulary(adapter), key=_is_copy):
        for site in sides if _reaches_both(adapter, edit) else ():
            name = f"{adapter.spec.names.name(site, site.leaf)}.weight"
            yield replace(edit, module=ParsedName(site, site.modules[site.leaf]), tensor=name)


def adapts_mtp(adapter: Adapter) -> bool:
    """Whether it has a pair in such a layer."""
    return any(site.tower == MTP for site in adapter.pieces)


def without_mtp(adapter: Adapter, has_place: Callable[[Site], bool] = lambda _: False) -> Adapter:
    """The adapter for a target that lacks these layers, or that has a place for only some of their sites."""
    gone = {site for site in adapter.spec.sites if site.tower == MTP and not has_place(site)}
    pieces = {site: pieces for site, pieces in adapter.pieces.items() if site not in gone}
    if not (gone and pieces):
        return adapter
    if len(pieces) < len(adapter.pieces):
        adapter = adapter.noting(
            "left out the pairs of the MTP layers, which have no place here and no part in the logits"
        )
    return replace(
        adapter,
        spec=replace(adapter.spec, sites=tuple(site for site in adapter.spec.sites if site not in gone)),
        pieces=pieces,
        extras=[extra for extra in adapter.extras if not (isinstance(extra, RouterBias) and extra.router in gone)],
    )


@dataclass(frozen=True)
class Omission:
    """What the exclusions cost."""

    fraction: float = 0.0  # the norm of what was left out over that of the whole update, as far as it can be measured
    unmeasured: bool = False  # something else was left out too

    def __bool__(self) -> bool:
        return self.fraction > 0 or self.unmeasured

    @property
    def notes(self) -> list[str]:
        """What to tell the user about it."""
        notes = []
        if self.fraction:
            notes.append(f"this is lossy, as asked: {percent(self.fraction)} of the update's norm was left out")
        if self.unmeasured:
            notes.append("this counts as lossy: tensors were left out whose effect on the model cannot be measured")
        return notes


def measure_omission(adapter: Adapter) -> Omission:
    """Measure what exclusions took. This reads what was left out and, unless that is all zeros, what was kept."""
    lost, unmeasured = 0.0, adapter.left_out.unmeasured
    for load in adapter.left_out.updates:
        try:
            lost += _squared_norm([load])
        except LoraBridgeError:  # such as NaN, which may be why it was left out
            unmeasured = True
    if not lost:
        return Omission(0.0, unmeasured)
    return Omission(math.sqrt(lost / (lost + squared_norm(adapter))), unmeasured)


def squared_norm(adapter: Adapter) -> float:
    """That of the update of all its pairs."""
    return _squared_norm(partial(piece.load_all, site) for site, piece in adapter.each_piece())


def _squared_norm(loaders: Iterable[Callable[[], Lora]]) -> float:
    return math.fsum(float(load().norms().square().sum()) for load in loaders)
