"""Reading any set of PEFT-like keys into pieces, with every shape held against the model."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from ...adapter import Form, Piece
from ...algebra.layout import Layout
from ...algebra.lora import Lora
from ...base import dtypes
from ...base.errors import listing
from ...base.lazy import torch
from ...spec import Site
from ...storage.tensors import Tensors
from ..reading import WRONG_MODEL, Reading, finite
from . import keys
from .extras import read_extra, read_other_tower
from .fused import read_fused
from .keys import Pair
from .settings import Settings

# From the row order that transformers gives a module to the one that its B has in this source.
RowOrder = Callable[[Site, Layout, Pair], Layout]


def read_pairs(
    reading: Reading, tensors: Tensors, settings: Settings, row_order: RowOrder, marker: Mapping[str, Any]
) -> None:
    """Add every tensor to the reading, as a piece, an extra or a finding."""
    reading.extras += settings.variants()
    reading.read_keys(
        tensors.infos, lambda own, keys: _PairReader(own, tensors, settings, row_order).read(keys, marker)
    )


class _PairReader:
    def __init__(self, reading: Reading, tensors: Tensors, settings: Settings, row_order: RowOrder) -> None:
        self.reading, self.tensors, self.settings, self.row_order = reading, tensors, settings, row_order
        self.spec, self.findings, self.infos = reading.spec, reading.findings, tensors.infos
        self.leaves = {leaf for site in self.spec.sites for leaf in site.modules}
        self.expert_sites = {path: sites for path, sites in self.spec.by_path.items() if sites[0].experts}

    def read(self, names: Collection[str], marker: Mapping[str, Any]) -> None:
        pairs, others, repeats = keys.group(names)
        for key in others:
            read_extra(self.reading, self.tensors, self.settings, key)
        for first, second in repeats:
            advice = "The file holds several adapters. Leave the others out with --exclude NAME."
            self.findings.add("several", f"{first} and {second} are not of one adapter", advice)
        fused = []
        for pair in pairs:
            name = keys.canonical(pair.module, self.spec)
            if self._is_placeholder(pair, name) or not self._complete(pair):
                continue
            if keys.in_other_tower(pair.module):
                read_other_tower(self.reading, self.tensors, self.settings, pair)
            elif sites := self.expert_sites.get(name.removesuffix(".base_layer")):
                fused.append((pair, sites))
            elif name in self.spec.by_name:
                self._read_pair(pair, *self.spec.by_name[name])
            else:
                self._report_unknown(pair, name)
        read_fused(self.reading, self.tensors, self.settings, marker, fused)

    def _is_placeholder(self, pair: Pair, name: str) -> bool:
        """Tinker saves empty factors for a projection of the experts that it did not train."""
        stacked = not pair.per_expert and name in self.spec.by_name and self.spec.by_name[name][0].experts
        return bool(stacked) and not any(self.infos[key].nbytes for key in (*pair.a.values(), *pair.b.values()))

    def _complete(self, pair: Pair) -> bool:
        if pair.a.keys() == pair.b.keys():
            examples = {self.infos[key]: key for factor in (pair.b, pair.a) for key in factor.values()}
            return not sum(self.reading.is_empty(key, info) for info, key in examples.items())
        for own, other, missing in ((pair.a, pair.b, "B"), (pair.b, pair.a, "A")):
            for key in (key for expert, key in own.items() if expert not in other):
                self.findings.add("unpaired", f"{key} has no lora_{missing}", "The file is incomplete. Save it again.")
        return False

    def _report_unknown(self, pair: Pair, name: str) -> None:
        key, layer = next(iter(pair.a.values())), re.match(r"layers\.(\d{1,9})\.", name)
        if layer and int(layer[1]) >= self.spec.layers:
            problem = f"{key} is in layer {layer[1]}, but the model has {self.spec.layers} layers"
            self.findings.add("layer", problem, WRONG_MODEL)
            return
        # Consumers tell these two apart: a known leaf under another path is what they skip in silence.
        kind = "path" if name.rpartition(".")[2] in self.leaves else "module"
        if not self.findings.has(kind):
            segment = name.rpartition(".")[2] if layer else name.split(".")[0]
            nearby = [known for known in self.spec.by_name if layer and known.startswith(layer[0])]
            self.findings.add(
                kind,
                f"{key} names no module of this {self.spec.family} model",
                *(f"The nearest is {near}." for near in get_close_matches(name[:200], nearby, 1)),
                f"Check --model, or leave it out with --exclude {segment}.",
            )
        else:
            self.findings.add(kind, key)

    def _read_pair(self, pair: Pair, site: Site, layout: Layout) -> None:
        form: Form = "per-expert" if pair.per_expert else "stacked" if site.experts else "plain"
        if form == "per-expert" and not self._experts_fit(pair, site):
            return
        scaling = self._scaling(pair, site)
        kinds = {}  # one expert for each combination of shapes, dtypes and rank
        for expert, a in pair.a.items():
            kinds[self.infos[a], self.infos[pair.b[expert]], scaling[expert][0]] = expert
        examples = [key for expert in kinds.values() for key in (pair.a[expert], pair.b[expert])]
        dtype = self.reading.dtype_of({key: self.infos[key].dtype for key in examples})
        fitting = [self._shapes_fit(pair, e, site, layout, scaling[e][0], form) for e in kinds.values()]
        if not dtype or not all(fitting):
            return
        rank, scale = max(scaling.values())
        if form != "per-expert":
            load = self._whole_loader(pair, scale, dtype)
        elif len(kinds) == len(set(scaling.values())) == 1 and len(pair.a) == site.experts:
            load = self._stack_loader(pair, scale, dtype)
        else:
            load, dtype = self._ragged_loader(pair, site, layout, scaling, dtype)
        absent = site.experts - len(pair.a) if form == "per-expert" else 0
        rows = self.row_order(site, layout, pair)
        self.reading.add(site, Piece(pair.module, rows, rank, scale, dtype, load, form, examples[0], absent))

    def _scaling(self, pair: Pair, site: Site) -> dict[int | None, tuple[int, float]]:
        if not self.settings.patterned:
            return dict.fromkeys(pair.a, self.settings.rank_and_scale(""))
        own = Pair(keys.in_model(pair.module))
        headless = self.settings.fields.get("task_type") == "FEATURE_EXTRACTION"
        if not (headless or own.module.startswith(("model.", "language_model.", "lm_head"))):  # it lost its prefix
            own.module = self.spec.body_prefix + own.module
        ending = ".weight" if self.settings.targets_parameter(f"{own.module}.weight") else ""
        return {expert: self.settings.rank_and_scale(own.of_expert(expert) + ending) for expert in pair.a}

    def _experts_fit(self, pair: Pair, site: Site) -> bool:
        last = max(expert or 0 for expert in pair.a)
        if last >= site.experts:
            problem = f"{pair.a[last]} is for expert {last}, but the model has {site.experts} experts"
            self.findings.add("expert", problem, WRONG_MODEL)
            return False
        if len(pair.a) == site.experts or self.reading.is_aside:
            return True

        def targeted(expert: int) -> bool:
            return self.settings.targets_module(keys.in_model(pair.of_expert(expert)))

        # A gap is on purpose only if the config picks out the experts that are there.
        picky = targeted(last)
        absent = [e for e in range(site.experts) if e not in pair.a and not self.reading.excluded(pair.of_expert(e))]
        lost = [expert for expert in absent if not picky or targeted(expert)]
        if lost:
            self.findings.add(
                "missing expert",
                f"{pair.of_expert(lost[0])} is missing: experts {listing(lost)} of {site.experts} have no tensors",
                "An expert-parallel rank's files were probably lost. Restore them, or check --model.",
                f"If the gap is on purpose, say so with --exclude experts.{lost[0]} and so on.",
            )
        return not lost

    def _shapes_fit(self, pair: Pair, expert: int | None, site: Site, layout: Layout, rank: int, form: Form) -> bool:
        fits = True
        for key, expected, rank_axis in (
            (pair.a[expert], (rank, site.inputs), 0),
            (pair.b[expert], (layout.rows, rank), 1),
        ):
            shape = self.infos[key].shape
            matrix = shape[1:] if form == "stacked" and len(shape) == 3 and shape[0] in (1, site.experts) else shape
            if matrix == expected:
                continue
            fits, wanted = False, [site.experts, *expected] if form == "stacked" else list(expected)
            if len(matrix) == 2 and matrix[1 - rank_axis] == expected[1 - rank_axis]:
                self.findings.add(
                    "rank",
                    f"{key} has rank {matrix[rank_axis]}, but the adapter's config says {rank}",
                    "The scale depends on the rank. Check r and rank_pattern in adapter_config.json.",
                )
            else:
                self.findings.add("shape", f"{key} has shape {list(shape)}, but this model needs {wanted}", WRONG_MODEL)
        return fits

    def _whole_loader(self, pair: Pair, scale: float, dtype: str) -> Callable[[range], Lora]:
        def factor(key: str, experts: range) -> torch.Tensor:
            shape = self.infos[key].shape
            if len(shape) == 2:
                return finite(self.tensors.stack([key]), [key])
            return finite(self.tensors.read(key, experts if shape[0] > 1 else None), [key])

        def load(experts: range) -> Lora:
            return Lora(factor(pair.a[None], experts), factor(pair.b[None], experts), scale).to(dtypes.to_torch(dtype))

        return load

    def _stack(self, names: Sequence[str]) -> torch.Tensor:
        return finite(self.tensors.stack(names), names)

    def _stack_loader(self, pair: Pair, scale: float, dtype: str) -> Callable[[range], Lora]:
        def load(experts: range) -> Lora:
            a, b = (self._stack([factor[expert] for expert in experts]) for factor in (pair.a, pair.b))
            return Lora(a, b, scale).to(dtypes.to_torch(dtype))

        return load

    def _ragged_loader(
        self, pair: Pair, site: Site, layout: Layout, scaling: Mapping[int | None, tuple[int, float]], dtype: str
    ) -> tuple[Callable[[range], Lora], str]:
        """For experts that are absent, or differ in rank or scale: they are batched at the highest rank."""
        rank, scale = max(scaling.values())
        if len(scaling) < site.experts:
            self.reading.changes.add("filled with zeros")
        if len({own for own, _ in scaling.values()}) > 1:
            self.reading.changes.add("padded")
        if len({own for _, own in scaling.values()}) > 1:
            self.reading.changes.add("rescaled")
            dtype = dtypes.widest([dtype, "float32"])
            self.reading.notes.append(f"experts differ in scale: the ratios are folded into B, in {dtype}")

        def load(experts: range) -> Lora:
            like = self.tensors.read(next(iter(pair.a.values()))).to(dtypes.to_torch(dtype))
            a, b = like.new_zeros((len(experts), rank, site.inputs)), like.new_zeros((len(experts), layout.rows, rank))
            for index, expert in enumerate(experts):
                if expert in pair.a:
                    own_rank, own_scale = scaling[expert]
                    a[index, :own_rank] = self._stack([pair.a[expert]])[0]
                    b[index, :, :own_rank] = self._stack([pair.b[expert]])[0].to(b.dtype) * (own_scale / scale)
            return Lora(a, b, scale)

        return load, dtype
