"""What Bridge's LoRA modules mean, on disk and in memory alike."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..adapter.extras import ExtraKind, RouterBias
from ..adapter.permutations import Permutation
from ..algebra.layout import Layout
from ..algebra.lora import Lora, TorchLora
from ..architectures.site import Role, Site
from ..architectures.spec import ModelSpec
from ..common.errors import Allowance, FindingKind, LiveModelError, LoraBridgeError
from ..common.lazy import torch
from ..common.messages import option
from ..conversion.options import ExpertFc2
from ..storage.tensors import Info
from .model_types import Split
from .names import EXPERT_BIAS, EXPERT_FC2, SHARED_FC2, FactorKey, MegatronModule, MegatronNames, parse_key

BIAS_RATE = "moe_router_bias_update_rate"
OVERLAP, SEQUENCE_PARALLEL = "moe_shared_expert_overlap", "sequence_parallel"


def refuse_interleaved(setting: Callable[[str], Any]) -> None:
    """Refuse a model whose gate and up rows are interleaved. `setting` gives a field of Megatron's config."""
    for name in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
        if setting(name):
            raise LiveModelError(f"the model sets {name}, which reorders the rows of gate and up", "Train without it.")


def rows_of(module: MegatronModule, part: str | None, ranks: int) -> Layout:
    """B's rows over all ranks. `part` is that of a CanonicalLoRA adapter, which has one for q, k, v, gate and up."""
    site, parts = module.site, module.layout.parts
    if part is None:
        return module.rows(ranks)
    if part not in parts or len(parts) == 1 or "q_gate" in parts or len(parts) > len(site.outputs.parts):
        raise LoraBridgeError(
            f"CanonicalLoRA's adapter_{part} does not fit {module.name} of this model",
            f"It cannot adapt gated attention. Use LoRA, or check {option('model')}.",
            kind=FindingKind.UNSUPPORTED,
        )
    if site.role is Role.QKV and ranks > site.groups:
        raise LoraBridgeError(
            f"CanonicalLoRA at TP {ranks} has fewer key-value heads ({site.groups}) than ranks, and then adds "
            f"its output to the wrong rows of {module.name}: no LoRA of q, k and v computes what it does",
            f"Train with LoRA, or at a TP of at most {site.groups}.",
            kind=FindingKind.UNSUPPORTED,
        )
    return site.outputs.only([part])


class Fault(NamedTuple):
    """Why Bridge's LoRA on a module computes no `B A`.

    Attributes:
        module: Megatron's name for it.
        cause: What Bridge does.
        remedy: How to train so that it does not.
        allowance: What lets a user take it as `B A` all the same, if anything.
    """

    module: str
    cause: str
    remedy: str
    allowance: Allowance | None = None

    @property
    def problem(self) -> str:
        """For an adapter that was trained so."""
        return f"{self.cause}, so B A is not what was trained there"

    @property
    def advice(self) -> str:
        """Its way out."""
        exclusion = option("exclude", self.module.rpartition(".")[2])
        return f"No LoRA computes that. {self.remedy} {exclusion} keeps the rest, but loses what it learnt."


def fault_of(module: MegatronModule, slices: int = 1, sequence_parallel: bool = False) -> Fault | None:
    """`slices` is how many ways the adapter is cut.

    Where the base module is whole on each rank and its adapter is cut all the same, Bridge joins slices of an output
    that sequence parallelism has computed from different tokens.
    """
    name, untargeted = module.name, "Train without targeting it."
    if module.rule.fault == "norm":
        return Fault(name, f"Bridge adds its LoRA on {name} after a norm that is built into that module", untargeted)
    if module.rule.fault:
        return Fault(name, f"in this model, Bridge's LoRA on {name} is no change of that module's weight", untargeted)
    if sequence_parallel and slices > 1 and module.split is Split.NONE:
        cause = f"with {SEQUENCE_PARALLEL} at a TP above 1, Bridge's LoRA on {name} mixes different tokens"
        return Fault(name, cause, "Train at TP 1.", "mixed-tokens")
    return None


def router_bias(
    names: MegatronNames, router: Site, name: str, load: Callable[[], torch.Tensor], rate: object
) -> RouterBias:
    """A router's bias as an edit of the base. `rate` is how fast the run's settings move it, if they say."""
    shape = names.bias_shape(router)
    return RouterBias(
        name=name,
        kind=ExtraKind.BASE_WEIGHT,
        exclude=EXPERT_BIAS,
        tensor=names.bias_in_transformers(router),
        module=None,
        info=Info("float32", shape),
        load=lambda rows: load().float().reshape(shape)[slice(rows.start, rows.stop) if rows else slice(None)],
        router=router,
        is_frozen=rate == 0,
    )


def fc2_fault(module: MegatronModule, ranks: int, shared_expert_overlaps: bool) -> str | None:
    """Where Bridge 0.8 does not compute `B · A`: what it computes. A release may mend that, and no file tells."""
    if ranks > 1 and module.name.endswith(EXPERT_FC2):
        return f"at expert TP {ranks}, Bridge 0.8 computes {module.name} as {ranks} · blockdiag(Bᵢ Aᵢ)"
    if ranks > 1 and module.name.endswith(SHARED_FC2) and shared_expert_overlaps:
        return f"with moe_shared_expert_overlap at TP {ranks}, Bridge 0.8 computes {module.name} as {ranks} · B A"
    return None


def follows_fc2_fault(
    module: MegatronModule, ranks: int, shared_expert_overlaps: bool, choice: ExpertFc2 | None
) -> bool:
    """Whether the module means what that fault computes. Where it can matter, the user must choose."""
    fault = fc2_fault(module, ranks, shared_expert_overlaps)
    if fault and choice is None:
        raise LoraBridgeError(
            f"{fault}, and not as B A",
            f"Pass {option('expert_fc2', 'as-trained')} for what Bridge 0.8 computes, or "
            f"{option('expert_fc2', 'as-stored')} for B A, if your release has mended this.",
            kind=FindingKind.PARALLELISM,
        )
    return fault is not None and choice == "as-trained"


def as_trained(site: Site, lora: TorchLora, ranks: int) -> TorchLora:
    """The update that `fc2_fault` describes. For routed experts it has `ranks` times the rank."""
    if not site.experts:
        return Lora(lora.a, lora.b, lora.scale * ranks)
    a = lora.a.new_zeros((len(lora.a), ranks * lora.rank, lora.a.shape[2]))
    b = lora.b.new_zeros((len(lora.b), lora.b.shape[1], ranks * lora.rank))
    for tp_rank in range(ranks):
        a.chunk(ranks, 1)[tp_rank].chunk(ranks, 2)[tp_rank].copy_(lora.a.chunk(ranks, 2)[tp_rank])
        b.chunk(ranks, 2)[tp_rank].chunk(ranks, 1)[tp_rank].copy_(lora.b.chunk(ranks, 1)[tp_rank])
    return Lora(a, b, lora.scale * ranks)


@dataclass(frozen=True)
class LoraStyle:
    """How a trainer's LoRA modules are named and ordered in a checkpoint. By default, they are Bridge's own.

    Attributes:
        parse_key: Gives None for a key that is no factor of theirs.
        rows_of: B's rows over this many ranks, given the model, the module and CanonicalLoRA's part.
        permutation: What else they do to those rows.
        is_bridges: They have Bridge's faults, and saving regroups their rows.
    """

    parse_key: Callable[[str], FactorKey | None] = parse_key
    rows_of: Callable[[ModelSpec, MegatronModule, str | None, int], Layout] = lambda spec, *module: rows_of(*module)
    permutation: Permutation | None = None
    is_bridges: bool = True


def has_idle_rows(layout: Layout, site: Site) -> bool:
    """Whether Megatron's matrix has rows that the model does not use."""
    return not set(layout.parts) <= set(site.outputs.parts)
