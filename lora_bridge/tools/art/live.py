"""What one of ART's LoRA modules holds on this rank."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...algebra.layout import Layout
from ...architectures.site import Role, Site
from ...architectures.spec import ModelSpec
from ...common.errors import LiveModelError, LoraBridgeError
from ...common.lazy import torch
from ...common.messages import option
from ...conversion.options import ExpertFc2
from ...megatron.live.lora_modules import LoraModule, LoraSignature, checked_module
from ...megatron.live.model import LocalModel
from ...megatron.names import module_of
from ...megatron.shard_files import numbered
from .releases import HANDLERS, is_gemma4_moe


class ArtFactors(NamedTuple):
    """The factors that a module computes with.

    Attributes:
        a, b: Views of its parameters. A factor that all experts share has no axis of experts.
        layout: The rows of B, over all ranks. Padding between them is a part of its own.
        scale: What their product is multiplied by.
        experts: The global numbers of the experts that it holds, or `range(1)`.
    """

    a: torch.Tensor
    b: torch.Tensor
    layout: Layout
    scale: float
    experts: range


def require_plain_factors(spec: ModelSpec) -> None:
    """Raise if ART's modules for this model do not hold transformers' factors."""
    if is_gemma4_moe(spec):
        raise _through_files("for Gemma 4 with experts, ART's modules hold factors scaled by the base's norm weights")


def factors_of(module: Any, spec: ModelSpec, site: Site, rows: Layout, ranks: int) -> ArtFactors | None:
    """None if it has no part in the adapter: the chosen slot leaves it out, or this rank has no expert."""
    active, experts = _active(module), _experts(module) if site.experts else range(1)
    if active is None or not experts:
        return None
    a, b, scale = active[0].data.mT, active[1].data.mT, float(active[2])
    layout = module_of(spec, site).rows(ranks).only(rows.parts)
    if not site.experts or a.ndim == 2:  # with one expert on a rank, 0.5.18 has no axis for it
        return ArtFactors(a, b, layout, scale, experts)
    shared = getattr(module, "shared_factor", None)
    a, b = (factor[0] if name == shared else factor[: len(experts)] for name, factor in (("A", a), ("B", b)))
    factors = ArtFactors(a, b, layout, scale, experts)
    return _without_padding(factors, site, ranks) if _is_padded(spec, site) else factors


def _active(module: Any) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    """From 0.5.20 on, a module has a slot for each adapter of a TrainerRank, beside its own factors."""
    if not hasattr(module, "active_lora_tensors"):
        return module.A_T, module.B_T, module.scale
    active: tuple[torch.Tensor, torch.Tensor, float] | None = module.active_lora_tensors()
    if active and module._slot_keys and active[0].data_ptr() == module.A_T.data_ptr():
        raise LiveModelError(
            f"{module.adapter_model_prefix} holds adapters in slots, and none is chosen",
            "Make this call within art.megatron.lora.use_lora_slot(ref).",
        )
    return active


def _experts(module: Any) -> range:
    """Where EP does not divide the experts, a rank's last places are empty."""
    first = module._expert_offset
    places = getattr(module, "expert_ids", range(first, first + module.num_local_experts))
    held = [expert for expert in places if expert is not None]
    experts = range(held[0], held[-1] + 1) if held else range(0)
    if list(places[: len(held)]) != list(experts):
        raise _through_files(f"{module.adapter_model_prefix} holds the experts {list(places)}, which are no run")
    return experts


def _is_padded(spec: ModelSpec, site: Site) -> bool:
    sizes = (site.inputs, site.outputs.rows // 2) if site.role is Role.EXPERTS_IN else (site.outputs.rows, site.inputs)
    return spec.family in HANDLERS and HANDLERS[spec.family].padded(*sizes) != sizes


def _without_padding(factors: ArtFactors, site: Site, ranks: int) -> ArtFactors:
    if ranks > 1:
        raise _through_files(f"ART pads {site.name(site.leaf)}, so {ranks} expert TP ranks hold unequal shares of it")
    layout = factors.layout
    if site.role is Role.EXPERTS_IN:  # no view can skip the padding between gate and up
        (gate, width), (up, _) = layout.runs
        layout = Layout.of(**{gate: width, "padding": factors.b.shape[-2] // 2 - width, up: width})
    return factors._replace(a=factors.a[..., : site.inputs], b=factors.b[..., : layout.rows, :], layout=layout)


def _through_files(problem: str) -> LoraBridgeError:
    advice = (
        f"Go through a file: read what ART saves, or convert with {option('to', 'art')} and {option('art_version')}."
    )
    return LiveModelError(problem, advice)


def is_arts_module(module: Any) -> bool:
    """Whether it is one of ART's LoRA modules."""
    return hasattr(module, "A_T") and hasattr(module, "adapter_model_prefix")


def find_arts_modules(model: LocalModel, expert_fc2: ExpertFc2 | None) -> Iterator[tuple[Any, list[LoraModule]]]:
    """Those in the language model. Each knows its own name."""
    for _, _, module in model.modules:
        if is_arts_module(module) and (loras := _loras_in(model, module)) is not None:
            yield module, loras


def _loras_in(model: LocalModel, module: Any) -> list[LoraModule] | None:
    """None if it is outside the language model."""
    require_plain_factors(model.spec)
    name = module.adapter_model_prefix
    parsed = model.spec.names.parse(numbered(name, None))
    if parsed is None:
        return None
    group = model.tensor_group(parsed.site)
    factors = factors_of(module, model.spec, parsed.site, parsed.rows, group.size)
    if factors is None:
        return []
    signature = LoraSignature(parsed.site, factors.layout, factors.layout.rows, factors.a.shape[-2], factors.scale)
    return [
        checked_module(
            name, signature, factors.experts, (factors.a, factors.b), group, grouped=factors.a.ndim != factors.b.ndim
        )
    ]
