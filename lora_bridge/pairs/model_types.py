"""What PEFT 0.22 does with each model type on which it has been run. `./dev zoo` writes model_types.json."""

from __future__ import annotations

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import msgspec

from ..architectures.site import Site
from ..architectures.spec import ModelSpec
from ..conversion.verdict import Support

RECORD = Path(__file__).with_suffix(".json")


class PeftFacts(msgspec.Struct, frozen=True, omit_defaults=True):
    """What PEFT does on one model type, and how an adapter that it saved on all matrices fared here.

    Attributes:
        experts: The model has routed experts.
        default_targets: What it adapts if `target_modules` is absent.
        linear_router: The router is a linear module, which `target_modules` can name.
        rewrites_targets: It takes a config to be from when each expert was a module, and rewrites its targets.
        refuses: Modules that it will not adapt.
        misnames: Modules whose keys it renames as it loads them, and so loses, even from its own save.
        finds_stored_names: It loads those under the names that a checkpoint has for them.
        converts: Our round trip through Megatron's shards gave PEFT's update.
        merges: Our merge gave PEFT's own.
    """

    experts: bool = False
    default_targets: tuple[str, ...] = ()
    linear_router: bool = False
    rewrites_targets: bool = False
    refuses: tuple[str, ...] = ()
    misnames: tuple[str, ...] = ()
    finds_stored_names: bool = False
    converts: bool = True
    merges: bool = True


@cache
def peft_facts() -> dict[str, PeftFacts]:
    """By the config's model_type."""
    return msgspec.json.decode(RECORD.read_bytes(), type=dict[str, PeftFacts])


def round_trip_support(model_type: str) -> Support:
    """How far the trip from PEFT through Megatron's shards and back went."""
    facts = peft_facts().get(model_type)
    return "unproved" if facts is None else "proved" if facts.converts else "in part"


def support(model_type: str) -> Support:
    """The same, and whether PEFT then loaded it all."""
    facts = peft_facts().get(model_type, PeftFacts())
    return "in part" if facts.misnames and not facts.finds_stored_names else round_trip_support(model_type)


def is_misnamed(spec: ModelSpec, module: str) -> bool:
    """Whether PEFT loses the module of this full name as it loads it."""
    facts = facts_of(spec)
    return facts is not None and any(fnmatchcase(module, pattern) for pattern in facts.misnames)


def keeps_stored_name(spec: ModelSpec, site: Site, leaf: str) -> bool:
    """Whether PEFT loses the module under its own name, and finds it under the one that a checkpoint has."""
    facts = facts_of(spec)
    return facts is not None and facts.finds_stored_names and is_misnamed(spec, spec.names.name(site, leaf))


def facts_of(spec: ModelSpec) -> PeftFacts | None:
    """None unless PEFT has been run on this model's class."""
    return None if spec.source == "checkpoint" else peft_facts().get(spec.family)
