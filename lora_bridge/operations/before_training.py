"""What a trainer needs beside the pairs, and what is better learnt before its run than after."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from ..adapter.adapter import Adapter
from ..adapter.extras import RouterBias
from ..algebra.layout import Layout
from ..architectures.site import Role, Site
from ..architectures.spec import MTP, ModelSpec
from ..common.errors import BaseModelError
from ..common.messages import listing, option
from ..conversion.plan import Plan
from ..megatron.model_types import has_router_biases
from ..megatron.modules import router_bias
from ..megatron.names import MegatronNames
from ..tools.table import formats
from ..weights.simplifying import base_at_hand


def with_router_biases(adapter: Adapter, source: Adapter) -> Adapter:
    """For a trainer that loads every router's bias. If the adapter has none, they are those of the source's base."""
    if not has_router_biases(adapter.spec) or any(isinstance(extra, RouterBias) for extra in adapter.extras):
        return adapter
    base, names, biases = base_at_hand(source, may_fetch=False), MegatronNames(adapter.spec), []
    for router in (site for site in adapter.spec.sites if site.role is Role.ROUTER and not site.tower):
        name = names.bias_in_transformers(router)
        if base is None or (key := base.key_of(name)) is None:
            raise BaseModelError(
                f"this trainer needs the base's {name} in the checkpoint",
                f"Pass the folder of the base's weights as {option('model')}.",
            )
        biases.append(router_bias(names, router, name, partial(base.tensors.read, key), rate=0))
    return replace(adapter, extras=[*adapter.extras, *biases])


def training_notes(plan: Plan) -> list[str]:
    """Notes on a plan that a trainer is to start from."""
    trained = [(slot.site, slot.layout) for slot in plan.outputs]
    return list(serving_notes(plan.adapter.spec, trained))


def serving_notes(spec: ModelSpec, trained: Iterable[tuple[Site, Layout]]) -> Iterator[str]:
    """A note, if a server could not apply some of these rows once they are trained."""
    modules = {
        site.pattern(leaf): (site, leaf) for site, rows in trained if site.tower != MTP for leaf in site.leaves(rows)
    }
    servers = (
        format.server for format in formats().values() if format.server and spec.family in format.server.families
    )
    lost = {
        server.name: [name for name, (site, leaf) in modules.items() if server.unsupported(spec, site, leaf)]
        for server in servers
    }
    if problems := [f"{name} cannot apply an adapter on {listing(found, 4)}" for name, found in lost.items() if found]:
        yield f"{'; '.join(problems)}: once trained, that is served whole only as merged weights"
