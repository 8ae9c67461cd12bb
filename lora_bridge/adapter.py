"""The neutral form that every format is read into and written from. It holds shapes, and loads values on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .algebra.layout import Layout
from .algebra.lora import Lora
from .algebra.regroup import Update
from .base.errors import Findings
from .base.lazy import torch
from .spec import ModelSpec, Site
from .storage.tensors import Info

Form = Literal["plain", "fused", "per-expert", "stacked"]


@dataclass(frozen=True, eq=False)
class Piece:
    """An update that is not loaded yet: rows that share one A, grouped as the source grouped them."""

    name: str  # the module as the source calls it
    layout: Layout
    rank: int
    scale: float
    dtype: str
    load: Callable[[range], Lora]  # for a run of the site's experts
    form: Form = "plain"
    key: str = ""  # one of its tensors, as the source calls it
    absent_experts: int = 0  # which the source does not adapt, and which load as zeros
    untrained: bool = False  # B is all zeros; known only after compacting

    def whole(self, site: Site) -> Lora:
        """Its factors, with an entry for every expert."""
        return self.load(range(site.batch)).expand(site.batch)


@dataclass
class LeftOut:
    """What exclusions took from a source."""

    updates: list[Callable[[], Lora]] = field(default_factory=list)
    unmeasured: bool = False  # there was more, which is no low-rank update that we can read


@dataclass(frozen=True)
class Extra:
    """Something in the source that is no LoRA pair of the language model. Only PEFT's own format can carry it."""

    name: str
    kind: str
    exclude: str | None  # the --exclude pattern that leaves it out, if the rest makes sense without it
    settings: Mapping[str, Any] = field(default_factory=dict)  # what an adapter_config.json must say about it
    info: Info | None = None
    load: Callable[[], torch.Tensor] | None = None
    pair: tuple[str, int, float] | None = None  # a LoRA factor outside the language model: module, rank, scale
    resized: bool = False  # it is for a vocabulary of another size than the model's
    advice: str = "Merge it into the base with PEFT, or train a plain LoRA."

    @property
    def way_out(self) -> str:
        return f"To do without it, pass --exclude {self.exclude}." if self.exclude else self.advice


@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    """An adapter, checked against its model's config. Get one from `open_adapter` or `from_megatron`.

    `format`, `notes` and `describe()` are public. The other fields are the library's own.
    """

    format: str
    spec: ModelSpec
    blocks: Mapping[Site, Sequence[Piece]]  # in the model's order
    config: Mapping[str, Any] = field(default_factory=dict)  # its adapter_config.json
    evidence: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # layout question: answer, how we know
    notes: Sequence[str] = ()
    extras: Sequence[Extra] = ()
    left_out: LeftOut = field(default_factory=LeftOut)
    changes: frozenset[str] = frozenset()  # what reading did to its values, besides moving them
    stated_alpha: float | None = None  # what `source_alpha` put in the place of the source's own
    path: Path | None = None  # its folder
    weights: Path | None = None  # the one file in it that was read, unless it is shards or a checkpoint
    named: Path | None = None  # the folder or file that the user gave
    model_path: Path | None = None
    device: torch.device | None = None  # of a state dict

    def __repr__(self) -> str:
        return f"<Adapter: {self.format}, {self.spec.family}, {sum(map(len, self.blocks.values()))} modules>"

    def describe(self) -> dict[str, Any]:
        """What it is and how we know, from headers alone. `lora-bridge inspect --json` prints this."""
        groups: dict[tuple[str, int, float, str, int], list[int | None]] = {}
        parameters = 0
        for site, pieces in self.blocks.items():
            for piece in pieces:
                name = " + ".join(module_names(site, piece.layout)).replace(f"layers.{site.layer}.", "")
                groups.setdefault((name, piece.rank, piece.scale, piece.dtype, site.experts), []).append(site.layer)
                parameters += (site.batch - piece.absent_experts) * piece.rank * (site.inputs + piece.layout.rows)
        return {
            "format": self.format,
            "family": self.spec.family,
            "base_model": self.config.get("base_model_name_or_path"),
            "parameters": parameters,
            "layout": {key: {"value": value, "evidence": why} for key, (value, why) in self.evidence.items()},
            "modules": [
                dict(zip(("name", "rank", "scale", "dtype", "experts"), group, strict=True))
                | {"layers": [layer for layer in layers if layer is not None]}
                for group, layers in groups.items()
            ],
            "other": [{"name": extra.name, "kind": extra.kind} for extra in self.extras],
            "notes": list(self.notes),
        }


def module_names(site: Site, layout: Layout) -> list[str]:
    """transformers' names for the modules that these rows belong to."""
    modules = site.modules if layout.rows == site.fused.rows else site.separate
    return [site.name(leaf) for leaf, rows in modules.items() if rows.shares(layout)]


def load_updates(site: Site, pieces: Iterable[Piece], experts: range | None = None) -> list[Update]:
    return [Update(piece.layout, piece.load(experts or range(site.batch))) for piece in pieces]


def in_model_order(spec: ModelSpec, blocks: Mapping[Site, Sequence[Piece]]) -> dict[Site, Sequence[Piece]]:
    """Sites and pieces in an order that does not depend on the source's, so that output doesn't either."""
    return {site: in_part_order(site, blocks[site]) for site in spec.sites if blocks.get(site)}


def in_part_order(site: Site, pieces: Iterable[Piece]) -> list[Piece]:
    return sorted(pieces, key=lambda piece: min(map(site.fused.parts.index, piece.layout.parts)))


def report_extras(adapter: Adapter, target: str, findings: Findings) -> None:
    for extra in adapter.extras:
        findings.add(extra.kind, f"{extra.name} is {extra.kind}, which {target} cannot hold", extra.way_out)


def refuse_extras(adapter: Adapter, target: str) -> None:
    findings = Findings()
    report_extras(adapter, target, findings)
    findings.raise_any()
