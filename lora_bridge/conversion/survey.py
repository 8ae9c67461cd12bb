"""What a server's own loader was seen to do with an adapter on each module of a tiny model. `./dev servers` looks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from ..architectures.config import Config
from ..architectures.names import start_of_experts
from ..architectures.site import UNCOMMON, Site
from ..architectures.spec import ModelSpec
from ..common.errors import FindingKind, LoraBridgeError
from ..common.messages import operation
from .verdict import Outcome, Problem

_REASONS: Mapping[Outcome, str] = {
    "refused": "this model class has no LoRA for that module",
    "dropped": "it loads the tensors, but this model class has no place for them",
    "misread": "this model class puts the tensors beside other base rows than they are for",
}


class Survey(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of a server's model classes. The modules are named from their layer on, and none is if it was not built.

    Attributes:
        takes_lora: It can be started with LoRA at all.
        architecture: The class that the config named, if it was built.
        language_model: The type of the one that it was built with, in a multimodal model.
        takes: Modules whose factors it puts beside the base rows that they belong to.
        refuses: Modules for whose factors it raises an error.
        drops: Modules whose factors it loads, and puts nowhere.
        misreads: Modules whose factors it puts beside other rows.
    """

    takes_lora: bool = True
    architecture: str = ""
    language_model: str = ""
    takes: tuple[str, ...] = ()
    refuses: tuple[str, ...] = ()
    drops: tuple[str, ...] = ()
    misreads: tuple[str, ...] = ()

    def was_built_as(self, spec: ModelSpec) -> bool:
        """Whether its modules were seen on such a model. Many multimodal types hold any language model."""
        is_alike = architecture(spec) in ("", self.architecture) and language_model(spec) == self.language_model
        return bool(self.takes) and (is_alike or spec.source == "family")

    def outcome(self, module: str) -> Outcome:
        """What it did with the module's factors, or "unproved" if it was given none."""
        seen: dict[Outcome, tuple[str, ...]] = {
            "applied": self.takes,
            "refused": self.refuses,
            "dropped": self.drops,
            "misread": self.misreads,
        }
        return next((outcome for outcome, modules in seen.items() if module in modules), "unproved")

    def problem(self, spec: ModelSpec, site: Site, module: str) -> Problem | None:
        """Why an adapter on one of the site's modules cannot be exported."""
        outcome = self.outcome(module)
        if outcome in _REASONS:
            return outcome, _REASONS[outcome]
        if outcome == "unproved" and not _is_plain(spec, site):
            return outcome, "it has not been given an adapter on that module, whose rows it may hold in another order"
        return None

    def require_lora(self, server: str, spec: ModelSpec) -> None:
        """Refuse a class that takes no adapter."""
        if not self.takes_lora:
            problem = f"{server} has no LoRA for a {spec.family} model"
            raise LoraBridgeError(problem, f"Serve merged weights ({operation('merge')}).", kind=FindingKind.REFUSED)


Row = TypeVar("Row", bound=Survey)


def row_of(table: Mapping[str, Row], spec: ModelSpec) -> Row | None:
    """A table has rows by model type, and by architecture for what is known of a class without building it."""
    by_architecture = table.get(architecture(spec))
    if spec.source == "checkpoint":  # its modules are those of remote code
        return by_architecture
    by_type = table.get(spec.family)
    return by_type if spec.source == "family" else by_architecture or by_type


def architecture(spec: ModelSpec) -> str:
    """The class that its config names, by which a server chooses its own."""
    named = spec.config.get("architectures")
    return str(named[0]) if isinstance(named, list) and named else ""


def language_model(spec: ModelSpec) -> str:
    """The model type in its `text_config`, if it has one."""
    config = Config(spec.config)
    return str(config.fields.get("model_type", "")) if config.multimodal else ""


def unproved_note(server: str, spec: ModelSpec, survey: Survey) -> str:
    """For the export to a server whose forward pass has not been run on this model type."""
    unseen = "" if survey.was_built_as(spec) else ", nor is it on record which modules it loads there"
    return f"no forward pass has proved {server}'s LoRA on {spec.family}{unseen}: compare its output with PEFT's"


def _is_plain(spec: ModelSpec, site: Site) -> bool:
    """Whether its role is a common one, and leaves a server no doubt of its rows. An engine has run each family's."""
    if site.role in UNCOMMON:
        return False
    if spec.source == "family":
        return True
    if site.alternates or (site.experts and not start_of_experts(spec.names.name(site, site.leaf))):
        return False
    module_rows = {*site.modules.values(), *site.separate.values()}
    return all(stored.rows in module_rows and not stored.order for stored in site.stored.values())
