"""ART's releases, and the LoRA modules that the trainer of each has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ....algebra.layout import Layout
from ....common import shell
from ....common.spelling import flag, option
from ....common.versions import Version, parse_version
from ....conversion.options import WriteOptions
from ....conversion.verdict import Problem
from ....errors import FindingKind, LoraBridgeError
from ....models.site import DELTA_NET, SHARED_EXPERT, Role, Site
from ....models.spec import ModelSpec
from .handlers import HANDLERS, Handler, ties_values_wrongly

ALPHA = 32  # a constant in every release: the trainer ignores the adapter's config
OLDEST, ONE_FILE, LAYOUTS, NEWEST = (0, 5, 18), (0, 5, 20), (0, 5, 22), (0, 5, 23)

_ADAPTED = {Role.QKV, Role.ATTENTION_OUT, *DELTA_NET, Role.MLP_IN, Role.MLP_OUT, Role.EXPERTS_IN, Role.EXPERTS_OUT}
_PARTS_NOT_ADAPTED = {"a", "b"}  # DeltaNet's two gates


def spelled(version: Version) -> str:
    """A release as its users write it."""
    return ".".join(map(str, version))


def command_for(version: Version, path: str) -> str:
    """The command that converts an adapter for another release."""
    release = spelled(version)
    options = [flag("to"), "art", flag("art_version"), release]
    return shell.join(["lora-bridge", "convert", path, f"{path}-{release}", *options])


@dataclass(frozen=True)
class Release:
    """A release of ART. One after the newest that we know is taken to be like that."""

    version: Version

    @staticmethod
    def of(options: WriteOptions) -> Release:
        """The one that the options name, or else the oldest."""
        version = parse_version(options.art_version) or OLDEST
        if version < OLDEST:
            raise LoraBridgeError(
                f"what ART {spelled(version)} loads is not known: the oldest known release is {spelled(OLDEST)}",
                f"Upgrade ART, and pass that release as {option('art_version')}.",
            )
        return Release(version)

    def __str__(self) -> str:
        return f"ART {spelled(self.version)}"

    @property
    def loads_one_file(self) -> bool:
        """Whether it has done away with shards."""
        return self.version >= ONE_FILE

    @property
    def notes(self) -> list[str]:
        """What a user must know about this choice."""
        return [f"{self} is taken to be like {spelled(NEWEST)}, the newest known"] if self.version > NEWEST else []

    def handler(self, spec: ModelSpec) -> Handler:
        """Its handler for this model. It raises if there is none."""
        handler = HANDLERS.get(spec.family)
        if handler and not (handler.in_0_5_18 or self.loads_one_file):
            advice = f"{spelled(ONE_FILE)} and later have one: pass {option('art_version', spelled(NEWEST))}."
            raise LoraBridgeError(f"{self} has no handler for {spec.family}", advice, kind=FindingKind.REFUSED)
        if handler is None or ties_values_wrongly(spec):
            model = f"{spec.family} without attention_k_eq_v" if handler else spec.family
            advice = f"Use {option('to', 'megatron')} for the plain shards."
            raise LoraBridgeError(f"{self} has no handler for {model}", advice, kind=FindingKind.REFUSED)
        return handler

    def modules(self, spec: ModelSpec, site: Site) -> Mapping[str, Layout]:
        """Its trainer's LoRA modules at the site, with their rows in transformers' order."""
        if site.role not in _ADAPTED and not (site.role in SHARED_EXPERT and self.loads_one_file):
            return {}
        modules = site.modules if HANDLERS[spec.family].fuses_experts else site.separate
        return {leaf: rows for leaf, rows in modules.items() if _PARTS_NOT_ADAPTED.isdisjoint(rows.parts)}

    def unsupported(self, spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
        """What it does with the adapter of a module, unless it applies it."""
        if site.experts or leaf in self.modules(spec, site):
            return None
        if site.role in SHARED_EXPERT:
            return "dropped", f"its trainer has no LoRA module there before {spelled(ONE_FILE)}"
        return "dropped", "its trainer has no LoRA module there"
