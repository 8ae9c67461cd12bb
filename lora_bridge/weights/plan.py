"""The plan of a base's weights with adapters applied. A merge writes its blocks to files, and a stream sends them."""

from __future__ import annotations

import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, NamedTuple

from ..adapter.adapter import Adapter, without_mtp
from ..adapter.extras import BiasUpdate, Replacement
from ..architectures.site import Site
from ..common import dtypes
from ..common.arrays import all_finite, as_torch
from ..common.errors import BaseModelError, FindingKind, LoraBridgeError, TargetError
from ..common.lazy import torch
from ..common.messages import operation, option
from ..conversion.options import Rounding
from ..storage.blocks import AxisPosition, Band, Block, Stack, copy_of
from ..storage.checkpoint import Checkpoint
from ..storage.tensors import Info
from .base import BaseWeights
from .codecs import Codec, Part, Plain
from .codecs.fp8 import Scales, is_activation_scale
from .edited import EditedMatrix
from .matrices import Matrix
from .rounding import Dither, RoundingCost, is_narrow, to_dtype
from .simplifying import without_start
from .trained_model import TrainedModel
from .update import SiteUpdates, row_bands

if TYPE_CHECKING:
    from .kernel import CompiledUpdate

_ALL = slice(None)
COMPILED_FROM = 2**29  # weights that change. From about here on, compiling saves more time than it takes
_COMPILED_TILES = 4  # in a band. That code keeps to the cache by itself
_SITES_KEPT = 2  # by each thread: a checkpoint may alternate between an expert's matrices


def for_this_base(adapter: Adapter, base: BaseWeights) -> Adapter:
    """Without the MTP layers that the base has no weights for. transformers saves a model without them."""
    return without_mtp(adapter, has_place=lambda site: bool(base.matrices_of(site)))


class _StoredBand(NamedTuple):
    """Some rows as the base holds them, of which the first `height` are wanted."""

    parts: Sequence[torch.Tensor]
    height: int
    decode_all: Callable[[], torch.Tensor]

    def decode(self) -> torch.Tensor:
        """In float32 or wider."""
        return self.decode_all()[: self.height]


class WeightPlan:
    """The merged weights. Making it checks everything, from headers. With a `dtype`, none of them is quantised.

    Attributes:
        base: The tensors that it starts from.
        model: What the adapters make of them, by the keys of a plain model.
        outputs: For each of those keys, the tensors that hold it in the result.
        costs: For each kind of module, key and expert that has been merged so far, what rounding has cost.
    """

    def __init__(
        self,
        base: BaseWeights,
        adapters: Sequence[Adapter],
        rounding: Rounding,
        dtype: str | None = None,
        device: torch.device | None = None,
    ) -> None:
        """With no `device`, each matrix is computed where the base has it."""
        self._device = device
        self.base, self._weights, self._dtype, self._dithers = base.tensors, base, dtype, rounding == "dithered"
        self._adapters = [without_start(for_this_base(adapter, base), base) for adapter in adapters]
        self.model = TrainedModel(self._weights, self._adapters)
        if dtype and self._weights.scheme.undecoded:
            raise self._weights.scheme.refusal("checkpoint")
        kept = (key for key in self.model.infos if not (dtype and is_activation_scale(key)))
        self.outputs = {key: self._outputs_of(key) for key in kept}
        self._loaded = threading.local()
        self._compiles = sum(math.prod(self.model.infos[key].shape) for key in self.model.changed) >= COMPILED_FROM
        self.costs: dict[tuple[str, str, int], RoundingCost] = {}

    @property
    def working_bytes(self) -> int:
        """About the most that one thread holds: the factors of some sites, one expert's matrix, and a few bands."""
        pieces = (pair for adapter in self._adapters for pair in adapter.each_piece())
        factors = max(
            (site.batch * piece.rank * (site.inputs + piece.layout.rows) for site, piece in pieces), default=0
        )
        matrix = max(
            (math.prod(change.shape) for change in self.model.changed.values() if change.site.experts), default=0
        )
        return 4 * (2 * _SITES_KEPT * len(self._adapters) * factors + 8 * matrix) + 2**26

    def is_changed(self, key: str) -> bool:
        """Whether an adapter changes the tensor of this plain key."""
        return key in self.model.changed or key in self.model.tensor_edits

    def scales(self, matrix: Matrix) -> Scales | None:
        """None unless it is in FP8."""
        codec = self._weights.codec(matrix.key) if len(self.outputs[matrix.key]) > 1 else None
        return codec if isinstance(codec, Scales) else None

    def blocks(self, key: str) -> list[Block]:
        """What computes the outputs of a plain key. A matrix that changes has a block for each expert."""
        if key in self.model.tensor_edits:
            stack = Stack([key], self.outputs[key][key], self.file_name(key))
            return [Block.of_tensors([stack], partial(self._edited_tensor, key))]
        if key not in self.model.changed and not (self._dtype and self._weights.is_quantised(key)):
            return [self._copy(stored_key, info) for stored_key, info in self.outputs[key].items()]
        blocks = self.matrix_blocks(key)
        written = {stack.names[0] for stack in blocks[0].stacks}
        return [
            *blocks,
            *(
                self._copy(stored_key, info)
                for stored_key, info in self.outputs[key].items()
                if stored_key not in written
            ),
        ]

    def matrix_blocks(self, key: str) -> list[Block]:
        """One for each expert that the tensor holds. Each has the matrix and then, if it is quantised, its scales."""
        blocks, parts = [], self._encoder(key).parts
        for expert in self._weights.experts(self._start(key)):
            stacks = [self._stack(key, part.key, expert) for part in parts]
            blocks.append(Block(stacks, partial(self._bands, key, expert, stacks)))
        return blocks

    def _start(self, key: str) -> str:
        return self.model.starts.get(key, key)

    def _outputs_of(self, key: str) -> dict[str, Info]:
        weights, info = self._weights, self.model.infos[key]
        is_quantised = key not in self.model.tensor_edits and weights.is_quantised(self._start(key))
        is_8_bit = info.dtype not in dtypes.EPSILON and len(info.shape) > 1 and "8" in info.dtype
        if key in self.model.changed or (self._dtype and (is_quantised or is_8_bit)):
            weights.codec(self._start(key))  # raises if it is unusable
        if key in weights.only_decoded and key in self.model.changed and not self._dtype:
            problem = f"the base's {key} is quantised with bitsandbytes, whose codes cannot hold an update"
            raise BaseModelError(problem, f"Write a plain model with {operation('merge')}, or serve the adapter.")
        if is_quantised and not self._dtype:
            if info != weights.infos.get(key):
                problem = f"{key} is quantised in the base, and so cannot be resized or untied as it is"
                raise BaseModelError(problem, f"Pass {option('dtype')}.")
            return {stored_key: self.base.infos[stored_key] for stored_key in weights.stored_keys[key]}
        # A base keeps a few small tensors in float32 because they need it.
        stays_wide = info.dtype == "float32" != weights.dtype and key not in self.model.matrices
        is_cast = self._dtype and (is_quantised or (info.dtype in dtypes.EPSILON and not stays_wide))
        return {key: Info(self._dtype, info.shape) if self._dtype and is_cast else info}

    def _encoder(self, key: str) -> Codec:
        if len(self.outputs[key]) > 1:
            return self._weights.codec(key)
        return Plain([Part(key, 0)], dtypes.to_torch(self.outputs[key][key].dtype))

    def file_name(self, key: str) -> str:
        """That of a stored tensor or a plain key. What is new goes into the last file."""
        if not isinstance(self.base, Checkpoint):
            return ""
        stored = key if key in self.base.infos else self._weights.stored_keys.get(key, [key])[0]
        return self.base.file_of.get(stored, self.base.files[-1]).path.name

    def _stack(self, key: str, output: str, expert: int | None) -> Stack:
        dtype, shape = self.outputs[key][output]
        if expert is None:
            return Stack([output], Info(dtype, shape), self.file_name(output))
        return Stack([output], Info(dtype, shape[1:]), self.file_name(output), AxisPosition(expert, shape[0]))

    def _copy(self, key: str, info: Info) -> Block:
        """A tensor that no adapter changes. From a state dict, it is the base's own."""
        stack = Stack([key], self.base.infos[key], self.file_name(key))
        if isinstance(self.base, Checkpoint):
            block = copy_of(self.base.file_of[key].file, self.base.file_of[key].offsets[key], stack)
        else:
            block = Block.of_tensors([stack], lambda: [self.base.read(key)])
        if info == stack.info:
            return block
        cast = replace(stack, info=info)
        return Block(
            [cast], lambda: (Band(cast, band.start, _cast(key, as_torch(band.values), info)) for band in block.bands())
        )

    def _edited_tensor(self, key: str) -> Iterator[torch.Tensor]:
        info, edits = self.outputs[key][key], self.model.tensor_edits[key]
        before = self.base.read(key) if self.base.infos.get(key, Info("", ())).shape == info.shape else None
        values = next((edit.load(None) for edit in edits if isinstance(edit, Replacement)), before)
        assert values is not None
        values = values if before is None else values.to(before.device)
        for edit in (edit for edit in edits if isinstance(edit, BiasUpdate)):
            values = values.double() + edit.scale * edit.load(None).double().to(values.device)
        if before is None:  # with nothing to add it to, the nearest values are the best
            yield _cast(key, as_torch(values), info)
            return
        name = self.model.spec.names.canonical(edits[0].tensor)
        bits = self._dither_of(name, values.numel()).bits(_ALL, _ALL, values.device) if self._dithers else None
        result = _cast(key, as_torch(values), info, bits)
        cost = RoundingCost.of(values.double() - before.double(), result.double() - values.double())
        self.costs[re.sub(r"^.*?\.\d+\.", "", name), key, 0] = cost
        yield result

    def _dither_of(self, name: str, elements: int) -> Dither:
        """A module's bias has the bits that a fold gives it."""
        module = self.model.spec.names.parse(name.removesuffix(".bias")) if name.endswith(".bias") else None
        if module and module.rows.rows == elements:
            return Dither.of_bias(module.site, module.rows)
        return Dither.of_tensor(name, elements)

    def _bands(self, key: str, expert: int | None, stacks: Sequence[Stack]) -> Iterator[Band]:
        matrix, encoder = self.model.changed.get(key), self._encoder(key)
        number = matrix.experts[expert or 0] if matrix else 0
        edited = self._edited(matrix, number) if matrix else None
        stored = self._weights.stored_keys[self._start(key)]
        keeps_codec = [info.dtype for info in self.outputs[key].values()] == [self.base.infos[k].dtype for k in stored]
        if not edited and keeps_codec and self.model.infos[key] == self._weights.infos.get(key):
            one_expert = None if expert is None else range(expert, expert + 1)
            yield from (Band(stack, 0, self.base.read(stack.names[0], one_expert)) for stack in stacks)
            return
        squares, dither, costs, done = None, None, [], Counter[Stack]()
        if edited and edited.needs_norms:
            squares = reduce(
                add, (edited.squares(band.decode(), rows, _ALL) for rows, band in self._undecoded(key, expert))
            )
        if matrix and edited and self._dithers and (not isinstance(encoder, Plain) or is_narrow(encoder.dtype)):
            dither = Dither.of_matrix(matrix, number)
        is_bfloat16 = keeps_codec and isinstance(encoder, Plain) and encoder.dtype == torch.bfloat16
        compiled = _compiled(edited, matrix, dither) if matrix and edited and self._compiles and is_bfloat16 else None
        for rows, before in self._undecoded(key, expert, _COMPILED_TILES if compiled else 1):
            parts: Sequence[torch.Tensor] = ()
            cost = None
            if compiled and before.parts and before.parts[0].is_cpu:
                after, cost = compiled.merge(before.parts[0][: before.height], rows)
                parts = [after] if math.isfinite(cost.gap) else ()  # or torch finds out what is wrong
            if not parts:
                values = before.decode()
                exact, added = edited.apply(values, rows, _ALL, squares) if edited else (values, None)
                bits = dither.bits(rows, _ALL, exact.device) if dither else None
                parts, cost = _encoded(key, encoder, values, before.parts, exact, added, bits, keeps_codec)
            costs += [cost] if cost else []
            for stack, values in zip(stacks, parts, strict=True):
                yield Band(stack, done[stack], values)
                done[stack] += values.numel()
        if matrix and costs:
            kind = matrix.site.name_in_layer(" + ".join(matrix.site.leaves(matrix.layout)))
            self.costs[kind, key, number] = RoundingCost.total(costs)

    def _undecoded(self, key: str, expert: int | None, tiles: int = 1) -> Iterator[tuple[slice, _StoredBand]]:
        """The base's rows of a matrix in bands, cut or filled with zeros to the size that it now has."""
        start, weights = self._start(key), self._weights
        decoder, (had, columns) = weights.codec(start), weights.shape(start)
        height, device = self.model.matrices[key].shape[0] if key in self.model.matrices else had, torch.device("cpu")
        for rows, parts in weights.bands(start, expert, self._device, tiles):
            if kept := range(rows.start, min(rows.stop, height)):
                yield slice(kept.start, kept.stop), _StoredBand(parts, len(kept), partial(decoder.decode, parts))
            device = parts[0].device
        for rows in row_bands(height - had, columns):
            zeros = partial(torch.zeros, len(rows), columns, device=device)
            yield slice(had + rows.start, had + rows.stop), _StoredBand((), len(rows), zeros)

    def _edited(self, matrix: Matrix, expert: int) -> EditedMatrix:
        site: Site = matrix.site
        recent: dict[Site, SiteUpdates] = vars(self._loaded).setdefault("recent", {})
        if site not in recent:
            if len(recent) == _SITES_KEPT:
                del recent[next(iter(recent))]
            recent[site] = SiteUpdates(site, [adapter.pieces.get(site, ()) for adapter in self._adapters])
        update = recent[site].on_matrix(expert, matrix.layout)
        return EditedMatrix(matrix, expert, update, self.model.site_edits.get(site, ()))


def _compiled(edited: EditedMatrix, matrix: Matrix, dither: Dither | None) -> CompiledUpdate | None:
    from .kernel import CompiledUpdate

    terms = edited.plain_update.in_sequence if edited.plain_update else None
    return CompiledUpdate(terms, matrix.transposed, dither) if terms else None


def _encoded(
    key: str,
    encoder: Codec,
    before: torch.Tensor,
    parts: Sequence[torch.Tensor],
    exact: torch.Tensor,
    update: torch.Tensor | None,
    bits: torch.Tensor | None,
    keeps_codec: bool,
) -> tuple[Sequence[torch.Tensor], RoundingCost | None]:
    """The parts that hold the exact values, and what rounding has cost the update if there is one."""
    wanted = exact
    if bits is not None and update is not None and not keeps_codec:  # what has no update is only cast
        wanted = torch.where(update == 0, encoder.decode(encoder.encode(exact, parts, None)), exact)
    parts = encoder.encode(wanted, parts, bits)
    after = encoder.decode(parts)
    if after is not parts[0]:
        gap = after.sub_(exact)
    elif update is not None:  # it is not narrowed, and so only the sum itself has rounded
        gap = (after - before).sub_(update)
    else:
        gap = after
    cost = RoundingCost.of(gap if update is None else update, gap)
    if not (math.isfinite(cost.gap) or all_finite(gap)):
        advice = "The base has NaN, or the sum overflows."
        raise LoraBridgeError(f"{key} is not finite after the merge", advice, kind=FindingKind.NOT_FINITE)
    return parts, None if update is None else cost


def _cast(key: str, values: torch.Tensor, info: Info, bits: torch.Tensor | None = None) -> torch.Tensor:
    result = to_dtype(values, dtypes.to_torch(info.dtype), bits)
    if info.dtype == "float16" and not all_finite(result) and all_finite(values):
        raise TargetError(f"{key} overflows float16", f"Pass {option('dtype', 'bfloat16')}.")
    return result
