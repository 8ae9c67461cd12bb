"""The ways in which an adapter changes the base's tensors, besides by low-rank updates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..common.spelling import operation, option
from ..models.names import ParsedName
from ..models.site import EMBEDDINGS, Role, Site
from .adapter import Adapter
from .extras import BASE_WEIGHTS, ExtraFile, ExtraKind, ExtraTensor


@dataclass(frozen=True, kw_only=True)
class Replacement(ExtraTensor):
    """The whole tensor: as it was trained, or as PEFT copied it from the base. Any low-rank update comes on top."""

    @property
    def is_copy(self) -> bool:
        """Whether it is the base's own parameter, and no copy that PEFT made to train. Then a tie holds for it."""
        return self.kind in BASE_WEIGHTS


@dataclass(frozen=True, kw_only=True)
class RouterBias(Replacement):
    """The bias by which a router balances its experts. Megatron moves it at each step, even under LoRA.

    Attributes:
        router: Whose it is.
        is_frozen: The run's settings say that training did not move it.
    """

    router: Site
    is_frozen: bool = False

    @property
    def way_out(self) -> str:
        """Only the base's own bias can show that it has not moved."""
        return (
            f"Megatron moves it unless moe_router_bias_update_rate is 0. Merged weights keep it ({operation('merge')})"
            f", and it is dropped if {option('model')} is a folder whose weights have the same. With "
            f"{option('exclude', self.exclude)}, the model picks other experts than it did in training."
        )


@dataclass(frozen=True, kw_only=True)
class SetRows(ExtraTensor):
    """New values for the rows of these tokens."""

    indices: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Magnitude(ExtraTensor):
    """DoRA's: the norm that each output's weights have in the end."""


@dataclass(frozen=True, kw_only=True)
class BiasUpdate(ExtraTensor):
    """A vector that is added to a bias, times the scale of its module's LoRA."""

    scale: float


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
    own = [edit for edit in _on_vocabulary(adapter) if not _is_copy(edit)]
    scalings = [(piece.rank, piece.scale) for site, piece in adapter.each_piece() if site.role in EMBEDDINGS]
    # With this flag, the head's factors are the embedding's, though patterns may still give it another scale.
    pairs_are_tied = len(scalings) == 2 == 2 * len(set(scalings)) and adapter.config.get("ensure_weight_tying")
    is_alike = (pairs_are_tied or not scalings) and all(_reaches_both(adapter, edit) for edit in own)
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
