"""What differs between the releases of Bridge."""

from __future__ import annotations

from dataclasses import dataclass

from ...adapter.adapter import LayerNumbering
from ...architectures.site import INDEXER, Role, Site
from ...architectures.spec import ModelSpec
from ...common.errors import LoraBridgeError
from ...common.messages import option
from ...common.versions import ChosenRelease, choose_release, release_needed
from ...conversion.options import WriteOptions
from ..model_types import megatron_model
from ..modules import mixes_tokens
from ..names import is_known

PACKAGE = "megatron-bridge"
CONTENT_METADATA = "content_metadata"


@dataclass(frozen=True)
class BridgeRelease:
    """A line of releases.

    Attributes:
        name: Its number.
        builds_hybrids: It builds some families as a HybridModel.
        swaps_expert_rows: As it loads a B for each grouped expert's gate and up, it swaps the middle quarters of its
            rows. It does so in silence, and to its own checkpoints too.
        needs_content_metadata: Its trainer fails on a checkpoint whose common.pt has no such entry.
        needs_all_of_qkv: Its CanonicalLoRA can be saved and loaded only with all three.
        replicates_adapters: Where a linear module is whole on each rank, so is its adapter. A router's never is.
        saves_router_biases: Its adapter checkpoints have each router's bias, and it expects them when it loads one.
        loads_hf_base: Its trainer takes a transformers folder as the pretrained checkpoint.
        is_judged_in_verl: verl's own code has been run on it.
        has_judged_indexer: It has been run on models with sparse attention.
    """

    name: str
    builds_hybrids: bool = False
    swaps_expert_rows: bool = False
    needs_content_metadata: bool = False
    needs_all_of_qkv: bool = False
    replicates_adapters: bool = False
    saves_router_biases: bool = False
    loads_hf_base: bool = True
    is_judged_in_verl: bool = False
    has_judged_indexer: bool = False

    def numbering(self, spec: ModelSpec) -> LayerNumbering:
        """How it numbers the model's layers."""
        return "hybrid" if self.builds_hybrids and megatron_model(spec.family).may_be_hybrid else "hf"

    def is_proved_on(self, spec: ModelSpec) -> bool:
        """Whether what is known of it holds for this model."""
        return self.has_judged_indexer or not spec.has(INDEXER)

    def mixes_tokens(self, site: Site) -> bool:
        """Whether its LoRA on this site is wrong under sequence parallelism."""
        is_cut = site.role is Role.ROUTER or not self.replicates_adapters
        return is_known(site) and is_cut and mixes_tokens(site, 2, sequence_parallel=True)


RELEASES = {
    (0, 5): BridgeRelease(
        "0.5",
        swaps_expert_rows=True,
        needs_content_metadata=True,
        needs_all_of_qkv=True,
        loads_hf_base=False,
        is_judged_in_verl=True,
    ),
    (0, 6): BridgeRelease("0.6", needs_all_of_qkv=True),
    (0, 8): BridgeRelease(
        "0.8", builds_hybrids=True, replicates_adapters=True, saves_router_biases=True, has_judged_indexer=True
    ),
}
NEWEST = (0, 8, 0)


def chosen_release(options: WriteOptions) -> ChosenRelease:
    """The one that is to load the checkpoint."""
    return choose_release(options.get("bridge_version"), PACKAGE, NEWEST)


def release_of(options: WriteOptions) -> BridgeRelease:
    """The line that the chosen release is of. One that is newer than all is taken to be as the newest."""
    chosen = chosen_release(options)
    line = min(chosen.version[:2], max(RELEASES))
    if line not in RELEASES:
        known = ", ".join(release.name for release in RELEASES.values())
        advice = f"Give {option('bridge_version')} one of {known}, or fill the live model with load_into_megatron."
        raise LoraBridgeError(f"what Megatron-Bridge {chosen} loads is not known", advice)
    return RELEASES[line]


def is_newer_than_all(options: WriteOptions) -> bool:
    """Whether the chosen release is of a line that has not been run."""
    return chosen_release(options).version[:2] > max(RELEASES)


def which_release(difference: str) -> LoraBridgeError:
    """The refusal for when nothing tells the release, and it matters."""
    choices = [f"0.5 (or {option('to', 'verl')})", *(release.name for release in list(RELEASES.values())[1:])]
    return release_needed("Megatron-Bridge", "bridge_version", difference, choices)


def unproved_notes(spec: ModelSpec, options: WriteOptions) -> list[str]:
    """Notes on what Bridge's own recipe could not be the judge of."""
    release, newest, notes = release_of(options), RELEASES[max(RELEASES)].name, []
    if not release.is_proved_on(spec):
        notes.append(f"Megatron-Bridge {release.name} is unproved on {spec.family}: only {newest} has been run on it")
    if not megatron_model(spec.family).has_recipe:
        notes.append(f"Megatron-Bridge has no recipe for {spec.family}: this is proved only on plain megatron-core")
    if is_newer_than_all(options):
        notes.append(f"Megatron-Bridge {chosen_release(options)} is unproved: it is taken to load what {newest} does")
    return notes
