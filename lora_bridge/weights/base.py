"""A base model's weights as plain tensors, whatever their names and quantisation in its checkpoint."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from ..algebra.layout import Layout
from ..architectures.names import TransformersNames
from ..architectures.site import Site
from ..architectures.spec import ModelSpec
from ..common import dtypes
from ..common.arrays import new_tensor
from ..common.errors import BaseModelError
from ..common.lazy import torch
from ..storage.checkpoint import Checkpoint
from ..storage.tensors import Info, Tensors
from .codecs import Codec, Part, Plain, scheme_of
from .codecs.bitsandbytes import DecodedWeight, find_bitsandbytes
from .codecs.fp8 import find_scales, scale_keys
from .codecs.packed import PackedWeight, find_packed
from .matrices import Matrix, find_matrices
from .update import row_bands


class BaseWeights:
    """Making it reads no weight.

    Attributes:
        tensors: As they are stored.
        spec: The model.
        scheme: How they are quantised.
        infos: By the keys of a plain model: the plain shape, and the stored dtype.
        stored_keys: For each of those, the tensors that hold it.
        matrices: Those that are the model's matrices.
        only_decoded: Those that can be read, but not written again in their own form.
    """

    def __init__(self, tensors: Tensors, spec: ModelSpec) -> None:
        self.tensors, self.spec, self.scheme = tensors, spec, scheme_of(spec.config)
        self._packed = find_packed(tensors.infos, self.scheme)
        self.only_decoded = find_bitsandbytes(tensors)
        coded: dict[str, PackedWeight | DecodedWeight] = {**self._packed, **self.only_decoded}
        plain_key = {weight.keys[0]: key for key, weight in coded.items()}
        self.infos: dict[str, Info] = {}
        self.stored_keys: dict[str, Sequence[str]] = {}
        for key, info in tensors.infos.items():
            weight = coded.get(plain_key.get(key, ""))
            self.infos[plain_key.get(key, key)] = Info(info.dtype, weight.shape) if weight else info
            self.stored_keys[plain_key.get(key, key)] = (
                weight.keys if weight else (key, *scale_keys(key, tensors.infos))
            )
        for key in [key for stored in self.stored_keys.values() for key in stored[1:]]:
            self.infos.pop(key, None), self.stored_keys.pop(key, None)
        # Codes of an unknown kind have shapes of their own.
        legible = {k: i for k, i in self.infos.items() if not self.scheme.undecoded or i.dtype in dtypes.EPSILON}
        self.matrices = find_matrices(legible, spec)

    @cached_property
    def dtype(self) -> str:
        """That of most of its plain floating-point weights."""
        elements: Counter[str] = Counter()
        for key, info in self.infos.items():
            if info.dtype in dtypes.EPSILON and key not in self.only_decoded:
                elements[info.dtype] += math.prod(info.shape)
        return elements.most_common(1)[0][0] if elements else "bfloat16"

    def is_quantised(self, key: str) -> bool:
        """Whether it has scales."""
        return len(self.stored_keys[key]) > 1

    def key_of(self, name: str) -> str | None:
        """The key of the tensor that is no matrix, and has this name in transformers."""
        if self.spec.source != "transformers":
            return self._keys.parse_tensor(name)
        current = self.spec.names.parse_tensor(name) or name
        stored = self.spec.stored_names.get(current, None if current in self.spec.shapes else current)
        return (self._keys.parse_tensor(stored) or self._keys.parse_tensor(current)) if stored else None

    def experts(self, key: str) -> Sequence[int | None]:
        """The numbers on the first axis of a stack of matrices, or else None alone."""
        matrix, shape = self.matrices.get(key), self.infos[key].shape
        return range(shape[0]) if (matrix.stacked if matrix else len(shape) == 3) else [None]

    def shape(self, key: str) -> tuple[int, int]:
        """That of one matrix, as it is held."""
        rows, *others = self.infos[key].shape[0 if self.experts(key)[0] is None else 1 :] or (1,)
        return rows, math.prod(others)

    def codec(self, key: str) -> Codec:
        """Raises if the matrix cannot be decoded."""
        if key in self._packed:
            return self._packed[key].codec(self.tensors)
        if key in self.only_decoded:
            return Plain([Part(key, self.shape(key)[0])], dtypes.to_torch(self.dtype))
        stacked = self.experts(key)[0] is not None
        like = self.matrices.get(key) or next((m for m in self.matrices.values() if stacked and m.stacked), None)
        scales = find_scales(key, self.tensors.infos, self.scheme, stacked, transposed=bool(like and like.transposed))
        return scales or Plain([Part(key, self.shape(key)[0])], dtypes.to_torch(self.infos[key].dtype))

    def bands(
        self, key: str, expert: int | None, device: torch.device | None = None, tiles: int = 1
    ) -> Iterator[tuple[range, list[torch.Tensor]]]:
        """Runs of one matrix's rows, each with its share of the codec's parts: on that device, or where they are."""
        parts, one_expert = self.codec(key).parts, None if expert is None else range(expert, expert + 1)
        # A dense matrix in a file may be large, and is read band by band.
        in_bands = isinstance(self.tensors, Checkpoint) and expert is None and self.infos[key].shape
        whole = [self._read(part.key, one_expert).reshape(part.rows, -1) for part in parts[1 if in_bands else 0 :]]
        device = device or (whole[0].device if whole else torch.device("cpu"))
        whole = [values.to(device) for values in whole]
        for rows in row_bands(*self.shape(key), max(part.height for part in parts), device.type, tiles):
            first = [self._read(parts[0].key, rows).reshape(len(rows), -1).to(device)] if in_bands else []
            spans = (slice(rows.start // part.height, -(-rows.stop // part.height)) for part in parts[len(first) :])
            yield rows, [*first, *(values[span] for values, span in zip(whole, spans, strict=True))]

    def _read(self, key: str, rows: range | None) -> torch.Tensor:
        if weight := self.only_decoded.get(key):
            return weight.read(self.tensors, rows or range(weight.shape[0]))
        return self.tensors.read(key, rows)

    def values(self, key: str, expert: int | None = None) -> Iterator[tuple[range, torch.Tensor]]:
        """The same runs, decoded."""
        codec = self.codec(key)
        return ((rows, codec.decode(parts)) for rows, parts in self.bands(key, expert))

    def module(self, site: Site, rows: Layout, expert: int) -> torch.Tensor:
        """These rows of one expert, or of a dense site, as a new `[out, in]` tensor on the CPU."""
        matrices = [m for m in self.matrices_of(site) if expert in m.experts and m.layout.overlaps(rows)]
        if not {part for matrix in matrices for part in matrix.layout.parts}.issuperset(rows.parts):
            raise BaseModelError(f"the base lacks {site.name(site.leaf)}", "Give the whole base model, unquantised.")
        if matrices[0].layout == rows:
            return self._by_output(matrices[0], expert)
        result = new_tensor((1, rows.rows, site.inputs), "float32")
        for matrix in matrices:
            rows.place(result, matrix.layout, self._by_output(matrix, expert)[None])
        return result[0]

    def _by_output(self, matrix: Matrix, expert: int) -> torch.Tensor:
        result = new_tensor((matrix.layout.rows, matrix.site.inputs), "float32")
        held = result.T if matrix.transposed else result
        for rows, values in self.values(matrix.key, expert if matrix.stacked else None):
            held[rows.start : rows.stop] = values
        return result[torch.tensor(matrix.order).argsort()] if matrix.order else result

    def matrices_of(self, site: Site) -> Sequence[Matrix]:
        """The tensors that have its rows."""
        return self._by_site.get((site.path, site.leaf), ())

    @cached_property
    def _by_site(self) -> dict[tuple[str, str], list[Matrix]]:
        """Not by the site itself, which differs if the vocabulary was resized."""
        found: dict[tuple[str, str], list[Matrix]] = {}
        for matrix in self.matrices.values():
            found.setdefault((matrix.site.path, matrix.site.leaf), []).append(matrix)
        return found

    @cached_property
    def _keys(self) -> TransformersNames:
        return TransformersNames((), self.spec.prefixes, self.infos)
