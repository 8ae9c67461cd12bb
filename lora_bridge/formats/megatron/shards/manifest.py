"""A shard's manifest, which says for each tensor which slice of the whole it is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import UNSET, UnsetType


class Slicing(NamedTuple):
    """How a tensor is cut among ranks.

    Attributes:
        ranks: Among how many. For a whole tensor that is 1.
        axis: Along which axis.
        components: The sizes of the parts that are each cut alone. None if there is no manifest to say.
    """

    ranks: int = 1
    axis: int = 0
    components: tuple[int, ...] | None = ()


class ManifestEntry(msgspec.Struct, kw_only=True):
    """One tensor's entry, with ART's field names. `shard_dim` is an axis of its modules, which we do not read."""

    domain: object = UNSET
    sharded: bool
    shard_dim: object = UNSET
    shard_world_size: int
    shard_rank: int
    export_shard_dim: int | UnsetType | None = UNSET
    export_shard_strategy: Literal["uniform", "componentwise"] | UnsetType | None = UNSET
    component_sizes: tuple[int, ...] | UnsetType | None = UNSET

    @staticmethod
    def of(slicing: Slicing | None, rank: int, of_experts: bool) -> ManifestEntry:
        """The entry for one rank's slice. `slicing` is None for the factor that ranks never cut."""
        domain = "expert_tp" if of_experts else "tp"
        if slicing is None:
            return ManifestEntry(domain=domain, sharded=False, shard_dim=None, shard_world_size=1, shard_rank=rank)
        return ManifestEntry(
            domain=domain,
            sharded=True,
            shard_dim=-1 - slicing.axis,
            shard_world_size=slicing.ranks,
            shard_rank=rank,
            export_shard_dim=slicing.axis,
            export_shard_strategy="componentwise" if slicing.components else "uniform",
            component_sizes=slicing.components or UNSET,
        )

    def slicing(self, axis: int) -> Slicing | None:
        """How the entry cuts a factor that has only this axis to cut. None if it makes no sense."""
        if (self.shard_world_size, self.shard_rank) == (1, 0):
            return Slicing()
        components = tuple(self.component_sizes or ())
        makes_sense = (
            self.sharded
            and 0 <= self.shard_rank < self.shard_world_size
            and self.export_shard_dim in (UNSET, axis)
            and self.export_shard_strategy in (UNSET, "componentwise" if components else "uniform")
            and not (components and axis == 1)
        )
        return Slicing(self.shard_world_size, axis, components) if makes_sense else None


def decode_entry(text: bytes) -> ManifestEntry | None:
    """None if it is malformed."""
    try:
        return msgspec.json.decode(text, type=ManifestEntry)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def encode_manifest(entries: Iterable[tuple[Sequence[str], ManifestEntry]]) -> bytes:
    """A manifest file's bytes. Each entry comes with all the keys that have it."""
    texts = ((keys, msgspec.Raw(msgspec.json.encode(entry))) for keys, entry in entries)
    return msgspec.json.encode({key: text for keys, text in texts for key in keys})
