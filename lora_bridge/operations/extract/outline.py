"""What becomes of each thing that has changed: a pair, a whole tensor, or nothing. The target decides."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...adapter.adapter import Adapter, Origin
from ...adapter.extras import Extra, ExtraFile, ExtraKind, ExtraTensor
from ...adapter.piece import Piece, in_model_order
from ...algebra.layout import Layout
from ...algebra.lora import Lora
from ...architectures.config import changes_between
from ...architectures.names import is_task_head
from ...architectures.parameters import modules_of
from ...architectures.site import EMBEDDINGS, Role, Site
from ...common.errors import FindingKind, LoraBridgeError
from ...common.lazy import torch
from ...common.messages import listing, option
from ...common.notes import Note
from ...conversion.base_model import BaseModel
from ...conversion.options import ExtractOptions, without
from ...conversion.reading import Reading
from ...conversion.selection import Selection
from ...pairs.extras import read_extra, resize_vocabulary
from ...pairs.names import PREFIX
from ...pairs.settings import PeftSettings
from ...storage.file_kinds import MODEL_CONFIG
from ...tools.table import formats
from ...weights.fine_tune import FineTune, WholeTensor
from ..convert import Output

_BETTER_WHOLE = (*EMBEDDINGS, Role.OTHER_EMBEDDING, Role.ROUTER)  # their change has no low rank, or they are small
_TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}

Changed = Mapping[Site, Collection[str]]  # the parts of each


class _AsPeftSaves:
    """Whole tensors under PEFT's keys. It is a `Tensors`."""

    def __init__(self, tensors: Mapping[str, WholeTensor]) -> None:
        self._tensors = {PREFIX + name: tensor for name, tensor in tensors.items()}
        self.infos = {key: tensor.info for key, tensor in self._tensors.items()}

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        return torch.stack([self.read(key) for key in keys])

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        return self._tensors[key].read(rows)


class Outline:
    """`settle` fills it in, and refuses what the target cannot hold before any SVD is computed.

    Attributes:
        pairs: The rows that get one pair each, grouped as the target holds them.
        whole: The tensors that are carried as they are.
        left_out: Those that the user does without.
    """

    def __init__(
        self, fine_tune: FineTune, base: BaseModel, folder: Path, output: Output, options: ExtractOptions
    ) -> None:
        self._fine_tune, self._spec, self._base, self._output = fine_tune, fine_tune.spec, base, output
        self._format, self._is_lossy = formats()[output.to], options.get("lossy")
        self._consumer, self._selection = self._format.consumer(output.writing), Selection(options)
        self._takes_whole = self._format.carries_edits or output.new_base is not None
        origin = Origin(folder, folder, model_folder=base.folder)
        self._adapter = Adapter(
            "peft", base.spec, {}, base.naming, origin=origin, base=base.location, is_extracted=True
        )
        self.pairs: list[tuple[Site, Layout]] = []
        self.whole: dict[str, WholeTensor] = {}
        self.left_out: dict[str, WholeTensor] = {}

    def settle(self, changed: Changed, others: Sequence[str]) -> None:
        """`changed` and `others` are what the survey has found."""
        if not (changed or others):
            advice = f"Check that the first is the fine-tuned one, and {option('model')} its base."
            raise LoraBridgeError("the two checkpoints have the same weights", advice, kind=FindingKind.BASE)
        for name in others:
            (self.whole if self._is_wanted(name) else self.left_out)[name] = self._fine_tune.others[name]
        paired: dict[Site, set[str]] = {}
        for site, parts in changed.items():
            for leaf in site.leaves(site.outputs) if site.experts else site.leaves(site.outputs.only(parts)):
                if not self._is_wanted(self._spec.names.name(site, leaf)):
                    self.left_out |= self._weight(site, leaf)
                elif self._can_be_a_pair(site, leaf):
                    paired.setdefault(site, set()).update(part for part in parts if part in site.modules[leaf].parts)
                else:
                    self.whole |= self._weight(site, leaf)
        if not paired:
            problem = f"no matrix that can take a pair has changed, only {listing([*self.whole, *self.left_out], 3)}"
            raise LoraBridgeError(problem, "Serve the tuned model itself.", kind=FindingKind.UNSUPPORTED)
        self._group(paired)
        self._read_whole()
        self._leave_out_unheld(paired)

    def adapter(self, pieces: Mapping[Site, Sequence[Piece]]) -> Adapter:
        """The result, given the pieces for `pairs`."""
        notes = [f"the tuned model lacks {tower}, which counts as unchanged" for tower in self._fine_tune.absent]
        adapter = self._adapter.noting(*notes)
        notes_in_all: list[Note] = [*adapter.notes, *self._selection.notes()]
        return replace(adapter, pieces=in_model_order(adapter.spec, pieces), notes=notes_in_all)

    def _is_wanted(self, name: str) -> bool:
        selection = self._selection
        return not selection.excluded(name) and (not selection.included or selection.included(name))

    def _weight(self, site: Site, leaf: str) -> dict[str, WholeTensor]:
        return {
            self._spec.names.name(site, leaf) + ("" if site.experts else ".weight"): self._fine_tune.whole(site, leaf)
        }

    def _can_be_a_pair(self, site: Site, leaf: str) -> bool:
        if site.role in EMBEDDINGS and self._spec.resized_from:
            return False
        if (site.shares_weights and site.role not in EMBEDDINGS) or (self._takes_whole and _is_better_whole(site)):
            return False
        return not (self._consumer and self._consumer.unsupported(self._spec, site, leaf))

    def _group(self, paired: dict[Site, set[str]]) -> None:
        """One SVD for each of the target's own pairs is the best that it can hold at a rank."""
        writing = without(self._output.writing, "alpha")
        try:
            plan = self._format.plan(self._trial(paired), writing)
        except LoraBridgeError:
            optional = [site for site in paired if _is_better_whole(site)]
            if len(optional) in (0, len(paired)):
                raise
            for site in optional:
                del paired[site]
                self.whole |= self._weight(site, site.leaf)
            plan = self._format.plan(self._trial(paired), writing)
        slots: dict[Site, list[Layout]] = {}
        for slot in plan.outputs:
            slots.setdefault(slot.site, []).append(slot.layout)
        for site, parts in paired.items():
            remaining = set(parts)
            for layout in (*slots.get(site, ()), *site.separate.values()):
                if found := remaining.intersection(layout.parts):
                    self.pairs.append((site, site.outputs.only(found)))
                    remaining -= found

    def _trial(self, paired: Changed) -> Adapter:
        """An adapter of these modules whose values mean nothing, from which the target can plan."""

        def pieces(site: Site) -> Iterator[Piece]:
            for leaf, layout in site.separate.items():
                if (rows := layout.only(paired[site])).parts:
                    yield Piece(site.name(leaf), rows, 1, 1.0, "float32", partial(_ones, site, rows))

        return replace(self._adapter, pieces=in_model_order(self._spec, {site: list(pieces(site)) for site in paired}))

    def _read_whole(self) -> None:
        """As the edits that PEFT would have saved."""
        config, saved = self._config(), self._saved_modules()
        tensors = _AsPeftSaves({**{name: t for module in saved.values() for name, t in module.items()}, **self.whole})
        settings = PeftSettings({**config, "r": 1, "lora_alpha": 1, "modules_to_save": list(saved)})
        reading = Reading(self._base, {})
        resize_vocabulary(reading, tensors, settings, tensors.infos)
        for key in tensors.infos:
            read_extra(reading, tensors, settings, key)
        reading.findings.raise_any()
        changes = changes_between(self._spec.config, self._fine_tune.tuned.spec.config)
        if changes and self._is_wanted(MODEL_CONFIG) and (folder := self._adapter.origin.folder):
            names = dict.fromkeys(("name", "exclude", "file"), MODEL_CONFIG)
            file: dict[str, Any] = {**names, "path": folder / MODEL_CONFIG, "changes": changes}
            reading.extras.append(ExtraFile(kind=ExtraKind.MODEL_CONFIG, **file))
            reading.note(f"the tuned model's {MODEL_CONFIG} changes {listing(changes)}, and goes with the adapter")
        own = [extra.name for extra in reading.extras if extra.kind is ExtraKind.BASE_WEIGHT]
        if own and self._format.carries_edits:
            reading.note(f"PEFT loads {listing(own, 2)} into the base itself, where other adapters then get them too")
        self._adapter = replace(
            self._adapter, spec=reading.spec, extras=reading.extras, config=config, notes=reading.notes
        )

    def _config(self) -> dict[str, Any]:
        classes = str(self._fine_tune.tuned.spec.config.get("architectures"))
        task = next((task for ending, task in _TASKS.items() if ending in classes), None)
        return {**self._base.naming, "task_type": task, "ensure_weight_tying": self._fine_tune.tuned.spec.tied}

    def _saved_modules(self) -> dict[str, dict[str, WholeTensor]]:
        """Those of which PEFT can keep a copy for this adapter alone, each with all its tensors."""
        spec, by_module = self._spec, dict[str, dict[str, WholeTensor]]()
        for name, tensor in self._fine_tune.others.items():
            by_module.setdefault(name.rpartition(".")[0], {})[name] = tensor
        modules = {*modules_of(spec), *by_module}
        parents = {module.rpartition(".")[0] for module in modules}
        is_simple_tie = sum(site.shares_weights for site in spec.sites) <= len(EMBEDDINGS)
        paired = {site for site, _ in self.pairs}
        saved = {}
        for module in dict.fromkeys(name.rpartition(".")[0] for name in self.whole):
            found = spec.names.parse(module)
            is_vocabulary = found is not None and found.site.role in EMBEDDINGS
            if not module or module in parents or is_task_head(module) or spec.names.experts_under(module):
                continue
            if found and (found.site in paired or (found.site.shares_weights and not is_simple_tie)):
                continue
            # PEFT takes every module whose name merely ends so.
            if (is_vocabulary or self._format.carries_edits) and sum(other.endswith(module) for other in modules) == 1:
                weight = self._weight(found.site, module.rpartition(".")[2]) if found else {}
                saved[module] = by_module.get(module, {}) | weight
        return saved

    def _leave_out_unheld(self, paired: Changed) -> None:
        if self._takes_whole:
            return
        adapter = self._trial(paired)
        unheld: list[Extra] = self._consumer.unheld(adapter) if self._consumer else list(adapter.extras)
        if not unheld:
            return
        names = [extra.name.removeprefix(PREFIX) for extra in unheld]
        if adapter.spec.resized_from or not self._is_lossy:
            raise self._refusal(names, bool(adapter.spec.resized_from))
        for extra in (extra for extra in unheld if isinstance(extra, ExtraTensor)):
            if (name := extra.name.removeprefix(PREFIX)) in self.whole:
                self.left_out[name] = self.whole.pop(name)
        held = [extra for extra in adapter.extras if extra not in unheld]
        self._adapter = replace(self._adapter, extras=held, notes=()).noting(
            f"left out, as {self._output.to} cannot hold them: {listing(names, 3)}"
        )

    def _refusal(self, names: Sequence[str], has_new_tokens: bool) -> LoraBridgeError:
        keeping = [f"{option('to', 'peft')} keeps them."]
        if self._consumer:
            keeping.append(f"So does {option('merge_rest', 'FOLDER')}, which writes them into a new base.")
        without_them = f"To do without them, pass {option('lossy', True)}. The report says what that costs."
        return LoraBridgeError(
            f"training also changed {listing(names, 3)}, which {self._output.to} cannot hold in an adapter",
            " ".join(keeping),
            "The model has other tokens than its base, and cannot do without them." if has_new_tokens else without_them,
            kind=FindingKind.UNSUPPORTED,
        )


def _is_better_whole(site: Site) -> bool:
    return site.role in _BETTER_WHOLE or bool(site.kernel)


def _ones(site: Site, rows: Layout, experts: range) -> Lora:
    return Lora(torch.ones(len(experts), 1, site.inputs), torch.ones(len(experts), rows.rows, 1), 1.0)
