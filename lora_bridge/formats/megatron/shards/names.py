"""The names in shards: PEFT's keys for a text model, with a module for each expert."""

from __future__ import annotations

from ....algebra.layout import Layout
from ....models.names import EXPERTS, Prefixes, TransformersNames
from ....models.site import Site
from ....models.spec import ModelSpec
from ..names import is_known, row_order

# With one expert on each rank, ART leaves this in a key, and only the order of the files tells the number.
UNNUMBERED = f".{EXPERTS}.{{expert}}."


def shard_names(spec: ModelSpec) -> TransformersNames:
    """In a hand-written family, those of a multimodal model's language model are as in a text model."""
    return TransformersNames(spec.sites, Prefixes() if spec.source == "family" else spec.prefixes)


def numbered(key: str, expert: int | None) -> str:
    """The key with the expert's number that ART has left out. For None, the key without that segment."""
    return key.replace(UNNUMBERED, f".{EXPERTS}." if expert is None else f".{EXPERTS}.{expert}.")


def cut_axis(key: str) -> int:
    """Ranks share the columns of an A, and the rows of a B."""
    return 1 if ".lora_A" in key else 0


def without_tower(name: str) -> str:
    """A multimodal model's name of a module, as ART renames it."""
    return name.replace(".language_model.", ".")


def is_cut(site: Site) -> bool:
    """Whether shards have it as Megatron does. Any other site is whole, and as in transformers."""
    return is_known(site) and not site.tower


def rows_in_shards(site: Site) -> Layout:
    """The order of the site's rows, before they are cut."""
    return site.outputs if site.tower else row_order(site)
