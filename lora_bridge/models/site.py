"""A place in a model that an adapter can change. Every format is read into, and written from, these."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from ..algebra.layout import Layout


class Role(Enum):
    """What a site does in its model."""

    EMBEDDING = auto()
    QKV = auto()
    ATTENTION_OUT = auto()
    LATENT_Q = auto()  # latent attention's queries, where they have no bottleneck
    LATENT_Q_DOWN = auto()
    LATENT_Q_UP = auto()
    LATENT_KV_DOWN = auto()
    LATENT_KV_UP = auto()
    DELTA_NET_IN = auto()
    DELTA_NET_OUT = auto()
    MLP_IN = auto()
    MLP_OUT = auto()
    ROUTER = auto()
    EXPERTS_IN = auto()
    EXPERTS_OUT = auto()
    SHARED_EXPERT_IN = auto()
    SHARED_EXPERT_OUT = auto()
    SHARED_EXPERT_GATE = auto()
    HEAD = auto()
    OTHER = auto()  # a matrix of which nothing is known but its name and shape


EMBEDDINGS = frozenset({Role.EMBEDDING, Role.HEAD})
DELTA_NET = frozenset({Role.DELTA_NET_IN, Role.DELTA_NET_OUT})
SHARED_EXPERT = frozenset({Role.SHARED_EXPERT_IN, Role.SHARED_EXPERT_OUT})


@dataclass(frozen=True)
class Site:
    """Projections that read one input, such as a layer's q, k and v. It is also the unit that we stream by.

    It is a value: two opens of one model give equal sites.

    Attributes:
        role: What it does.
        path: Its parent module in transformers, without the model's prefix: "layers.3.self_attn".
        inputs: The size of its input.
        outputs: Its output rows, with each part in one run.
        modules: transformers' modules under `path`, or its fused expert parameters, each with its rows.
        aliases: Other names that writers have for some of these rows.
        experts: How many experts each have such projections, or 0.
        layer: Its layer's number, or None for the embedding and the head.
        groups: How many key-value heads its parts are divided among.
        transposed: transformers holds its weights as `[in, out]`.
    """

    role: Role
    path: str
    inputs: int
    outputs: Layout
    modules: Mapping[str, Layout] = field(hash=False)
    aliases: Mapping[str, Layout] = field(default_factory=dict, hash=False)
    experts: int = 0
    layer: int | None = None
    groups: int = 1
    transposed: bool = False

    def name(self, leaf: str) -> str:
        """A module's name, without the model's prefix."""
        return f"{self.path}.{leaf}" if self.path else leaf

    def name_in_layer(self, leaf: str) -> str:
        """A module's name from its layer on, which is the same in every layer."""
        return self.name(leaf) if self.layer is None else self.name(leaf).partition(f".{self.layer}.")[2]

    @property
    def leaf(self) -> str:
        """Its first module. Experts and most other sites have just one."""
        return next(iter(self.modules))

    @property
    def batch(self) -> int:
        """The length of its factors' first axis."""
        return self.experts or 1

    @cached_property
    def separate(self) -> Mapping[str, Layout]:
        """The modules, with experts' gate and up apart."""
        if self.experts:
            return {f"{part}_proj": self.outputs.only([part]) for part in self.outputs.parts}
        return self.modules

    @property
    def alternates(self) -> bool:
        """Whether these are experts whose gate and up rows alternate, as gpt-oss's do."""
        return bool(self.experts) and self.modules[self.leaf].repeats > 1

    def leaves(self, rows: Layout) -> list[str]:
        """The modules that have some of these rows. Experts' gate and up count as one if they come together."""
        modules = self.modules if rows.rows == self.outputs.rows else self.separate
        return [leaf for leaf, own in modules.items() if own.overlaps(rows)]
