"""The LoRA modules on this rank, Bridge's and ART's, in one form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..algebra.layout import Layout
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..formats.bridge.modules import computes_oddly, rows_of
from ..formats.peft.keys import canonical
from ..spec import Site
from .model import Cut, LocalModel, Place, find_cut


@dataclass(frozen=True)
class Factor:
    values: torch.Tensor  # a view of the parameter, `[experts, rows, columns]`
    cut: Cut
    shared: bool  # by all the site's experts, on every rank


@dataclass(frozen=True)
class Port:
    name: str
    site: Site
    layout: Layout  # of B's rows over all ranks
    rows: int  # more than the layout's for a padded vocabulary
    experts: range
    rank: int
    scale: float
    a: Factor
    b: Factor
    odd_ways: int = 0  # if the forward pass is Bridge's odd one, the size of the group that makes it so


def find_ports(model: LocalModel, expert_fc2: str | None) -> tuple[list[Port], list[str]]:
    """The ports, and the names of LoRA modules that are outside the language model."""
    found = {id(module): name for _, name, module in model.modules if _is_bridge(module) or _is_art(module)}
    ports: list[Port] = []
    if any(_is_bridge(module) for _, _, module in model.modules):
        for place in model.places():
            if _is_bridge(place.module):
                ports += _bridge_ports(model, place, expert_fc2)
                found.pop(id(place.module), None)
    for _, _, module in model.modules:
        if _is_art(module) and (port := _art_port(model, module)):
            ports.append(port)
            found.pop(id(module), None)
    return ports, list(found.values())


def _is_bridge(module: Any) -> bool:
    return hasattr(module, "to_wrap") and hasattr(module, "adapter")


def _is_art(module: Any) -> bool:
    return hasattr(module, "A_T") and hasattr(module, "adapter_model_prefix")


def _bridge_ports(model: LocalModel, place: Place, expert_fc2: str | None) -> Iterator[Port]:
    site, holder = place.site, place.module.adapter
    adapters: dict[str, Any] = dict(holder.items()) if isinstance(holder, torch.nn.ModuleDict) else {"": holder}
    ways = model.position(site)[1]
    for key, adapter in adapters.items():
        if adapter is None:
            continue
        name = f"{place.name}.adapter.{key}".rstrip(".")
        if {parameter for parameter, _ in adapter.named_parameters()} != {"linear_in.weight", "linear_out.weight"}:
            raise LoraBridgeError(
                f"{name} is a {type(adapter).__name__}, not a plain LoRA", "Use LoRA or CanonicalLoRA."
            )
        overlapped = getattr(model.config, "moe_shared_expert_overlap", False)
        odd = computes_oddly(site, ways, overlapped, {"expert_fc2": expert_fc2})
        layout = rows_of(site, key.removeprefix("adapter_") or None, ways)
        factors = adapter.linear_in.weight.data, adapter.linear_out.weight.data
        scale = getattr(adapter, "scale", None) or adapter.alpha / adapter.dim
        # A grouped module with one 2-D pair serves every expert; a sequential one serves its own.
        grouped = bool(site.experts) and "local_experts" not in place.name
        yield _port(model, name, site, layout, place.experts, adapter.dim, scale, factors, grouped, ways * odd)


def _art_port(model: LocalModel, module: Any) -> Port | None:
    name = module.adapter_model_prefix
    found = model.spec.by_name.get(canonical(name.replace(".{expert}", ""), model.spec))
    if found is None:
        return None
    site, ways = found[0], model.position(found[0])[1]
    layout = site.megatron_rows(ways).only(found[1].parts)
    first = module._expert_offset if site.experts else 0
    factors = module.A_T.data.mT, module.B_T.data.mT
    experts = range(first, first + module.num_local_experts)
    return _port(model, name, site, layout, experts, module.A_T.shape[-1], module.scale, factors, False, 0)


def _port(
    model: LocalModel,
    name: str,
    site: Site,
    layout: Layout,
    experts: range,
    rank: int,
    scale: float,
    factors: tuple[torch.Tensor, torch.Tensor],
    grouped: bool,
    odd_ways: int,
) -> Port:
    position = model.position(site)
    rows = max(layout.rows, factors[1].shape[-2] * position[1]) if site.role == "head" else layout.rows
    a, b = (
        Factor(
            values[None] if values.ndim == 2 else values,
            find_cut(name, values, whole, position),
            grouped and values.ndim == 2,
        )
        for values, whole in zip(factors, ((rank, site.inputs), (rows, rank)), strict=True)
    )
    if experts.stop > site.batch or any(not f.shared and len(f.values) != len(experts) for f in (a, b)):
        raise LoraBridgeError(f"{name} does not hold experts {experts.start} to {experts.stop - 1} of {site.batch}")
    return Port(name, site, layout, rows, experts, rank, float(scale), a, b, odd_ways)
