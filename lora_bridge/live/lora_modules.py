"""The LoRA modules on this rank, Bridge's, ART's and ms-swift's, in one form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..algebra.layout import Layout
from ..common.lazy import torch
from ..conversion.options import ExpertFc2
from ..errors import LoraBridgeError
from ..formats.megatron.bridge import swift
from ..formats.megatron.bridge.modules import SEQUENCE_PARALLEL, follows_fc2_fault, mixes_tokens, rows_of
from ..formats.megatron.names import FACTOR_PARAMETERS
from ..formats.megatron.shards.names import numbered
from ..models.site import Role, Site
from .art_modules import factors_of, require_plain_factors
from .local_slice import LocalSlice, find_slice
from .model import LocalModel, SiteModule, TensorGroup


@dataclass(frozen=True)
class LoraSignature:
    """What a LoRA module computes. It is the same on every rank that has a share of it.

    Attributes:
        site: What it adapts.
        layout: The rows of its B, over all ranks.
        rows: How many those are, with any padding of the vocabulary.
        rank: The rank of its factors.
        scale: What their product is multiplied by.
        fc2_fault_ranks: If it follows Bridge's fault in the second linear, the size of the group that causes that.
        gates_alternate: Its B differs from `layout` as ms-swift's does in gated attention.
        mixes_tokens: It has Bridge's fault under sequence parallelism, and so computes no LoRA.
    """

    site: Site
    layout: Layout
    rows: int
    rank: int
    scale: float
    fc2_fault_ranks: int | None = None
    gates_alternate: bool = False
    mixes_tokens: bool = False

    def as_held(self, b: torch.Tensor) -> torch.Tensor:
        """A whole B in `layout`, with its rows as the module has them."""
        if self.gates_alternate:
            return swift.alternate_gates(self.site, b)
        return torch.nn.functional.pad(b, (0, 0, 0, self.rows - self.layout.rows))

    def in_layout(self, b: torch.Tensor) -> torch.Tensor:
        """The inverse of `as_held`."""
        return swift.group_gates(self.site, b) if self.gates_alternate else b[:, : self.layout.rows]


@dataclass(frozen=True)
class LocalFactor:
    """This rank's A or B.

    Attributes:
        values: A view of the parameter, `[experts, rows, columns]`.
        slice: Which slice of each expert's matrix that is.
        shared: All the site's experts have this one, on every rank.
    """

    values: torch.Tensor
    slice: LocalSlice
    shared: bool


@dataclass(frozen=True)
class LoraModule:
    """This rank's share of a LoRA module. `experts` has global numbers, or is `range(1)`."""

    name: str
    signature: LoraSignature
    experts: range
    a: LocalFactor
    b: LocalFactor

    @property
    def shares_a_factor(self) -> bool:
        """Whether all the site's experts have one A or one B."""
        return self.a.shared or self.b.shared


def find_lora_modules(model: LocalModel, expert_fc2: ExpertFc2 | None) -> tuple[list[LoraModule], list[str]]:
    """Those of the language model, and the names of any outside it."""
    kinds = (_is_bridge, _is_art, _is_peft)
    others = {id(module): name for _, name, module in model.modules if any(kind(module) for kind in kinds)}
    found: list[LoraModule] = []
    if any(_is_bridge(module) or _is_swift(module) for _, _, module in model.modules):
        for place in (place for place in model.places() if _is_bridge(place.module) or _is_swift(place.module)):
            found += _of_bridge(model, place, expert_fc2) if _is_bridge(place.module) else _of_swift(model, place)
            others.pop(id(place.module), None)
    for _, _, module in model.modules:
        if _is_art(module) and (loras := _of_art(model, module)) is not None:
            found += loras
            others.pop(id(module), None)
    return found, list(others.values())


def _is_bridge(module: Any) -> bool:
    return hasattr(module, "to_wrap") and hasattr(module, "adapter")


def _is_art(module: Any) -> bool:
    return hasattr(module, "A_T") and hasattr(module, "adapter_model_prefix")


def _is_peft(module: Any) -> bool:
    """ms-swift adds its own layers through PEFT, which itself wraps other towers and the modules to train whole."""
    return hasattr(module, "adapter_layer_names")


def _is_swift(module: Any) -> bool:
    return _is_peft(module) and hasattr(module, "is_parallel_a")


def _of_bridge(model: LocalModel, place: SiteModule, expert_fc2: ExpertFc2 | None) -> Iterator[LoraModule]:
    site, holder, group = place.site, place.module.adapter, model.tensor_group(place.site)
    adapters: dict[str, Any] = dict(holder.items()) if isinstance(holder, torch.nn.ModuleDict) else {"": holder}
    for key, adapter in adapters.items():
        if adapter is None:
            continue
        name, parameters = f"{place.name}.adapter.{key}".rstrip("."), dict(adapter.named_parameters())
        if parameters.keys() != set(FACTOR_PARAMETERS):
            problem = f"{name} is a {type(adapter).__name__}, not a plain LoRA"
            raise LoraBridgeError(problem, "Use LoRA or CanonicalLoRA.")
        overlaps = getattr(model.config, "moe_shared_expert_overlap", False)
        faulty = follows_fc2_fault(site, group.size, overlaps, expert_fc2)
        layout = rows_of(site, key.removeprefix("adapter_") or None, group.size)
        a, b = (parameters[parameter].data for parameter in FACTOR_PARAMETERS)
        signature = LoraSignature(
            site=site,
            layout=layout,
            rows=_padded_rows(site, layout, b, group),
            rank=adapter.dim,
            scale=float(getattr(adapter, "scale", None) or adapter.alpha / adapter.dim),
            fc2_fault_ranks=group.size if faulty else None,
            mixes_tokens=mixes_tokens(
                site, layout.rows // b.shape[-2], getattr(model.config, SEQUENCE_PARALLEL, False)
            ),
        )
        yield _checked(name, signature, place.experts, (a, b), group, place.grouped)


def _of_swift(model: LocalModel, place: SiteModule) -> Iterator[LoraModule]:
    site, module, group = place.site, place.module, model.tensor_group(place.site)
    active = [name for name in module.active_adapters if name in module.lora_A]  # another may be the reference policy
    if len(active) != 1:
        raise LoraBridgeError(f"{place.name} has {len(active)} active adapters", "Choose one with set_adapter.")
    if module.merged:
        raise LoraBridgeError(f"{place.name} has its adapter merged into the base weights", "Unmerge it first.")
    factors = module.lora_A[active[0]], module.lora_B[active[0]]
    if any(name.startswith("bias") and bias.numel() for factor in factors for name, bias in factor.named_parameters()):
        raise LoraBridgeError(f"{place.name} has a bias in its factors, and so is not a plain LoRA", "Train without.")
    layout, scale = swift.rows_of(model.spec, site, group.size), float(module.scaling[active[0]])
    for index in range(len(place.experts)):
        a, b = (getattr(factor, f"weight{index}" if place.grouped else "weight").data for factor in factors)
        rows, gated = _padded_rows(site, layout, b, group), "q_gate" in layout.parts
        signature = LoraSignature(site, layout, rows, b.shape[-1], scale, gates_alternate=gated)
        yield _checked(place.name, signature, place.experts[index : index + 1], (a, b), group, grouped=False)


def _padded_rows(site: Site, layout: Layout, b: torch.Tensor, group: TensorGroup) -> int:
    return max(layout.rows, b.shape[-2] * group.size) if site.role is Role.HEAD else layout.rows


def _of_art(model: LocalModel, module: Any) -> list[LoraModule] | None:
    """None if it is outside the language model."""
    require_plain_factors(model.spec)
    name = module.adapter_model_prefix
    parsed = model.spec.names.parse(numbered(name, None))
    if parsed is None:
        return None
    group = model.tensor_group(parsed.site)
    own = factors_of(module, model.spec, parsed.site, parsed.rows, group.size)
    if own is None:
        return []
    signature = LoraSignature(parsed.site, own.layout, own.layout.rows, own.a.shape[-2], own.scale)
    return [_checked(name, signature, own.experts, (own.a, own.b), group, grouped=own.a.ndim != own.b.ndim)]


def _checked(
    name: str,
    signature: LoraSignature,
    experts: range,
    factors: tuple[torch.Tensor, torch.Tensor],
    group: TensorGroup,
    grouped: bool,
) -> LoraModule:
    """In a `grouped` module, a factor with no axis of experts serves them all."""
    site = signature.site

    def factor(values: torch.Tensor, whole: tuple[int, int]) -> LocalFactor:
        own = find_slice(name, values, whole, group)
        return (
            LocalFactor(values[None], own, shared=grouped)
            if values.ndim == 2
            else LocalFactor(values, own, shared=False)
        )

    a, b = factor(factors[0], (signature.rank, site.inputs)), factor(factors[1], (signature.rows, signature.rank))
    if experts.stop > site.batch or any(not own.shared and len(own.values) != len(experts) for own in (a, b)):
        raise LoraBridgeError(f"{name} does not hold experts {experts.start} to {experts.stop - 1} of {site.batch}")
    return LoraModule(name, signature, experts, a, b)
