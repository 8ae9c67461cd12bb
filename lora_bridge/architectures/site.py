"""A place in a model that an adapter can change. Every format is read into, and written from, these."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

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
    INDEXER_Q = auto()  # sparse attention's indexer, which picks the tokens that each query sees
    INDEXER_K = auto()
    INDEXER_WEIGHTS = auto()
    DELTA_NET_IN = auto()
    DELTA_NET_OUT = auto()
    MAMBA_IN = auto()  # of Mamba-2
    MAMBA_OUT = auto()
    MLP_IN = auto()
    MLP_OUT = auto()
    ROUTER = auto()
    EXPERTS_IN = auto()
    EXPERTS_OUT = auto()
    EXPERTS_LATENT_DOWN = auto()  # into the narrower space in which some models' routed experts work
    EXPERTS_LATENT_UP = auto()
    SHARED_EXPERT_IN = auto()
    SHARED_EXPERT_OUT = auto()
    SHARED_EXPERT_GATE = auto()
    HEAD = auto()
    OTHER_EMBEDDING = auto()  # of positions, say
    OTHER = auto()  # a matrix of which nothing is known but its name and shape


EMBEDDINGS = frozenset({Role.EMBEDDING, Role.HEAD})
DELTA_NET = frozenset({Role.DELTA_NET_IN, Role.DELTA_NET_OUT})
SHARED_EXPERT = frozenset({Role.SHARED_EXPERT_IN, Role.SHARED_EXPERT_OUT})
INDEXER = frozenset({Role.INDEXER_Q, Role.INDEXER_K, Role.INDEXER_WEIGHTS})
MAMBA = frozenset({Role.MAMBA_IN, Role.MAMBA_OUT})
# Few tools know these, so what one does with the other roles says nothing of them.
UNCOMMON = frozenset(
    {*INDEXER, *MAMBA, Role.EXPERTS_LATENT_DOWN, Role.EXPERTS_LATENT_UP, Role.OTHER, Role.OTHER_EMBEDDING}
)


class Stored(NamedTuple):
    """How a checkpoint's tensor holds some of a site.

    Attributes:
        rows: Those that it has.
        transposed: It is `[in, out]`.
        order: If it has them permuted, as for a rotary kernel: the place in `rows` of each of its own.
    """

    rows: Layout
    transposed: bool = False
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Site:
    """Projections that read one input, such as a layer's q, k and v. It is also the unit that we stream by.

    It is a value: two opens of one model give equal sites.

    Attributes:
        role: What it does.
        path: Its parent module in transformers, without the model's prefix: "layers.3.self_attn". In a tower, it is the
            parent's full name.
        inputs: The size of its input.
        outputs: Its output rows, with each part in one run.
        modules: transformers' modules under `path`, or its fused expert parameters, each with its rows.
        aliases: Other names that writers have for some of these rows.
        experts: How many experts each have such projections, or 0.
        layer: Its layer's number, or None outside the language model's layers.
        groups: How many key-value heads its parts are divided among.
        transposed: transformers holds its weights as `[in, out]`.
        tower: The module outside the language model that it is in, such as "visual".
        tower_layer: Its layer's number within that tower, where that is known.
        kernel: A convolution's. Its `inputs` are the channels times this.
        shares_weights: Another module has the same weight, as a tied head has the embedding's.
        stored: The tensors in which checkpoints and transformers 4 have its rows, by their full names without an
            expert's number. A hand-written family gives these only where they are not the modules' own.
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
    tower: str | None = None
    tower_layer: int | None = field(default=None, compare=False)
    kernel: tuple[int, ...] = ()
    shares_weights: bool = field(default=False, compare=False)
    stored: Mapping[str, Stored] = field(default_factory=dict, compare=False)

    def name(self, leaf: str) -> str:
        """A module's name, without the model's prefix."""
        return f"{self.path}.{leaf}" if self.path else leaf

    def name_in_layer(self, leaf: str) -> str:
        """A module's name from its layer on, which is the same in every layer."""
        if self.layer is None:
            return re.sub(r"(?<=\.)\d+(?=\.)", "*", self.name(leaf))
        return f".{self.name(leaf)}".partition(f".{self.layer}.")[2]

    def pattern(self, leaf: str) -> str:
        """The exclusion that leaves out a module and its like."""
        return self.tower or self.name_in_layer(leaf)

    def factor_shapes(self, rows: int, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of one A and one B, as PEFT holds them."""
        channels = self.inputs // math.prod(self.kernel)
        return (rank, channels, *self.kernel), (rows, rank, *(1 for _ in self.kernel))

    @property
    def older_names(self) -> dict[str, Layout]:
        """The full names of `stored` that stand for these rows as they are."""
        return {name: stored.rows for name, stored in self.stored.items() if not stored.order}

    @property
    def is_embedding(self) -> bool:
        """Whether it is a table that is looked up."""
        return self.role in (Role.EMBEDDING, Role.OTHER_EMBEDDING)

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
    def grouped_rows(self) -> Layout:
        """Its rows, with the parts of each key-value head together."""
        return self.outputs.interleaved(self.groups)

    @property
    def alternates(self) -> bool:
        """Whether these are experts whose gate and up rows alternate, as gpt-oss's do."""
        return bool(self.experts) and self.modules[self.leaf].repeats > 1

    def leaves(self, rows: Layout) -> list[str]:
        """The modules that have some of these rows. Experts' gate and up count as one if they come together."""
        modules = self.modules if rows.rows == self.outputs.rows else self.separate
        return [leaf for leaf, layout in modules.items() if layout.overlaps(rows)]
