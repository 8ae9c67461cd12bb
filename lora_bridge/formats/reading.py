"""What all readers share: they gather pieces, findings and evidence, and end with an Adapter or with every finding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..adapter import Adapter, Extra, Piece, in_model_order
from ..algebra.lora import Lora, all_finite
from ..algebra.regroup import Update, regroup
from ..base import dtypes
from ..base.errors import Findings, LoraBridgeError, warn
from ..base.lazy import torch
from ..spec import ModelSpec, Site
from .options import Exclusions, Hints, flag, is_scale

WRONG_MODEL = "Was this adapter trained on another model? Check --model."


class Reading:
    def __init__(self, spec: ModelSpec, hints: Hints, one_of_several: bool = False) -> None:
        self.spec, self.hints, self._one_of_several = spec, hints, one_of_several
        self.excluded = Exclusions(hints.get("exclude"))
        self.findings = Findings()
        self.notes: list[str] = []
        self.evidence: dict[str, tuple[str, str]] = {}
        self.extras: list[Extra] = []
        self.blocks: dict[Site, list[Piece]] = defaultdict(list)

    def stated(self, keyword: str, recorded: Any, where: str) -> tuple[Any, str] | None:
        """The value that a flag or the source itself states, and which of them did."""
        given = self.hints.get(keyword)
        if given is None or given == recorded:
            return None if recorded is None else (recorded, f"stated by {where}")
        if recorded is not None and self._one_of_several:
            self.notes.append(f"{flag(keyword)} {given} is not applied to an adapter in which {where} says {recorded}")
            return recorded, f"stated by {where}"
        if recorded is not None:
            self.notes.append(f"{flag(keyword)} {given} overrides {where}, which says {recorded}")
        return given, f"stated by {flag(keyword)}"

    def alpha(self, recorded: Any, where: str) -> Any:
        """What is no alpha is passed on as it is, for the reader to refuse, unless a flag takes its place."""
        value, why = self.stated("source_alpha", recorded if is_scale(recorded) else None, where) or (recorded, "")
        if why:
            self.evidence["alpha"] = (f"{value:g}", why)
        return value

    def add(self, site: Site, piece: Piece) -> None:
        if self.excluded:
            gone = {
                part
                for leaf, layout in {**site.modules, **site.separate}.items()
                if layout.shares(piece.layout) and self.excluded(self.spec.full_name(site, leaf))
                for part in layout.parts
            }
            if gone.issuperset(piece.layout.parts):
                return
            piece = _without(piece, gone) if gone else piece
        for other in self.blocks[site]:
            if other.layout.shares(piece.layout):
                self.findings.add(
                    "twice", f"{piece.name} and {other.name} adapt the same rows", "Leave one out with --exclude."
                )
        self.blocks[site].append(piece)

    def dtype_of(self, found: Mapping[str, str]) -> str | None:
        """The dtype that holds these factors, or None and a finding."""
        for key, dtype in found.items():
            if dtype not in dtypes.EPSILON:
                advice = "Save the adapter unquantised, in float32, bfloat16 or float16."
                self.findings.add("dtype", f"{key} has dtype {dtype}", advice)
                return None
        return dtypes.widest(found.values())

    def finish(self, format: str, config: Mapping[str, Any]) -> Adapter:
        self.findings.raise_any()
        blocks = in_model_order(self.spec, self.blocks)
        if not blocks:
            other = [f"It has {self.extras[0].name}, which is {self.extras[0].kind}."] if self.extras else []
            raise LoraBridgeError(
                "the adapter has no LoRA pair for the language model",
                *other,
                *self.excluded.notes(),
                "Was it saved before its weights were gathered from the ranks?",
            )
        notes = [*dict.fromkeys(self.notes), *self.excluded.notes()]
        warn(notes)
        return Adapter(format, self.spec, blocks, config, self.evidence, notes, self.extras)


def _without(piece: Piece, parts: set[str]) -> Piece:
    layout = piece.layout.only(set(piece.layout.parts) - parts)
    load: Callable[[range], Lora] = lambda experts: regroup([Update(piece.layout, piece.load(experts))], layout)  # noqa: E731
    return replace(piece, layout=layout, load=load)


def finite(stack: torch.Tensor, keys: Sequence[str]) -> torch.Tensor:
    """The tensor, unless it has NaN or infinity. `keys` names the whole, or each entry of its first axis."""
    if all_finite(stack):
        return stack
    key = keys[0] if len(keys) == 1 else next(k for k, entry in zip(keys, stack, strict=True) if not all_finite(entry))
    raise LoraBridgeError(f"{key} holds NaN or infinity", "Training diverged or overflowed: use an earlier checkpoint.")
