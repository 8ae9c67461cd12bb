"""What a consumer will do with an adapter as it stands, foretold from headers."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..adapter import Adapter, Piece, module_names, report_extras
from ..algebra.layout import Layout
from ..base import limits
from ..base.errors import Findings
from ..spec import Site
from ..storage.documents import read_bounded
from .plan import CONFIG_FILE

# From worst to best. A refusal stops the whole load, so it outranks the silent ones.
Outcome = Literal["refused", "misread", "dropped", "applied"]
OUTCOMES: tuple[Outcome, ...] = ("refused", "misread", "dropped", "applied")
_VERBS = {"refused": "refuses", "misread": "silently misreads", "dropped": "silently drops"}

# For a module that a consumer cannot use in any layout: what it does with it, and why.
Lacks = Callable[[Adapter, Site, str], tuple[Outcome, str] | None]


@dataclass
class Verdict:
    consumer: str
    findings: Findings = field(default_factory=Findings)
    outcomes: set[Outcome] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    excludes: set[str] = field(default_factory=set)  # what even a conversion must leave out
    mendable: bool = True  # False if the cause lies outside the adapter, so that no conversion helps

    def add(self, outcome: Outcome, subject: str, reason: str) -> None:
        self.outcomes.add(outcome)
        self.findings.add(reason, f"{self.consumer} {_VERBS[outcome]} {subject}: {reason}")

    def add_lacking(self, adapter: Adapter, site: Site, piece: Piece, lacks: Lacks) -> bool:
        found = [(leaf, lack) for leaf in _leaves(site, piece.layout) if (lack := lacks(adapter, site, leaf))]
        for leaf, (outcome, reason) in found:
            self.add(outcome, piece.key, reason)
            self.excludes.add(exclusion(site, leaf))
        return bool(found)

    def add_if_not_one_file(self, adapter: Adapter) -> bool:
        several = "shards" in adapter.evidence or adapter.format == "megatron-bridge"
        if several:
            self.add("refused", "this folder", "it reads one adapter_model file")
        return several

    def add_if_not_utf8(self, adapter: Adapter) -> None:
        """We forgive more in a config than consumers do."""
        if adapter.path and (adapter.path / CONFIG_FILE).is_file():
            start = read_bounded(adapter.path / CONFIG_FILE, limits.CONFIG_BYTES)[:4]
            if json.detect_encoding(start) != "utf-8":
                self.add("refused", CONFIG_FILE, "it reads only UTF-8, with no byte order mark")

    def add_if_another_file(self, adapter: Adapter, names: Sequence[str]) -> None:
        """For a consumer that is given the folder, and reads the first of these `names` in it."""
        if adapter.weights is None or adapter.path is None:
            return
        taken = next((name for name in names if (adapter.path / name).exists()), None)
        if taken is None:
            self.add("refused", adapter.weights.name, f"it looks for {' or '.join(names)}")
        elif taken != adapter.weights.name:
            self.add("misread", "this folder", f"it reads {taken}, and not {adapter.weights.name}")

    @property
    def outcome(self) -> Outcome:
        return next(outcome for outcome in OUTCOMES if outcome in self.outcomes or outcome == "applied")


def _leaves(site: Site, layout: Layout) -> list[str]:
    return [name.rpartition(".")[2] for name in module_names(site, layout)]


def exclusion(site: Site, leaf: str) -> str:
    """The `--exclude` pattern for this module in every layer."""
    return site.name(leaf).removeprefix(f"layers.{site.layer}.")


def pieces_of(adapter: Adapter) -> Iterator[tuple[Site, Piece]]:
    return ((site, piece) for site, pieces in adapter.blocks.items() for piece in pieces)


def parts_in(adapter: Adapter, path: str) -> set[str]:
    """The parts that are adapted under one parent module."""
    return {
        part
        for site in adapter.spec.by_path[path]
        for piece in adapter.blocks.get(site, ())
        for part in piece.layout.parts
    }


def leaf_of(piece: Piece) -> str:
    return piece.name.rpartition(".")[2]


def has_adapter_name(piece: Piece) -> bool:
    """Whether its keys still hold `.default`, as those of a raw state dict do."""
    return not piece.key.endswith((".lora_A.weight", ".lora_embedding_A"))


def settled(adapter: Adapter, question: str) -> str | None:
    return adapter.evidence[question][0] if question in adapter.evidence else None


def in_megatron_order(adapter: Adapter, site: Site, piece: Piece) -> bool:
    """Whether its rows are stored in another order than transformers' module has them."""
    known: Mapping[str, Layout] = {**site.aliases, **site.modules}
    return settled(adapter, "row order") == "megatron" and known.get(leaf_of(piece), piece.layout) != piece.layout


def refuse_unusable(adapter: Adapter, consumer: str, lacks: Lacks) -> None:
    """Before writing for a consumer: everything in the adapter must be something that it will apply."""
    findings = Findings()
    report_extras(adapter, consumer, findings)
    for site, piece in pieces_of(adapter):
        for leaf in _leaves(site, piece.layout):
            if lack := lacks(adapter, site, leaf):
                findings.add(
                    exclusion(site, leaf),
                    f"{consumer} cannot apply {site.name(leaf)}: {lack[1]}",
                    f"Leave it out with --exclude {exclusion(site, leaf)}, or use merged weights (lora-bridge merge).",
                )
    findings.raise_any()
