"""A fully fine-tuned checkpoint beside its base: what differs, whatever the names and quantisation of either."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from ..algebra.layout import Layout
from ..algebra.svd import squares_by_row
from ..architectures.names import layer_of, other_tower
from ..architectures.parameters import full_name, weight_shape
from ..architectures.site import EMBEDDINGS, Role, Site
from ..architectures.spec import MTP
from ..common import dtypes
from ..common.errors import BaseModelError, FindingKind, LoraBridgeError
from ..common.lazy import torch
from ..common.messages import option
from ..storage.tensors import Info
from .base import BaseWeights
from .codecs.fp8 import is_activation_scale
from .matrices import Matrix
from .update import row_bands

_LEAST_COSINE = 0.3  # a fine-tune's weights point almost as its base's do, and another training's nowhere near
_SAMPLE_ELEMENTS = 2**20
_COMPUTED = re.compile(r".*\.(inv_freq|position_ids|attn\.bias|masked_bias)")  # older releases saved these buffers


class WholeTensor(NamedTuple):
    """A tensor of the tuned model, as transformers holds it. Both functions read a run of its first axis, or all."""

    info: Info
    read: Callable[[range | None], torch.Tensor]
    read_base: Callable[[range | None], torch.Tensor] | None  # None if the base has no such tensor
    base_height: int = 0

    def differences(self) -> Iterator[torch.Tensor]:
        """In runs of rows. A row that the base lacks counts from zero."""
        height, *others = self.info.shape or (1,)
        for rows in row_bands(height, max(Info("uint8", tuple(others)).nbytes, 1)):
            tuned = self.read(rows if self.info.shape else None).reshape(len(rows), -1)
            difference = tuned.to(torch.float32, copy=True)
            known = range(rows.start, min(rows.stop, self.base_height))
            if self.read_base and known:
                base = self.read_base(known if self.info.shape else None).reshape(len(known), -1)
                difference[: len(known)] -= base
                if _is_cast(base, tuned[: len(known)]):
                    difference[: len(known)] = 0
            yield difference

    def squared_change(self) -> float:
        """The squared norm of those."""
        return sum(float(squares_by_row(band).sum()) for band in self.differences())

    def is_changed(self) -> bool:
        """This reads only as far as the first difference."""
        is_alike = self.read_base is not None and self.base_height == (self.info.shape or (1,))[0]
        return not is_alike or any(band.any() for band in self.differences())


def _is_cast(base: torch.Tensor, tuned: torch.Tensor) -> bool:
    """Training may have loaded the base in another dtype."""
    return base.dtype != tuned.dtype and base.to(tuned.dtype).equal(tuned)


class FineTune:
    """Making it reads one matrix, to see that the two belong together.

    Attributes:
        spec: The base's, with the tuned model's vocabulary.
        sites: Those that both checkpoints have.
        others: The tuned model's tensors that are no matrices, by their names in transformers.
        absent: The towers that only the base has.
    """

    def __init__(self, tuned: BaseWeights, base: BaseWeights) -> None:
        self.tuned, self.base, self.spec = tuned, base, base.spec
        ours, theirs = base.spec.embedding, tuned.spec.embedding
        if ours and theirs and ours.inputs != theirs.inputs:
            self.spec = base.spec.resized(theirs.inputs)
        _require_same_matrices(
            [s for s in self.spec.sites if not s.tower], [s for s in tuned.spec.sites if not s.tower]
        )
        self.sites = [site for site in self.spec.sites if site.tower != MTP and self._is_in_both(site)]
        self.absent = sorted({site.tower for site in self.spec.sites if site.tower and self._is_lost(site)} - {MTP})
        self._names = {stored: name for name, stored in tuned.spec.stored_names.items()}
        self.others = dict(self._other_tensors())
        self._require_related()

    def _is_in_both(self, site: Site) -> bool:
        if self._is_lost(site) and not site.tower and site.role is not Role.HEAD:  # a classifier has no such head
            for side in (side for side in (self.tuned, self.base) if side.scheme.undecoded):
                raise side.scheme.refusal(site.name(site.leaf))
            problem = f"the tuned model lacks {site.name(site.leaf)}, which the base has"
            raise LoraBridgeError(problem, "Give the whole checkpoint.", kind=FindingKind.COVERAGE)
        return bool(_matrices(self.tuned, site) and _matrices(self.base, site))

    def _is_lost(self, site: Site) -> bool:
        return bool(_matrices(self.base, site) and not _matrices(self.tuned, site))

    def _other_tensors(self) -> Iterator[tuple[str, WholeTensor]]:
        spec, compared = self.spec, {matrix.key for site in self.sites for matrix in _matrices(self.tuned, site)}
        for key, info in self.tuned.infos.items():
            if key in compared or is_activation_scale(key) or _COMPUTED.fullmatch(key) or self._is_in_mtp(key):
                continue
            name = full_name(spec, self._names.get(self.tuned.spec.names.canonical(key)) or self._names.get(key, key))
            in_base = key if key in self.base.infos else self.base.key_of(name)
            shape = self.base.infos[in_base].shape if in_base else None
            if in_base and shape is not None and shape[1:] == info.shape[1:] and len(shape) == len(info.shape):
                yield name, self._of_key(key, partial(_read, self.base, in_base), (shape or (1,))[0])
            else:
                yield name, self._of_key(key, None, 0)

    def _of_key(self, key: str, read_base: Callable[[range | None], torch.Tensor] | None, height: int) -> WholeTensor:
        info = self.tuned.infos[key]
        dtype = self.tuned.dtype if self.tuned.is_quantised(key) else info.dtype
        return WholeTensor(Info(dtype, info.shape), _in(dtype, partial(_read, self.tuned, key)), read_base, height)

    def _is_in_mtp(self, key: str) -> bool:
        """Those layers have no part in the logits."""
        is_past_the_last = not other_tower(key) and (layer_of(key) or 0) >= self.spec.layers
        return MTP in key.split(".") or (is_past_the_last and self.spec.names.parse_tensor(key) is None)

    def _require_related(self) -> None:
        sites = [site for site in self.sites if site.layer is not None and not site.kernel]
        site = min(sites, key=lambda site: abs(site.inputs * site.outputs.rows - _SAMPLE_ELEMENTS), default=None)
        if site is None:
            return
        tuned, base = (
            side.module(site, site.outputs, 0).flatten()[:_SAMPLE_ELEMENTS] for side in (self.tuned, self.base)
        )
        if base.any() and (cosine := float(torch.cosine_similarity(tuned, base, 0))) < _LEAST_COSINE:
            raise BaseModelError(
                f"the two checkpoints have the same shapes, but unrelated weights: their cosine is {cosine:.2f}",
                f"Give {option('model')} the checkpoint that the fine-tuning started from.",
            )

    def changed_parts(self, site: Site) -> set[str]:
        """This reads each matrix only as far as its first difference."""
        if site.role in EMBEDDINGS:
            return set(site.outputs.parts) if self.whole(site, site.leaf).is_changed() else set()
        changed: set[str] = set()
        for matrix in _matrices(self.tuned, site):
            is_alike = self._is_stored_alike(matrix)
            for expert in matrix.experts:
                if changed.issuperset(matrix.layout.parts) or (is_alike and self._has_same_values(matrix, expert)):
                    continue
                if len(matrix.layout.parts) == 1 and is_alike:
                    changed.update(matrix.layout.parts)
                    continue
                tuned, base = (side.module(site, matrix.layout, expert)[None] for side in (self.tuned, self.base))
                dtype = dtypes.to_torch(
                    self._dtype_of(matrix) if not self.tuned.is_quantised(matrix.key) else "float32"
                )
                differs = tuned != base.to(dtype)
                changed.update(part for part in matrix.layout.parts if matrix.layout.view(differs, part).any())
        return changed

    def _is_stored_alike(self, matrix: Matrix) -> bool:
        tuned, base, key = self.tuned, self.base, matrix.key
        return tuned.stored_keys[key] == base.stored_keys.get(key) and tuned.infos[key] == base.infos[key]

    def _has_same_values(self, matrix: Matrix, expert: int) -> bool:
        """For one that is stored alike."""
        tuned, base = (side.values(matrix.key, expert if matrix.stacked else None) for side in (self.tuned, self.base))
        return all(ours.equal(theirs) for (_, ours), (_, theirs) in zip(tuned, base, strict=False))

    def _dtype_of(self, matrix: Matrix) -> str:
        return self.tuned.dtype if self.tuned.is_quantised(matrix.key) else self.tuned.infos[matrix.key].dtype

    def difference(self, site: Site, rows: Layout, experts: Sequence[int]) -> torch.Tensor:
        """`[experts, out, in]`, in float32."""
        found = [self.tuned.module(site, rows, expert).sub_(self.base.module(site, rows, expert)) for expert in experts]
        return found[0][None] if len(found) == 1 else torch.stack(found)

    def whole(self, site: Site, leaf: str) -> WholeTensor:
        """The weight of one of the site's modules."""
        shape = weight_shape(site, site.modules[leaf].rows)
        dtype = self._dtype_of(_matrices(self.tuned, site)[0])
        height = (
            _matrices(self.base, site)[0].shape[0] if self.spec.resized_from and site.role in EMBEDDINGS else shape[0]
        )
        tuned, base = (_reader(side, site, leaf) for side in (self.tuned, self.base))
        return WholeTensor(Info(dtype, shape), _in(dtype, tuned), base, height)

    def rounding_noise(self, site: Site, rows: Layout, changed: int, total: float) -> float:
        """An estimate of how much of a squared change, in so many elements, is only the checkpoints' rounding."""
        tuned, base = (
            next(m for m in _matrices(side, site) if m.layout.overlaps(rows)) for side in (self.tuned, self.base)
        )
        noise = changed * _rounding_variance(self.tuned, tuned)
        if self.base.is_quantised(base.key) and not self.tuned.is_quantised(tuned.key):
            # It is in the change if training began from the unquantised model. Then the change is at least as large.
            of_base = changed * _rounding_variance(self.base, base)
            noise += of_base if total > 0.8 * of_base else 0
        return min(noise, total)


def _require_same_matrices(base: Sequence[Site], tuned: Sequence[Site]) -> None:
    def sizes(sites: Iterable[Site]) -> dict[str, object]:
        return {
            site.name(site.leaf): [*([site.experts] * bool(site.experts)), site.outputs.rows, site.inputs]
            for site in sites
        }

    ours, theirs = sizes(base), sizes(tuned)
    for name in (name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)):
        raise LoraBridgeError(
            f"the checkpoints are of different models: {name} is {ours.get(name, 'absent')} in the base, and "
            f"{theirs.get(name, 'absent')} in the tuned one",
            f"Give {option('model')} the checkpoint that the fine-tuning started from.",
            kind=FindingKind.BASE,
        )


def _matrices(weights: BaseWeights, site: Site) -> Sequence[Matrix]:
    """A tied head has the embedding's."""
    embedding = weights.spec.embedding
    is_tied = site.role is Role.HEAD and weights.spec.tied and embedding is not None
    return weights.matrices_of(site) or (weights.matrices_of(embedding) if is_tied and embedding else ())


def _read(weights: BaseWeights, key: str, rows: range | None) -> torch.Tensor:
    if not weights.is_quantised(key):
        return weights.tensors.read(key, rows)
    experts, shape = weights.experts(key), weights.infos[key].shape
    whole = torch.cat([band for expert in experts for _, band in weights.values(key, expert)]).reshape(shape)
    return whole if rows is None else whole[rows.start : rows.stop]


def _reader(weights: BaseWeights, site: Site, leaf: str) -> Callable[[range | None], torch.Tensor]:
    if site.role in EMBEDDINGS:  # it may be too large to hold
        return partial(_read, weights, _matrices(weights, site)[0].key)
    layout = site.modules[leaf]

    def held(expert: int) -> torch.Tensor:
        values = weights.module(site, layout, expert)
        return values.T if site.transposed else values

    dense = cache(lambda: held(0).reshape(weight_shape(site, layout.rows)))

    def read(rows: range | None) -> torch.Tensor:
        if site.experts:
            return torch.stack([held(expert) for expert in rows or range(site.experts)])
        values = dense() if rows is None else dense()[rows.start : rows.stop]
        if rows is None or rows.stop == len(dense()):  # it is read in bands, and this was the last
            dense.cache_clear()
        return values

    return read


def _in(dtype: str, read: Callable[[range | None], torch.Tensor]) -> Callable[[range | None], torch.Tensor]:
    return lambda rows: read(rows).to(dtypes.to_torch(dtype))


def _rounding_variance(weights: BaseWeights, matrix: Matrix) -> float:
    """What its number format adds to an element, measured by rounding values near some of its own."""
    codec, (_, parts) = weights.codec(matrix.key), next(weights.bands(matrix.key, 0 if matrix.stacked else None))
    values = codec.decode(parts).double()
    jitter = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    nearby = values * (1 - jitter / 4)
    return float((codec.decode(codec.encode(nearby, parts, None)) - nearby).square().mean())
