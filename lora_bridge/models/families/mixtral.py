"""Models with attention and routed experts in every layer."""

from dataclasses import replace

from ..config import Config
from ..layers import attention, model, moe
from ..site import Role, Site, Stored
from ..spec import ModelSpec

_STORED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def _layer(config: Config) -> list[Site]:
    return attention(config) + moe(config, config.integer("intermediate_size"))


def mixtral(config: Config) -> ModelSpec:
    """Mixtral, whose checkpoints have other names than transformers 5."""
    spec = model(config, lambda _: _layer(config))
    return replace(spec, sites=tuple(_with_stored_names(spec, site) for site in spec.sites))


def _with_stored_names(spec: ModelSpec, site: Site) -> Site:
    if not (site.experts or site.role is Role.ROUTER):
        return site
    parent = spec.prefixes.body + site.path.replace(".mlp", ".block_sparse_moe")
    stored = {f"{parent}.{_STORED.get(leaf, leaf)}": Stored(rows) for leaf, rows in site.separate.items()}
    return replace(site, stored=stored)


def olmoe(config: Config) -> ModelSpec:
    """Mixtral's matrices, under transformers 5's names."""
    return replace(model(config, lambda _: _layer(config)), norms_each_head=False)
