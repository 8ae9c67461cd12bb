"""What a model looks like to an adapter. Formats read these values and never name a family."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from .algebra.layout import Layout

Role = Literal[
    "qkv", "attention_out", "latent", "delta", "mlp", "shared", "experts", "router", "shared_gate", "embedding", "head"
]
# How tensor parallelism cuts Megatron's matrix: equal blocks of rows, a slice of each part's rows, or columns.
Split = Literal["rows", "parts", "columns", "none"]


@dataclass(frozen=True, eq=False)
class Site:
    """Projections that read one input and that Megatron holds as one matrix. It is the block that we stream by."""

    role: Role
    path: str  # the parent module in transformers, without the model's prefix: "layers.3.self_attn"
    inputs: int
    modules: Mapping[str, Layout]  # transformers' modules, or its fused expert parameters
    fused: Layout  # the rows of Megatron's matrix
    megatron: str  # that matrix's module, within its layer
    split: Split
    aliases: Mapping[str, Layout] = field(default_factory=dict)  # what other writers call these rows
    experts: int = 0
    layer: int | None = None

    def name(self, leaf: str) -> str:
        return f"{self.path}.{leaf}" if self.path else leaf

    @property
    def batch(self) -> int:
        return self.experts or 1

    @property
    def separate(self) -> Mapping[str, Layout]:
        """The modules, with experts' gate and up apart."""
        if self.experts:
            return {f"{part}_proj": self.fused.only([part]) for part in self.fused.parts}
        return self.modules

    def megatron_rows(self, ranks: int) -> Layout:
        """The rows of all tensor-parallel ranks, one rank after the other."""
        return self.fused.dealt(ranks) if self.split == "parts" else self.fused


@dataclass(frozen=True)
class ExpertStorage:
    """Who holds the fused expert weights as `[E, in, out]` and not as `[E, out, in]`, and who holds them apart."""

    transposed: bool = False  # transformers 5
    flagged: bool = False  # transformers 5 tells PEFT so
    hub_transposed: bool = False  # published checkpoints, and transformers 4
    separate_in_v4: bool = True  # transformers 4 has a module per expert, which current PEFT knows how to fuse


EMBEDDINGS: tuple[Role, ...] = ("embedding", "head")


@dataclass(frozen=True)
class Vllm:
    """What vLLM's class for this model does with an adapter, and with base weights."""

    fused_experts: bool = False  # it wants PEFT's fused experts, and not a pair per expert
    refuses: tuple[Role, ...] = ()
    ignores: tuple[Role, ...] = ()  # it loads these, but its forward pass does not use them
    other_prefixes: tuple[str, ...] = ()  # accepted besides transformers' own
    rotary_head: int = 0  # it reorders the base rows of q and k within heads of this size
    stacked_weights: bool = True  # load_weights takes experts stacked
    wraps_weights: bool = False  # with LoRA enabled, load_weights wants `.base_layer` in the name of every linear


@dataclass(frozen=True)
class Consumers:
    vllm: Vllm = Vllm()
    sglang_lacks: tuple[Role, ...] | None = ()  # None: SGLang's LoRA does not fit this class at all
    art: Literal["separate", "fused"] | None = None  # whether an expert's gate and up share an A. None: no handler
    megatron: bool = True  # we know how Megatron's own modules hold it
    router_bias: bool = False  # Bridge expects router.expert_bias in an adapter's checkpoint


@dataclass(frozen=True, eq=False)
class ModelSpec:
    family: str
    sites: tuple[Site, ...]
    layers: int
    heads: int
    tied: bool
    multimodal: bool
    body_prefix: str  # of the layers and the embedding in transformers
    head_prefix: str
    storage: ExpertStorage
    consumers: Consumers
    legacy_names: Mapping[str, str]  # path segments that checkpoints and transformers 4 spell another way
    config: Mapping[str, object]

    @cached_property
    def experts(self) -> int:
        return max(site.experts for site in self.sites)

    @cached_property
    def by_name(self) -> Mapping[str, tuple[Site, Layout]]:
        return {
            site.name(leaf): (site, layout)
            for site in self.sites
            for leaf, layout in {**site.aliases, **site.modules}.items()
        }

    @cached_property
    def by_path(self) -> Mapping[str, Sequence[Site]]:
        sites: dict[str, list[Site]] = {}
        for site in self.sites:
            sites.setdefault(site.path, []).append(site)
        return sites

    @cached_property
    def geometry(self) -> object:
        """Equal for two specs if an adapter of one fits the other."""
        return [(site.path, site.inputs, site.experts, dict(site.modules)) for site in self.sites]

    def full_name(self, site: Site, leaf: str, legacy: bool = False) -> str:
        """The module's name in transformers."""
        name = site.name(leaf)
        if legacy and site.role in ("experts", "router"):
            name = ".".join(self.legacy_names.get(segment, segment) for segment in name.split("."))
        return (self.head_prefix if site.role == "head" else self.body_prefix) + name
