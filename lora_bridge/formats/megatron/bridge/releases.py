"""What differs between the releases of Bridge."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ....adapter.adapter import LayerNumbering
from ....common.spelling import option
from ....common.versions import parse_version
from ....errors import LoraBridgeError
from ....models.site import INDEXER, Role, Site
from ....models.spec import ModelSpec
from ..names import HYBRID_FAMILIES, is_known
from .modules import mixes_tokens, mixing_fault

CONTENT_METADATA = "content_metadata"
# Bridge cannot build these from transformers' config. Its LoRA is judged on them in a plain megatron-core model.
WITHOUT_RECIPE = ("deepseek_v32", "mixtral", "qwen2_moe")


@dataclass(frozen=True)
class Release:
    """A line of releases.

    Attributes:
        name: Its number.
        builds_hybrids: It builds some families as a HybridModel.
        swaps_expert_rows: See `expert_rows`.
        needs_content_metadata: Its trainer fails on a checkpoint whose common.pt has no such entry.
        needs_all_of_qkv: Its CanonicalLoRA can be saved and loaded only with all three.
        replicates_adapters: Where a linear module is whole on each rank, so is its adapter. A router's never is.
        has_judged_indexer: It has been run on models with sparse attention.
    """

    name: str
    builds_hybrids: bool = False
    swaps_expert_rows: bool = False
    needs_content_metadata: bool = False
    needs_all_of_qkv: bool = False
    replicates_adapters: bool = False
    has_judged_indexer: bool = False

    def numbering(self, spec: ModelSpec) -> LayerNumbering:
        """How it numbers the model's layers."""
        return "hybrid" if self.builds_hybrids and spec.family in HYBRID_FAMILIES else "hf"

    def is_proved_on(self, spec: ModelSpec) -> bool:
        """Whether what is known of it holds for this model."""
        return self.has_judged_indexer or not spec.has(INDEXER)

    def mixing_notes(self, sites: Iterable[Site]) -> list[str]:
        """Notes on the modules that it computes wrongly under sequence parallelism."""
        cut = (site for site in sites if is_known(site) and (site.role is Role.ROUTER or not self.replicates_adapters))
        return [
            f"{mixing_fault(site)} in {self.name}: train at TP 1, or without that module"
            for site in {site.role: site for site in cut if mixes_tokens(site, 2, sequence_parallel=True)}.values()
        ]


RELEASES = {
    (0, 5): Release("0.5", swaps_expert_rows=True, needs_content_metadata=True, needs_all_of_qkv=True),
    (0, 6): Release("0.6", needs_all_of_qkv=True),
    (0, 8): Release("0.8", builds_hybrids=True, replicates_adapters=True, has_judged_indexer=True),
}
DEFAULT = RELEASES[0, 6]


def release_of(stamp: str | None) -> Release:
    """The line that a release is of. One that is newer than all is taken to be as the newest."""
    version = parse_version(stamp)
    if version is None:
        return DEFAULT
    line = min(version[:2], max(RELEASES))
    if line not in RELEASES:
        known = ", ".join(release.name for release in RELEASES.values())
        advice = f"Give {option('bridge_version')} one of {known}, or fill the live model with load_into_megatron."
        raise LoraBridgeError(f"what Megatron-Bridge {stamp} loads is not known", advice)
    return RELEASES[line]


def recipe_notes(spec: ModelSpec, sites: Iterable[Site], stamp: str | None) -> list[str]:
    """Notes on what Bridge's own recipe could not be the judge of, and on what it gets wrong with these sites."""
    release, newest = release_of(stamp), RELEASES[max(RELEASES)].name
    notes = release.mixing_notes(sites)
    if not release.is_proved_on(spec):
        notes.append(f"Megatron-Bridge {release.name} is unproved on {spec.family}: only {newest} has been run on it")
    if spec.family in WITHOUT_RECIPE:
        notes.append(f"Megatron-Bridge has no recipe for {spec.family}: this is proved only on plain megatron-core")
    if (version := parse_version(stamp)) and version[:2] > max(RELEASES):
        notes.append(f"Megatron-Bridge {stamp} is unproved: it is taken to load what {newest} does")
    return notes
