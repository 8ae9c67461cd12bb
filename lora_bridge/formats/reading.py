"""What all readers share: they gather pieces, findings and evidence, and end with an Adapter or with every finding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..adapter import Adapter, Extra, LeftOut, Piece, in_model_order
from ..algebra.lora import Lora, all_finite
from ..algebra.regroup import Update, regroup
from ..base import dtypes
from ..base.errors import Findings, LoraBridgeError, listing, warn
from ..base.lazy import torch
from ..spec import ModelSpec, Site
from ..storage.copies import find_copies
from ..storage.raw import SourceFile
from ..storage.tensors import Info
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
        self.unchecked: list[str] = []  # tensors of which the spec knows no shape
        self.left_out = LeftOut()
        self.changes: set[str] = set()  # what loading does to values, besides moving them
        self._stated_alpha: float | None = None
        self.is_aside = False  # it reads only what exclusions left out, so gaps are expected

    def read_keys(self, keys: Collection[str], read: Callable[[Reading, Collection[str]], None]) -> None:
        """Read the keys that no exclusion matches. The others are read aside, only to learn what they would add."""
        excluded = dict.fromkeys(filter(self.excluded, keys)) if self.excluded else {}
        read(self, [key for key in keys if key not in excluded] if excluded else keys)
        if not excluded:
            return
        aside = Reading(self.spec, {**self.hints, "exclude": None}, self._one_of_several)
        aside.is_aside = True
        read(aside, excluded)
        self.left_out.updates += [partial(p.whole, site) for site, pieces in aside.blocks.items() for p in pieces]
        self.left_out.updates += aside.left_out.updates
        self.left_out.unmeasured |= bool(aside.findings.all() or aside.extras)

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
        self._stated_alpha = None if value == recorded else value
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
            kept = set(piece.layout.parts) - gone
            if gone:
                self.left_out.updates.append(partial(_only(piece, gone).whole, site))
            if not kept:
                return
            piece = _only(piece, kept) if gone else piece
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
        if len(set(found.values())) > 1:
            self.changes.add("cast")
        return dtypes.widest(found.values())

    def is_empty(self, key: str, info: Info) -> bool:
        """Whether the tensor has no elements, which is then a finding."""
        if not info.nbytes:
            self.findings.add(
                "empty",
                f"{key} is empty: its shape is {list(info.shape)}",
                "DeepSpeed ZeRO-3 leaves such tensors when an adapter is saved before its weights are gathered.",
                "Save it again with stage3_gather_16bit_weights_on_model_save, or recover it from DeepSpeed's own "
                "checkpoint with zero_to_fp32.py.",
            )
        return not info.nbytes

    def note_copies(self, starts: Mapping[SourceFile, int], exception: str = "") -> None:
        """These files hold different parts of the adapter, each from its offset on."""
        if copies := find_copies(starts):
            self.notes.append(
                f"{copies[0].name} and {copies[1].name} hold different parts of the adapter, but identical values: "
                f"{exception}one was copied over the other"
            )

    def finish(self, format: str, config: Mapping[str, Any]) -> Adapter:
        self.findings.raise_any()
        blocks = in_model_order(self.spec, self.blocks)
        if not blocks:
            other = [f"It has {self.extras[0].name}, which is {self.extras[0].kind}."] if self.extras else []
            raise LoraBridgeError(
                "the adapter has no LoRA pair for the language model",
                *other,
                *self.excluded.notes(),
                "Was it saved before its weights were gathered from the ranks, as under DeepSpeed ZeRO-3?",
            )
        notes = [*dict.fromkeys(self.notes), *self.excluded.notes()]
        if self.unchecked:
            notes.append(f"{listing(self.unchecked, 1)}: outside the language model, so the shape is not checked")
        warn(notes)
        return Adapter(
            format=format,
            spec=self.spec,
            blocks=blocks,
            config=config,
            evidence=self.evidence,
            notes=notes,
            extras=self.extras,
            left_out=self.left_out,
            changes=frozenset(self.changes),
            stated_alpha=self._stated_alpha,
        )


def _only(piece: Piece, parts: set[str]) -> Piece:
    layout = piece.layout.only(parts)
    load: Callable[[range], Lora] = lambda experts: regroup([Update(piece.layout, piece.load(experts))], layout)  # noqa: E731
    return replace(piece, layout=layout, load=load)


def finite(stack: torch.Tensor, keys: Sequence[str]) -> torch.Tensor:
    """The tensor, unless it has NaN or infinity. `keys` names the whole, or each entry of its first axis."""
    if all_finite(stack):
        return stack
    key = keys[0] if len(keys) == 1 else next(k for k, entry in zip(keys, stack, strict=True) if not all_finite(entry))
    raise LoraBridgeError(f"{key} holds NaN or infinity", "Training diverged or overflowed: use an earlier checkpoint.")
