"""Reading any set of PEFT-like keys into pieces, with every shape held against the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from einops import rearrange

from ..adapter.piece import Form, Piece
from ..algebra.layout import Layout
from ..algebra.lora import Lora
from ..architectures.layers import convolution, other_embedding
from ..architectures.names import is_expert_list, layer_of, other_tower, with_expert
from ..architectures.parameters import unsettled_under
from ..architectures.site import Site
from ..common import dtypes
from ..common.arrays import Array, as_torch
from ..common.errors import FindingKind, wrong_model
from ..common.messages import listing, option
from ..conversion.reading import Reading, finite
from ..storage.tensors import Info, Tensors, factors
from .extras import read_extra, resize_vocabulary
from .fused import StoredRows, read_fused
from .names import INNER, Pair, ParsedKeys, in_model, is_embedding_key, parse_keys, probable_writer, unknown_name
from .settings import PeftSettings, Scaling
from .wrapped_part import find_wrapped_part

Loader = Callable[[range], Lora]
Scalings = Mapping[int | None, Scaling]  # by expert


def read_pairs(
    reading: Reading, tensors: Tensors, settings: PeftSettings, stored_rows: StoredRows, marker: Mapping[str, Any]
) -> None:
    """Add every tensor to the reading, as a piece, an extra or a finding."""

    def read(part_reading: Reading, keys: Collection[str]) -> None:
        parsed = parse_keys(keys)
        find_wrapped_part(part_reading, tensors, settings, parsed.pairs)
        resize_vocabulary(part_reading, tensors, settings, parsed.others)
        _PairReader(part_reading, tensors, settings, stored_rows).read(parsed, marker)

    reading.extras += settings.variants()
    reading.read_keys(tensors.infos, read)


class _PairReader:
    """Reads some keys of a set of tensors."""

    def __init__(self, reading: Reading, tensors: Tensors, settings: PeftSettings, stored_rows: StoredRows) -> None:
        self._reading, self._tensors, self._settings, self._stored_rows = reading, tensors, settings, stored_rows
        self._spec, self._findings, self._infos = reading.spec, reading.findings, tensors.infos
        self._leaves = {leaf for site in self._spec.sites for leaf in site.modules}
        self._roots = {site.path.partition(".")[0] for site in self._spec.sites if site.layer is not None}

    def read(self, keys: ParsedKeys, marker: Mapping[str, Any]) -> None:
        """Sort each key into what it is."""
        pairs, others, clashes = keys
        for key in others:
            read_extra(self._reading, self._tensors, self._settings, key)
        for first, second in clashes:
            advice = f"The file holds several adapters. Leave the others out with {option('exclude', 'NAME')}."
            self._findings.add(FindingKind.SEVERAL_ADAPTERS, f"{first} and {second} are not of one adapter", advice)
        fused = []
        for pair in pairs:
            module = self._spec.names.parse(pair.module)
            if self._is_placeholder(pair) or not self._is_complete(pair):
                continue
            if not pair.per_expert and (sites := self._spec.names.experts_under(pair.module.removesuffix(INNER))):
                fused.append((pair, sites))
            elif module and module.expert is None:
                self._read_pair(pair, module.site, module.rows)
            elif site := self._unlisted_site(pair):
                self._read_pair(pair, site, site.outputs)
            else:
                self._report_unknown(pair)
        read_fused(self._reading, self._tensors, self._settings, self._stored_rows, marker, fused)

    def _is_placeholder(self, pair: Pair) -> bool:
        """Tinker saves empty factors for a projection of the experts that it did not train, or that they lack."""
        if pair.per_expert or any(self._infos[key].nbytes for key in pair.keys):
            return False
        parent, _, leaf = pair.module.rpartition(".")
        return f".{leaf}" != INNER and bool(self._spec.names.experts_under(parent))

    def _is_complete(self, pair: Pair) -> bool:
        if pair.a.keys() == pair.b.keys():
            examples: dict[Info, str] = {}  # the first key of each shape and dtype
            for key in pair.keys:
                examples.setdefault(self._infos[key], key)
            empty = [key for info, key in examples.items() if self._reading.is_empty(key, info)]  # each is a finding
            return not empty
        for present, other, missing in ((pair.a, pair.b, "B"), (pair.b, pair.a, "A")):
            for key in (key for expert, key in present.items() if expert not in other):
                advice = "The file is incomplete. Save it again."
                self._findings.add(FindingKind.UNPAIRED, f"{key} has no lora_{missing}", advice)
        return False

    def _unlisted_site(self, pair: Pair) -> Site | None:
        """A config may say nothing of a tower, and trainers rename modules in one. Then the factors give the shape."""
        if pair.per_expert or not (tower := other_tower(pair.module)):
            return None
        a, b = (self._infos[keys[None]].shape for keys in (pair.a, pair.b))
        if min(len(a), len(b)) < 2:
            return None
        name = in_model(pair.module)
        site = (
            other_embedding(name, a[1], b[0])
            if is_embedding_key(pair.a[None])
            else convolution(name, a[1], b[0], *a[2:])
        )
        self._reading.unchecked.append(pair.a[None])
        self._reading.unlisted_sites.append(site := replace(site, tower=tower))
        return site

    def _report_unknown(self, pair: Pair) -> None:
        names, key = self._spec.names, pair.keys[0]
        if stack := unsettled_under(self._spec, pair.module.replace(INNER, "")):
            self._findings.add(
                FindingKind.ORIENTATION,
                f"{key} adapts {stack}, and nothing declares that stack's orientation or the order of its rows",
                f"Merge it with PEFT, or leave it out with {option('exclude', stack.split('.')[-2])}.",
            )
            return
        if probable_writer(key):
            self._findings.add(FindingKind.MODULE, *unknown_name(key, pair.module.rpartition(".")[2]))
            return
        name = names.canonical(pair.module)
        root, leaf, layer = name.partition(".")[0], name.rpartition(".")[2], None
        if root in self._roots:  # and so not in another stack of layers
            layer = layer_of(name)
        if layer is not None and layer >= self._spec.layers:
            problem = f"{key} is in layer {layer}, but the model has {self._spec.layers} layers"
            self._findings.add(FindingKind.LAYER, problem, wrong_model())
            return
        # Consumers tell these two apart: a known leaf under another path is what they skip in silence.
        kind = FindingKind.PATH if leaf in self._leaves else FindingKind.MODULE
        advice = []
        if not self._findings.has(kind):  # only the first is shown, and finding the nearest is slow
            in_layer = (site for site in self._spec.sites if layer is not None and site.layer == layer)
            nearby = [site.name(leaf_name) for site in in_layer for leaf_name in {**site.aliases, **site.modules}]
            advice = [f"The nearest is {near}." for near in get_close_matches(name[:200], nearby, 1)]
        pattern = root if layer is None else leaf
        advice.append(f"If it was trained on another model, pass that as {option('model')}.")
        advice.append(f"{option('exclude', pattern)} converts the rest, but loses what was trained there.")
        self._findings.add(kind, f"{key} names no module of this {self._spec.family} model", *advice)

    def _read_pair(self, pair: Pair, site: Site, rows: Layout) -> None:
        form: Form = "per-expert" if pair.per_expert and not pair.shared else "stacked" if site.experts else "plain"
        if pair.per_expert and not self._experts_fit(pair, site):
            return
        scalings = self._scalings(pair, site)
        samples = {}  # one expert for each combination of shapes, dtypes and rank
        for expert, a in pair.a.items():
            samples[self._infos[a], self._infos[pair.b[expert]], scalings[expert].rank] = expert
        keys = [key for expert in samples.values() for key in (pair.a[expert], pair.b[expert])]
        dtype = self._reading.dtype_of({key: self._infos[key].dtype for key in keys})
        fitting = [self._shapes_fit(pair, expert, site, rows, scalings[expert].rank) for expert in samples.values()]
        if not dtype or not all(fitting):
            return
        rank, scale = max(scalings.values())
        absent = site.experts - len(pair.a) if pair.per_expert else 0
        if site.kernel:
            load = convolution_loader(self._tensors, pair, scale, dtype)
        elif not pair.per_expert:
            load = whole_loader(self._tensors, pair, scale, dtype)
        elif len(samples) == len(set(scalings.values())) == 1 and not absent:
            load = stack_loader(self._tensors, pair, scale, dtype)
        else:
            dtype = self._note_ragged(scalings, absent, dtype)
            load = ragged_loader(self._tensors, pair, (rows.rows, site.inputs), scalings, dtype)
        layout = self._stored_rows(site, rows, pair)
        self._require_linear(pair, site)
        self._reading.add(site, Piece(pair.module, layout, rank, scale, dtype, load, form, keys[0], absent))

    def _require_linear(self, pair: Pair, site: Site) -> None:
        """A checkpoint does not show what kind of module has a matrix. The adapter shows if it is no linear one."""
        if self._spec.source != "checkpoint":
            return
        is_table = is_embedding_key(next(iter(pair.a.values())))
        if self._settings.fields.get("fan_in_fan_out") or (is_table and not site.is_embedding):
            problem = f"{pair.keys[0]} is for a weight that is held as [in, out], which the checkpoint cannot confirm"
            self._findings.add(FindingKind.ORIENTATION, problem, "Upgrade transformers to one that has this model.")

    def _scalings(self, pair: Pair, site: Site) -> Scalings:
        settings = self._settings
        if not settings.patterned:
            return dict.fromkeys(pair.a, settings.rank_and_scale(""))
        name = in_model(pair.module)
        if settings.fields.get("task_type") != "FEATURE_EXTRACTION":  # AutoModel's names have no prefix
            name = self._spec.names.with_prefix(site, name)
        if settings.targets_parameter(f"{name}.weight"):
            name += ".weight"
        return {expert: settings.rank_and_scale(with_expert(name, expert)) for expert in pair.a}

    def _note_ragged(self, scalings: Scalings, absent: int, dtype: str) -> str:
        """Record what batching unlike experts does to them. Returns the dtype that holds the result."""
        if absent:
            self._reading.changes.add("filled with zeros")
        if len({scaling.rank for scaling in scalings.values()}) > 1:
            self._reading.changes.add("padded")
        if len({scaling.scale for scaling in scalings.values()}) > 1:
            dtype = dtypes.widest([dtype, "float32"])
            self._reading.changes.add("rescaled")
            self._reading.note(f"experts differ in scale: the ratios are folded into B, in {dtype}")
        return dtype

    def _experts_fit(self, pair: Pair, site: Site) -> bool:
        last = max(expert or 0 for expert in pair.a)
        if last >= site.experts:
            problem = f"{pair.a[last]} is for expert {last}, but the model has {site.experts} experts"
            self._findings.add(FindingKind.EXPERT, problem, wrong_model())
            return False
        if len(pair.a) == site.experts or self._reading.is_aside:
            return True

        def is_targeted(expert: int) -> bool:
            return self._settings.targets_module(in_model(pair.of_expert(expert)))

        absent = [e for e in range(site.experts) if e not in pair.a and not self._reading.excluded(pair.of_expert(e))]
        # A gap is on purpose only if the config picks out the experts that are there, and not the others.
        lost = list(filter(is_targeted, absent)) if is_targeted(last) else absent
        if lost:
            segments = pair.of_expert(lost[0]).split(".")
            pattern = ".".join(segments[-2:] if is_expert_list(pair.module) else segments[-3:-1])
            self._findings.add(
                FindingKind.MISSING_EXPERT,
                f"{pair.of_expert(lost[0])} is missing: experts {listing(lost)} of {site.experts} have no tensors",
                f"An expert-parallel rank's files were probably lost. Restore them, or check {option('model')}.",
                f"If the gap is on purpose, say so with {option('exclude', pattern)} and so on.",
            )
        return not lost

    def _shapes_fit(self, pair: Pair, expert: int | None, site: Site, rows: Layout, rank: int) -> bool:
        a, b, stacked = pair.a[expert], pair.b[expert], site.experts if expert is None else 0
        a_shape, b_shape = site.factor_shapes(rows.rows, rank)
        a_fits = self._shape_fits(a, a_shape, 0, 1 if a == pair.shared else stacked)
        b_fits = self._shape_fits(b, b_shape, 1, 1 if b == pair.shared else stacked)
        return a_fits and b_fits

    def _shape_fits(self, key: str, expected: tuple[int, ...], rank_axis: int, experts: int) -> bool:
        """With `experts`, the factor may have a first axis of that length, or of 1 if they share it."""
        shape = self._infos[key].shape
        matrix = shape[1:] if experts and len(shape) == 3 and shape[0] in (1, experts) else shape
        if matrix == expected:
            return True
        if len(matrix) == len(expected) and (matrix[1 - rank_axis], matrix[2:]) == (
            expected[1 - rank_axis],
            expected[2:],
        ):
            self._findings.add(
                FindingKind.RANK,
                f"{key} has rank {matrix[rank_axis]}, but the adapter's config says {expected[rank_axis]}",
                "The scale depends on the rank. Check r and rank_pattern in adapter_config.json.",
            )
        else:
            needed = [experts, *expected] if experts else list(expected)
            problem = f"{key} has shape {list(shape)}, but this model needs {needed}"
            self._findings.add(FindingKind.SHAPE, problem, wrong_model())
        return False


def whole_loader(tensors: Tensors, pair: Pair, scale: float, dtype: str) -> Loader:
    """A loader for one A and one B, which may have an axis of experts."""

    def factor(key: str, experts: range) -> Array:
        shape = tensors.infos[key].shape
        if len(shape) == 2:
            return _stack(tensors, [key])
        return finite(factors(tensors, [key], experts if shape[0] > 1 else None)[0], [key])

    def load(experts: range) -> Lora:
        return Lora(factor(pair.a[None], experts), factor(pair.b[None], experts), scale).cast(dtype)

    return load


def convolution_loader(tensors: Tensors, pair: Pair, scale: float, dtype: str) -> Loader:
    """A loader for factors that have the axes of a kernel. Those of A are inputs, and those of B have length 1."""

    def load(experts: range) -> Lora:
        a, b = (rearrange(_stack(tensors, [keys[None]]), "1 rows ... -> 1 rows (...)") for keys in (pair.a, pair.b))
        return Lora(a, b, scale).cast(dtype)

    return load


def stack_loader(tensors: Tensors, pair: Pair, scale: float, dtype: str) -> Loader:
    """A loader for a pair of the same shapes and scale in every expert."""

    def factor(keys: list[str]) -> Array:
        stack = _stack(tensors, keys[:1] if keys[0] == pair.shared else keys)
        return stack.reshape(-1, *stack.shape[-2:])

    def load(experts: range) -> Lora:
        a, b = (factor([keys[expert] for expert in experts]) for keys in (pair.a, pair.b))
        return Lora(a, b, scale).cast(dtype)

    return load


def ragged_loader(tensors: Tensors, pair: Pair, matrix: tuple[int, int], scalings: Scalings, dtype: str) -> Loader:
    """A loader for experts that are absent or unlike. They are batched at the highest rank, and its scale."""
    (rows, inputs), (rank, scale) = matrix, max(scalings.values())

    def load(experts: range) -> Lora:
        like = tensors.read(pair.keys[0]).to(dtypes.to_torch(dtype))
        a, b = like.new_zeros((len(experts), rank, inputs)), like.new_zeros((len(experts), rows, rank))
        for index, expert in enumerate(experts):
            if scaling := scalings.get(expert):
                a[index, : scaling.rank] = as_torch(_stack(tensors, [pair.a[expert]])[0])
                b[index, :, : scaling.rank] = as_torch(_stack(tensors, [pair.b[expert]])[0]).to(b.dtype) * (
                    scaling.scale / scale
                )
        return Lora(a, b, scale)

    return load


def _stack(tensors: Tensors, keys: Sequence[str]) -> Array:
    return finite(factors(tensors, keys), keys)
