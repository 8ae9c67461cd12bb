"""What differs between the releases of Bridge."""

from __future__ import annotations

from dataclasses import dataclass

from ...adapter.adapter import LayerNumbering
from ...architectures.site import Role
from ...architectures.spec import ModelSpec
from ...common.errors import FindingKind, LoraBridgeError
from ...common.messages import option
from ...common.versions import ChosenRelease, choose_release, release_needed
from ...conversion.options import WriteOptions
from ..model_types import megatron_model
from ..modules import Fault, fault_of
from ..names import MegatronModule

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

    def numbering(self, spec: ModelSpec) -> LayerNumbering:
        """How it numbers the model's layers."""
        return "hybrid" if self.builds_hybrids and megatron_model(spec).may_be_hybrid else "hf"

    def has(self, spec: ModelSpec) -> bool:
        """Whether it has this model type, with the names in the table."""
        return self.name in megatron_model(spec).releases

    def is_proved_on(self, spec: ModelSpec) -> bool:
        """Whether its forward pass has given PEFT's logits on this model type."""
        return megatron_model(spec).releases.get(self.name) == "proved"

    def require_has(self, spec: ModelSpec) -> None:
        """Raise, with the releases that have the model type, if this one does not."""
        if not self.has(spec) and (others := list(megatron_model(spec).releases)):
            raise LoraBridgeError(
                f"Megatron-Bridge {self.name} has no {spec.family} model, or none whose modules are known",
                f"Train with {' or '.join(others)}, and pass {option('bridge_version', others[-1])}.",
                kind=FindingKind.RELEASE,
            )

    def fault_under_tp(self, module: MegatronModule) -> Fault | None:
        """That of its LoRA on this module, with sequence parallelism."""
        is_cut = module.site.role is Role.ROUTER or not self.replicates_adapters
        return fault_of(module, 2 if is_cut else 1, sequence_parallel=True)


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
    (0, 8): BridgeRelease("0.8", builds_hybrids=True, replicates_adapters=True, saves_router_biases=True),
}
NEWEST = (0, 8, 0)
OLDER_RELEASES = list(RELEASES.values())[:-1]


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
        raise LoraBridgeError(f"what Megatron-Bridge {chosen} loads is not known", advice, kind=FindingKind.RELEASE)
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
        notes.append(f"Megatron-Bridge {release.name} is unproved on {spec.family}: no forward pass has shown it right")
    if not megatron_model(spec).has_recipe:
        notes.append(f"Megatron-Bridge has no recipe for {spec.family}: this is proved only on plain megatron-core")
    if is_newer_than_all(options):
        notes.append(f"Megatron-Bridge {chosen_release(options)} is unproved: it is taken to load what {newest} does")
    return notes
