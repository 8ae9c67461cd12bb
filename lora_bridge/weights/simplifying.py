"""The same trained model with as few edits as can be, so that more targets can hold it. This reads values."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..adapter.adapter import Adapter, edits_of
from ..adapter.extras import BASE_WEIGHTS, BiasUpdate, Extra, ExtraKind, ExtraTensor, Replacement, RouterBias, SetRows
from ..adapter.piece import Piece, in_model_order, load_updates
from ..algebra.lora import Lora, Update, regroup
from ..architectures.names import is_task_head
from ..architectures.site import EMBEDDINGS, Role, Site
from ..common import dtypes
from ..common.errors import AdapterError, LoraBridgeError
from ..common.lazy import torch
from ..common.messages import listing
from ..conversion.base_model import has_weights
from ..storage.buckets import BUCKET_SCHEMES
from ..storage.checkpoint import open_checkpoint
from ..storage.hub import locate
from .base import BaseWeights
from .edited import EditedMatrix
from .matrices import Matrix

FEW_ROWS = 256  # each adds one to the rank, and servers stop at 512
ALL_KINDS = (
    *(*BASE_WEIGHTS, ExtraKind.SAVED_MODULE, ExtraKind.TRAINED_BIAS, ExtraKind.TRAINED_TOKENS),
    ExtraKind.DECOMPOSING_INIT,
)


def simplified(adapter: Adapter, kinds: Collection[ExtraKind] = ALL_KINDS, most_rows: int = FEW_ROWS) -> Adapter:
    """Without what changes nothing. PiSSA becomes a plain LoRA, and so do a few changed rows. Other `kinds` stay."""
    adapter = _without_untrained_towers(adapter)
    biases = [extra for extra in adapter.extras if isinstance(extra, RouterBias)]
    if not biases:
        return _with_fewer_edits(adapter, kinds, most_rows)
    others = replace(adapter, extras=[extra for extra in adapter.extras if not isinstance(extra, RouterBias)])
    simple = _with_fewer_edits(others, kinds, most_rows)
    return replace(simple, extras=[*simple.extras, *biases]) if _have_moved(adapter, biases) else simple


def _have_moved(adapter: Adapter, biases: Sequence[RouterBias]) -> bool:
    """They lie in every file of a base, so that is not fetched for them alone. The run's settings then decide."""
    has_other_weights = sum(extra.kind is ExtraKind.BASE_WEIGHT for extra in adapter.extras) > len(biases)
    base = base_at_hand(adapter, may_fetch=has_other_weights)
    if base is None:
        return not all(bias.is_frozen for bias in biases)
    compared = [bias for bias in biases if bias.router.tower is None or base.key_of(bias.tensor)]
    return not all(_is_as_in(base, bias) or _is_frozen_cast(base, bias) for bias in compared)


def _is_frozen_cast(base: BaseWeights, bias: RouterBias) -> bool:
    """A trainer in bfloat16 may have rounded what it then never moved."""
    key = base.key_of(bias.tensor)
    return bool(bias.is_frozen and key and base.tensors.read(key).bfloat16().equal(bias.load(None).cpu().bfloat16()))


def _with_fewer_edits(adapter: Adapter, kinds: Collection[ExtraKind], most_rows: int) -> Adapter:
    needs_base = any(extra.kind in kinds for extra in adapter.extras)
    try:
        base = base_at_hand(adapter, may_fetch=not set(kinds) <= set(BASE_WEIGHTS)) if needs_base else None
    except LoraBridgeError as error:  # the target may hold the adapter as it is
        return adapter.noting(f"the base's weights are not used: {error.findings[0].problem}")
    if base is None:
        return adapter
    if ExtraKind.DECOMPOSING_INIT in kinds and (plain := without_start(adapter, base)) is not adapter:
        adapter = plain.noting("the start that training took out of the base is subtracted, which doubles the rank")
    if ExtraKind.LORA_BIAS in kinds:
        extras = [_as_whole_bias(extra, base) for extra in adapter.extras]
        if extras != list(adapter.extras):
            adapter = replace(adapter, extras=extras, changes=adapter.changes | {"biases added up"})
    return without_edits(adapter, base, kinds, most_rows)


def _as_whole_bias(extra: Extra, base: BaseWeights) -> Extra:
    """An update of a bias, as the bias that it gives."""
    key = base.key_of(extra.tensor) if isinstance(extra, BiasUpdate) else None
    if not isinstance(extra, BiasUpdate) or key is None or base.infos[key].shape != extra.info.shape:
        return extra
    update = extra

    def load(rows: range | None) -> torch.Tensor:
        return base.tensors.read(key, rows).float() + update.scale * update.load(rows).float().cpu()

    info = extra.info._replace(dtype="float32")
    return Replacement(
        name=extra.name, kind=ExtraKind.BASE_WEIGHT, tensor=extra.tensor, module=None, info=info, load=load
    )


def base_at_hand(adapter: Adapter, may_fetch: bool) -> BaseWeights | None:
    """The base's weights, if they are in a folder or on the Hub. From there, only the files that are needed come."""
    name = adapter.base
    is_local = name is not None and os.path.isdir(name)
    if name is None or not (has_weights(Path(name)) if is_local else may_fetch or _has_ranges(name)):
        return None
    edits = edits_of(adapter)
    is_decomposed = any(extra.kind is ExtraKind.DECOMPOSING_INIT for extra in adapter.extras)
    modules = {edit.module.site for edit in edits if edit.module}
    names = [*(edit.tensor.rpartition(".")[0] for edit in edits), *(name for site in modules for name in site.stored)]
    needed = {name.rpartition(".")[2] for name in names}

    def is_needed(key: str) -> bool:
        return is_decomposed or not needed.isdisjoint(key.split("."))

    return BaseWeights(open_checkpoint(name, None if is_local else is_needed), adapter.spec.as_published)


def _has_ranges(name: str) -> bool:
    """From a bucket, a few tensors cost no more than their own size."""
    is_in_bucket = name.partition(":")[0] in BUCKET_SCHEMES
    return is_in_bucket and bool(locate(name, "the model").glob("model*.safetensors"))


def without_edits(adapter: Adapter, base: BaseWeights, kinds: Collection[ExtraKind], most_rows: int) -> Adapter:
    """Drop the edits of these kinds that change nothing, and make pairs of those that change no more rows than this."""
    if not adapter.spec.is_same_model(base.spec):
        return adapter
    by_site: dict[Site, list[ExtraTensor]] = {}
    gone: set[object] = set()
    for edit in (edit for edit in edits_of(adapter) if isinstance(edit, Replacement | SetRows)):
        if edit.module:
            by_site.setdefault(edit.module.site, []).append(edit)
        elif edit.kind in kinds and _is_as_in(base, edit):
            gone.add(edit.tensor)
    rows = {
        site: _as_updates(adapter, base, site, edits, most_rows) if all(e.kind in kinds for e in edits) else None
        for site, edits in by_site.items()
    }
    # What is left on one side of a tie would reach the other again.
    is_stuck = adapter.spec.tied and any(found is None for site, found in rows.items() if site.role in EMBEDDINGS)
    done = {
        site: found for site, found in rows.items() if found is not None and not (is_stuck and site.role in EMBEDDINGS)
    }
    pieces, kept, unchanged, lowered = dict(adapter.pieces), [], list[str](), list[str]()
    for extra in adapter.extras:
        site = extra.module.site if isinstance(extra, Replacement | SetRows) and extra.module else None
        if site is not None and site in done:
            (lowered if done[site] else unchanged).append(extra.name)
        elif isinstance(extra, Replacement) and extra.tensor in gone:
            unchanged.append(extra.name)
        else:
            kept.append(extra)
    for site, updates in done.items():
        if updates and not (site.role is Role.HEAD and _has_task_head(adapter)):  # that model has no head for tokens
            pieces[site] = [_joined(site, pieces.get(site, ()), updates)]
    adapter = replace(adapter, pieces=in_model_order(adapter.spec, pieces), extras=kept)
    if unchanged:
        adapter = adapter.noting(f"dropped {listing(unchanged, 2)}: the base has the same values")
    if lowered:
        adapter = adapter.noting(f"{listing(lowered, 2)}: so few rows differ from the base's that they became a pair")
        adapter = replace(adapter, changes=adapter.changes | {"rows made low-rank"})
    return adapter


def _has_task_head(adapter: Adapter) -> bool:
    return any(is_task_head(adapter.spec.names.canonical(edit.tensor)) for edit in edits_of(adapter))


def _without_untrained_towers(adapter: Adapter) -> Adapter:
    """`all-linear` adapts a tower too, and training on text leaves it as it was."""
    if any(extra.kind in (ExtraKind.DORA, ExtraKind.LORA_BIAS, ExtraKind.DECOMPOSING_INIT) for extra in adapter.extras):
        return adapter
    towers = {site.tower for site in adapter.pieces if site.tower}
    for site, pieces in adapter.pieces.items():
        if site.tower in towers and any(update.lora.b.any() for update in load_updates(site, pieces)):
            towers.remove(site.tower)
    kept = {site: pieces for site, pieces in adapter.pieces.items() if site.tower not in towers}
    if not (towers and kept):
        return adapter
    return replace(adapter, pieces=kept).noting(f"dropped {listing(sorted(towers))}: every B there is all zeros")


def _is_as_in(base: BaseWeights, edit: ExtraTensor) -> bool:
    key = base.key_of(edit.tensor)
    if key is None or base.is_quantised(key) or base.infos[key].shape != edit.info.shape:
        return False
    values = edit.load(None).cpu()
    return base.tensors.read(key).to(values).equal(values)


def _as_updates(
    adapter: Adapter, base: BaseWeights, site: Site, edits: Sequence[ExtraTensor], most_rows: int
) -> list[Update] | None:
    """What the edits add to the base's matrices, if that is in few enough rows."""
    matrices = list(base.matrices_of(site))
    if not matrices and site.shares_weights and adapter.spec.embedding and site.role in EMBEDDINGS:
        stored = base.matrices_of(adapter.spec.embedding)
        matrices = [
            replace(stored_matrix, site=site, layout=site.outputs, transposed=site.transposed)
            for stored_matrix in stored
        ]
    held = {part for matrix in matrices for part in matrix.layout.parts}
    if held != set(site.outputs.parts) or (adapter.spec.resized_from and site.role in EMBEDDINGS):
        return None
    updates = []
    for matrix, expert in [(held, number) for held in matrices for number in held.experts]:
        numbers, differences = [], []
        edited, dtype = EditedMatrix(matrix, expert, None, edits), getattr(torch, edits[0].info.dtype)
        for rows, before in base.values(matrix.key, expert if matrix.stacked else None):
            after, difference = edited.apply(before, slice(rows.start, rows.stop), slice(None))
            differs = (after.to(dtype) != before.to(dtype)).any(1)  # training may have loaded the base in that dtype
            numbers += (differs.nonzero()[:, 0] + rows.start).tolist()
            differences.append(difference[differs].float())
            if len(numbers) > (0 if site.experts else most_rows):
                return None
        if numbers:
            updates.append(_of_rows(matrix, numbers, torch.cat(differences)))
    return updates


def _of_rows(matrix: Matrix, numbers: Sequence[int], values: torch.Tensor) -> Update:
    """One factor picks the rows, and the other has their values."""
    picks = torch.zeros(len(numbers), matrix.shape[0])
    picks[range(len(numbers)), numbers] = 1
    a, b = (picks, values.T) if matrix.transposed else (values, picks.T)
    b = b[torch.tensor(matrix.order).argsort()] if matrix.order else b
    return Update(matrix.layout, Lora(a[None], b[None], 1.0))


def _joined(site: Site, pieces: Sequence[Piece], updates: Sequence[Update]) -> Piece:
    """One piece, whose rank is the sum of theirs."""
    parts = {part for layout in (*(p.layout for p in pieces), *(u.layout for u in updates)) for part in layout.parts}
    layout, scale = site.outputs.only(parts), pieces[0].scale if pieces else 1.0
    rank = sum(piece.rank for piece in pieces) + sum(update.lora.rank for update in updates)

    @cache
    def load(experts: range) -> Lora:
        existing = [
            Update(u.layout, u.lora.to(torch.float32).to(torch.device("cpu"))) for u in load_updates(site, pieces)
        ]
        return regroup([*existing, *updates], layout, rank, scale)

    return Piece(pieces[0].name if pieces else site.name(site.leaf), layout, rank, scale, "float32", load)


# From a weight, a rank and a scale to the first A and B.
_Decomposition = Callable[["torch.Tensor", int, float], tuple["torch.Tensor", "torch.Tensor"]]


def without_start(adapter: Adapter, base: BaseWeights) -> Adapter:
    """The same trained model, as an update of the base as it was published. No value is read yet."""
    init = next((extra for extra in adapter.extras if extra.kind is ExtraKind.DECOMPOSING_INIT), None)
    if init is None:
        return adapter
    decompose = _qr if init.settings["init_lora_weights"].lower() == "olora" else _svd
    pieces = dict(adapter.pieces)
    # PEFT initialises embeddings and convolutions as usual.
    for site in (site for site in adapter.pieces if not (site.is_embedding or site.kernel)):
        if site.shares_weights or any(piece.form == "fused" or piece.absent_experts for piece in pieces[site]):
            problem = f"{init.name} cannot be undone for {site.name(site.leaf)}, whose weight is shared or stacked"
            raise AdapterError(problem, init.way_out)
        pieces[site] = [_plain(site, piece, base, decompose) for piece in pieces[site]]
    return replace(
        adapter,
        pieces=pieces,
        extras=[extra for extra in adapter.extras if extra is not init],
        config={**adapter.config, "init_lora_weights": True},
        changes=adapter.changes | {"start subtracted"},
    )


def _plain(site: Site, piece: Piece, base: BaseWeights, decompose: _Decomposition) -> Piece:
    dtype = dtypes.widest([piece.dtype, "float32"])

    @cache
    def start(expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        return decompose(base.module(site, piece.layout, expert).double(), piece.rank, piece.scale)

    def load(experts: range) -> Lora:
        trained = piece.load(experts).expand(len(experts)).to(torch.float64)
        a, b = (torch.stack(factors).to(trained.a.device) for factors in zip(*map(start, experts), strict=True))
        signs = torch.where((a * trained.a).sum(2, keepdim=True) < 0, -1, 1)  # a decomposition leaves these open
        a, b = a * signs, b * signs.mT
        # B·A - B₀·A₀ = B·(A - A₀) + (B - B₀)·A₀, in which no two large terms cancel when a server rounds them.
        plain = Lora(torch.cat([trained.a - a, a], 1), torch.cat([trained.b, trained.b - b], 2), trained.scale)
        return plain.to(dtypes.to_torch(dtype))

    return replace(piece, rank=2 * piece.rank, dtype=dtype, read=load)


def _svd(weight: torch.Tensor, rank: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The largest singular vectors, from the smaller Gram matrix, which is much quicker than a whole SVD."""
    if len(weight) > weight.shape[1]:
        b, a = _svd(weight.T, rank, scale)
        return a.T, b.T
    squares, vectors = torch.linalg.eigh(weight @ weight.T)
    left, values = vectors.flip(1)[:, :rank], squares.flip(0)[:rank].clamp_min(1e-200).sqrt()
    root = (values / abs(scale)).sqrt()
    return _padded(left.T @ weight / (scale * root[:, None]), left * root, rank)


def _qr(weight: torch.Tensor, rank: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The first columns of Q depend only on the first of the weight."""
    left = torch.linalg.qr(weight[:, :rank]).Q
    return _padded(left.T @ weight, left, rank)


def _padded(a: torch.Tensor, b: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    missing = rank - len(a)
    return torch.nn.functional.pad(a, (0, 0, 0, missing)), torch.nn.functional.pad(b, (0, missing))
