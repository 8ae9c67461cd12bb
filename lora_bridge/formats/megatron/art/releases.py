"""ART's releases, and the LoRA modules that the trainer of each has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ....adapter import Adapter
from ....algebra.layout import Layout
from ....common.spelling import option
from ....common.versions import Version, dotted
from ....conversion.options import WriteOptions
from ....conversion.releases import choose_release, release_needed
from ....conversion.verdict import Problem
from ....errors import FindingKind, LoraBridgeError
from ....models.site import DELTA_NET, SHARED_EXPERT, Role, Site
from ....models.spec import ModelSpec
from .handlers import HANDLERS, Handler, ties_values_wrongly

ALPHA = 32  # a constant in every release: the trainer ignores the adapter's config
OLDEST, ONE_FILE, LAYOUTS, NEWEST = (0, 5, 18), (0, 5, 20), (0, 5, 22), (0, 5, 23)

_ADAPTED = {Role.QKV, Role.ATTENTION_OUT, *DELTA_NET, Role.MLP_IN, Role.MLP_OUT, Role.EXPERTS_IN, Role.EXPERTS_OUT}
_PARTS_NOT_ADAPTED = {"a", "b"}  # DeltaNet's two gates


@dataclass(frozen=True)
class ArtRelease:
    """A release of ART. One after the newest that we know is taken to be like that.

    Attributes:
        version: Its number.
        is_assumed: Nothing told which release it is.
    """

    version: Version
    is_assumed: bool = False

    @staticmethod
    def of(options: WriteOptions) -> ArtRelease:
        """The one that is to load the adapter."""
        version, is_assumed = choose_release(options.get("art_version"), "openpipe-art", NEWEST)
        if version < OLDEST:
            raise LoraBridgeError(
                f"what ART {dotted(version)} loads is not known: the oldest known release is {dotted(OLDEST)}",
                f"Upgrade ART, and pass that release as {option('art_version')}.",
            )
        return ArtRelease(version, is_assumed)

    def __str__(self) -> str:
        return f"ART {dotted(self.version)}"

    @property
    def is_oldest(self) -> bool:
        """Whether it is as 0.5.18, whose trainer has a constant rank and needs every one of its modules."""
        return self.version < ONE_FILE

    @property
    def is_judged(self) -> bool:
        """Whether its own code has been run on what we write."""
        return self.version in (OLDEST, NEWEST)

    @property
    def notes(self) -> list[str]:
        """What a user must know about this choice."""
        judged = f"only {dotted(OLDEST)} and {dotted(NEWEST)} have been run"
        return [] if self.is_judged else [f"{self} is unproved: {judged}"]

    def require_settled(self, adapter: Adapter) -> None:
        """Raise if nothing tells the release, and the oldest would pass over some of this adapter."""
        is_partial = any(site.role in SHARED_EXPERT for site in adapter.pieces)
        if self.is_assumed and is_partial and self.handler(adapter.spec).in_0_5_18:
            difference = f"before {dotted(ONE_FILE)}, it drops the shared experts' LoRA with no error"
            raise release_needed(
                "ART",
                "art_version",
                difference,
                [dotted(OLDEST), f"a later one, as {dotted(NEWEST)}"],
            )

    def handler(self, spec: ModelSpec) -> Handler:
        """Its handler for this model. It raises if there is none."""
        handler = HANDLERS.get(spec.family)
        if handler and self.is_oldest and not handler.in_0_5_18:
            advice = f"{dotted(ONE_FILE)} and later have one: pass {option('art_version', dotted(NEWEST))}."
            raise LoraBridgeError(f"{self} has no handler for {spec.family}", advice, kind=FindingKind.REFUSED)
        if handler is None or ties_values_wrongly(spec):
            model = f"{spec.family} without attention_k_eq_v" if handler else spec.family
            advice = f"Use {option('to', 'megatron')} for the plain shards."
            raise LoraBridgeError(f"{self} has no handler for {model}", advice, kind=FindingKind.REFUSED)
        return handler

    def modules(self, spec: ModelSpec, site: Site) -> Mapping[str, Layout]:
        """Its trainer's LoRA modules at the site, with their rows in transformers' order."""
        if site.tower or (site.role not in _ADAPTED and (site.role not in SHARED_EXPERT or self.is_oldest)):
            return {}
        modules = site.modules if HANDLERS[spec.family].fuses_experts else site.separate
        return {leaf: rows for leaf, rows in modules.items() if _PARTS_NOT_ADAPTED.isdisjoint(rows.parts)}

    def unsupported(self, spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
        """What it does with the adapter of a module, unless it applies it."""
        if (site.experts and not site.tower) or leaf in self.modules(spec, site):
            return None
        if site.role in SHARED_EXPERT:
            return "dropped", f"its trainer has no LoRA module there before {dotted(ONE_FILE)}"
        return "dropped", "its trainer has no LoRA module there"
