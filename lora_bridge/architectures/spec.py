"""What a model looks like to an adapter."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from ..algebra.layout import Layout
from .names import LAYERS, Prefixes, TransformersNames
from .site import Role, Site

# Where a spec is from: a hand-written family, transformers' own model, or the names and shapes in a checkpoint.
SpecSource = Literal["family", "transformers", "checkpoint"]


@dataclass(frozen=True)
class ExpertStorage:
    """Where the fused expert weights are held as `[E, in, out]` and not as `[E, out, in]`, and where apart.

    Attributes:
        transposed: transformers 5 holds them as `[E, in, out]`.
        flagged: transformers 5 says so, with `is_transposed`.
        hub_transposed: The published checkpoints and transformers 4 hold them so.
        separate_in_v4: transformers 4 has a module for each expert.
        fused: The model's class holds a layer's experts in one module. Only remote code does not.
    """

    transposed: bool = False
    flagged: bool = False
    hub_transposed: bool = False
    separate_in_v4: bool = True
    fused: bool = True


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """The matrices of a model, from its config alone. It says nothing of any trainer or server.

    Attributes:
        family: The config's `model_type`.
        sites: Its matrices, in the model's order.
        layers: How many layers it has.
        heads: How many attention heads a layer has.
        tied: The head is the embedding.
        multimodal: The language model is one tower of a larger model.
        prefixes: What stands before its sites' names in transformers.
        storage: How its experts' weights are held.
        config: Its config.json.
        norms_each_head: Its norms of queries and keys, if it has any, have one head's size and not all heads'.
        source: Where it is from.
        shapes: Of every tensor, by its full name. Empty for a hand-written family, which has rules for them.
        stored_names: For a spec from transformers: the name in a checkpoint of each tensor that is no matrix, unless
            loading rearranges it.
        resized_from: How many tokens the config has, if training changed that.
        unsettled: The full names of stacked matrices whose orientation or order of rows nothing declares.
        generates: The model can generate text.
        is_encoder_decoder: It does so from an encoder's output.
    """

    family: str
    sites: tuple[Site, ...]
    layers: int
    heads: int
    tied: bool
    multimodal: bool
    prefixes: Prefixes
    storage: ExpertStorage
    config: Mapping[str, Any] = field(repr=False)
    norms_each_head: bool = True
    source: SpecSource = "family"
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict, repr=False)
    stored_names: Mapping[str, str] = field(default_factory=dict, repr=False)
    resized_from: int | None = None
    unsettled: Sequence[str] = ()
    generates: bool = True
    is_encoder_decoder: bool = False

    def is_same_model(self, other: ModelSpec) -> bool:
        """Whether the language models are alike. An adapter may add a tower's matrices that the config does not."""
        ours, others = ([site for site in spec.as_published.sites if not site.tower] for spec in (self, other))
        return ours == others

    def with_towers_of(self, others: Iterable[ModelSpec]) -> ModelSpec:
        """With the matrices that only those adapters' shapes describe."""
        towers = dict.fromkeys(site for other in others for site in other.sites if site.tower)
        unlisted = [site for site in towers if not self.names.parse(site.name(site.leaf))]
        return replace(self, sites=(*self.sites, *unlisted)) if unlisted else self

    @property
    def as_published(self) -> ModelSpec:
        """The model with the vocabulary of its config."""
        return replace(self.resized(self.resized_from), resized_from=None) if self.resized_from else self

    def resized(self, tokens: int) -> ModelSpec:
        """The model after `resize_token_embeddings`."""

        def resize(site: Site) -> Site:
            if site.role is not Role.HEAD:
                return replace(site, inputs=tokens) if site.role is Role.EMBEDDING else site
            rows = Layout.of(**{site.outputs.parts[0]: tokens})
            return replace(site, outputs=rows, modules={site.leaf: rows})

        before = self.resized_from or (self.embedding.inputs if self.embedding else None)
        return replace(self, sites=tuple(map(resize, self.sites)), resized_from=before)

    @cached_property
    def embedding(self) -> Site | None:
        """That of the tokens."""
        return next((site for site in self.sites if site.role is Role.EMBEDDING), None)

    @cached_property
    def experts(self) -> int:
        """How many a sparse layer has, or 0."""
        return max(site.experts for site in self.sites)

    @cached_property
    def names(self) -> TransformersNames:
        """Between its sites and transformers' names."""
        return TransformersNames(self.sites, self.prefixes, self.shapes)

    def siblings(self, site: Site) -> Sequence[Site]:
        """The sites under the same parent module, this one among them."""
        return self.names.sites_under(site.path)

    def has(self, roles: Collection[Role]) -> bool:
        """Whether any site has one of these roles."""
        return not self._roles.isdisjoint(roles)

    @cached_property
    def _roles(self) -> frozenset[Role]:
        return frozenset(site.role for site in self.sites)


MTP = "mtp"
_ATTENTION = (Role.QKV, Role.ATTENTION_OUT)


def in_mtp_layer(spec: ModelSpec, like: Site, depth: int) -> Site:
    """The site in the MTP layer of this number that is as this one of the language model."""
    stored = {name_in_mtp_layer(spec, like, depth, name): held for name, held in like.stored.items()}
    path = name_in_mtp_layer(spec, like, depth, like.path)
    return replace(like, path=path, layer=None, tower=MTP, tower_layer=depth, stored=stored)


def name_in_mtp_layer(spec: ModelSpec, like: Site, depth: int, name: str) -> str:
    """What checkpoints call a module or a tensor of that layer, given its name in the layer of `like`."""
    within = name.partition(f"{LAYERS}.{like.layer}.")[2]
    if spec.family == "nemotron_h":  # attention and the experts are a layer each
        return f"{MTP}.{LAYERS}.{2 * depth + (like.role not in _ATTENTION)}.{within}"
    if spec.family.startswith("qwen"):
        return f"{MTP}.{LAYERS}.{depth}.{within}"
    return f"{spec.prefixes.body}{LAYERS}.{spec.layers + depth}.{within}"
