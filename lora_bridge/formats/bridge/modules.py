"""What Bridge's LoRA modules mean, on disk and in memory alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...algebra.layout import Layout
from ...algebra.lora import Lora
from ...base.errors import LoraBridgeError
from ...spec import ModelSpec, Site

EXPERT_BIAS_NOTE = (
    "holds router.expert_bias, which no adapter can carry. If training moved it "
    "(moe_router_bias_update_rate above 0), the served model will route differently"
)


def sites_by_module(spec: ModelSpec) -> dict[tuple[int | None, str], Site]:
    """By global layer number and Megatron's module name."""
    if not spec.consumers.megatron:
        raise LoraBridgeError(
            f"how Megatron's own modules hold {spec.family} is not established", "Use --to megatron for plain shards."
        )
    return {(site.layer, site.megatron): site for site in spec.sites}


def refuse_interleaved(setting: Callable[[str], Any]) -> None:
    for name in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
        if setting(name):
            raise LoraBridgeError(f"the model sets {name}, which reorders the rows of linear_fc1", "Train without it.")


def rows_of(site: Site, part: str | None, ways: int) -> Layout:
    """B's rows over all ranks. `part` is that of a CanonicalLoRA adapter, which has one for q, k, v, gate and up."""
    if part is None:
        return site.megatron_rows(ways)
    if part not in site.fused.parts or len(site.fused.parts) == 1 or "q_gate" in site.fused.parts:
        raise LoraBridgeError(
            f"CanonicalLoRA's adapter_{part} does not fit {site.megatron} of this model",
            "It cannot adapt gated attention. Use LoRA, or check --model.",
        )
    if site.role == "qkv" and ways > site.fused.repeats:
        raise LoraBridgeError(
            f"CanonicalLoRA at TP {ways} has fewer key-value heads ({site.fused.repeats}) than ranks, and then adds "
            f"its output to the wrong rows of {site.megatron}: no LoRA of q, k and v computes what it does",
            f"Train with LoRA, or at a TP of at most {site.fused.repeats}.",
        )
    return site.fused.only([part])


def odd_forward(site: Site, ways: int, overlapped: object) -> str | None:
    """Bridge 0.8 does not compute `B · A` for these. A release may mend that, and no file tells."""
    if ways > 1 and site.split == "columns" and site.experts:
        return f"at expert TP {ways}, Bridge 0.8 computes the experts' linear_fc2 as {ways} · blockdiag(Bᵢ Aᵢ)"
    if ways > 1 and site.split == "columns" and site.role == "shared" and overlapped:
        return f"with moe_shared_expert_overlap at TP {ways}, Bridge 0.8 computes the shared linear_fc2 as {ways} · B A"
    return None


def computes_oddly(site: Site, ways: int, overlapped: object, options: Mapping[str, Any]) -> bool:
    oddity = odd_forward(site, ways, overlapped)
    if oddity and options.get("expert_fc2") is None:
        raise LoraBridgeError(
            f"{oddity}, and not as B A",
            "Pass --expert-fc2 as-trained for what Bridge 0.8 computes, or --expert-fc2 as-stored for B A, if your "
            "release has mended this.",
        )
    return oddity is not None and options["expert_fc2"] == "as-trained"


def as_trained(site: Site, lora: Lora, ways: int) -> Lora:
    """The update that `odd_forward` describes. For routed experts it has `ways` times the rank."""
    if not site.experts:
        return Lora(lora.a, lora.b, lora.scale * ways)
    a = lora.a.new_zeros((len(lora.a), ways * lora.rank, lora.a.shape[2]))
    b = lora.b.new_zeros((len(lora.b), lora.b.shape[1], ways * lora.rank))
    for rank in range(ways):
        a.chunk(ways, 1)[rank].chunk(ways, 2)[rank].copy_(lora.a.chunk(ways, 2)[rank])
        b.chunk(ways, 2)[rank].chunk(ways, 1)[rank].copy_(lora.b.chunk(ways, 1)[rank])
    return Lora(a, b, lora.scale * ways)
