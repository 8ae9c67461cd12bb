"""The best pair for the change in some rows of a site, and how much of that change it keeps."""

from __future__ import annotations

import math
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..algebra.layout import Layout
from ..algebra.lora import Lora, TorchLora
from ..algebra.svd import Bands, Directions, leading_directions, squares_by_row
from ..architectures.site import EMBEDDINGS, Site
from ..common import dtypes
from ..common.errors import FindingKind, LoraBridgeError, TargetError
from ..common.lazy import torch
from ..common.messages import option, percent
from .fine_tune import FineTune

BATCH_ELEMENTS = 2**22
HELD_ELEMENTS = 2**26  # a vocabulary's change that is larger is computed again at each pass over it
_FIRST_RANK = 16


class Goal(NamedTuple):
    """A rank, or with `max_error` the least up to that which meets it. `dtype` is that of the factors."""

    rank: int
    max_error: float | None
    dtype: str


class Measure(NamedTuple):
    """Squared norms for one module, over all its experts.

    Attributes:
        name: Its full name.
        rank: That of its pair, or None if it has none.
        total: Of its change.
        lost: Of what the result lacks of that.
        lost_at_twice: At most that, at twice the rank.
        noise: Of the rounding within the change.
        error: The relative error of the worst expert.
    """

    name: str
    rank: int | None
    total: float
    lost: float
    lost_at_twice: float
    noise: float
    error: float


class _Batch(NamedTuple):
    """Some experts' factors. `lost` is `[module, expert, rank]`, from rank 0 on."""

    lora: TorchLora
    lost: torch.Tensor
    changed: int


def approximate(
    fine_tune: FineTune, site: Site, rows: Layout, goal: Goal, device: torch.device
) -> Generator[int, None, tuple[TorchLora, list[Measure]]]:
    """Yields the elements that it has done, so that it can be stopped."""
    modules = {leaf: layout.only(rows.parts) for leaf, layout in site.separate.items() if layout.overlaps(rows)}
    step, batches = max(BATCH_ELEMENTS // (rows.rows * site.inputs), 1), list[_Batch]()
    for start in range(0, site.batch, step):
        experts = range(start, min(start + step, site.batch))
        batches.append(_of_experts(fine_tune, site, rows, experts, list(modules.values()), goal, device))
        yield len(experts) * rows.rows * site.inputs
    rank, pad = max(batch.lora.rank for batch in batches), torch.nn.functional.pad
    a = torch.cat([pad(batch.lora.a, (0, 0, 0, rank - batch.lora.rank)) for batch in batches])
    b = torch.cat([pad(batch.lora.b, (0, rank - batch.lora.rank)) for batch in batches])
    total, lost, at_twice = (
        torch.cat([batch.lost[..., min(times * batch.lora.rank, batch.lost.shape[2] - 1)] for batch in batches], 1)
        for times in (0, 1, 2)
    )
    noise = fine_tune.rounding_noise(site, rows, sum(batch.changed for batch in batches), float(total.sum()))
    errors, measures = _errors(lost, total, goal.dtype).amax(1), []
    for index, (leaf, layout) in enumerate(modules.items()):
        sums = [float(squares[index].sum()) for squares in (total, lost, at_twice)]
        share = min(noise * layout.rows / rows.rows, sums[0])
        name = fine_tune.spec.names.name(site, leaf)
        measures.append(Measure(name, rank, sums[0], sums[1], sums[2], share, float(errors[index])))
    return Lora(a, b, 1.0), [measure for measure in measures if measure.total]


def _of_experts(
    fine_tune: FineTune,
    site: Site,
    rows: Layout,
    experts: range,
    modules: Sequence[Layout],
    goal: Goal,
    device: torch.device,
) -> _Batch:
    name, bands = site.name(site.leaves(rows)[0]), _bands(fine_tune, site, rows, experts, device)
    is_turned = site.role in EMBEDDINGS and site.transposed  # its rows are then the tokens, which are its inputs
    counted = [(squares_by_row(band), int(band.count_nonzero())) for band in bands()]
    squares, changed = torch.cat([squares for squares, _ in counted], 1), sum(count for _, count in counted)
    if not squares.isfinite().all():
        advice = "Training diverged or overflowed: use an earlier checkpoint."
        raise LoraBridgeError(f"{name} holds NaN or infinity", advice, kind=FindingKind.NOT_FINITE)
    most = min(goal.rank, rows.rows, site.inputs)
    rank, seed = min(_FIRST_RANK, most) if goal.max_error else most, zlib.crc32(f"{name} {experts.start}".encode())
    while True:
        found = leading_directions(bands, squares, rows.rows if is_turned else site.inputs, rank, seed)
        lost = _lost_by_rank(found, None if is_turned else rows, modules)
        errors = _errors(lost, lost[..., :1], goal.dtype).amax((0, 1))
        if not goal.max_error:
            break
        if errors[rank] <= goal.max_error:
            rank = max(int((errors[:rank] > goal.max_error).sum()), 1)
            break
        if rank == most:
            noise = fine_tune.rounding_noise(site, rows, changed, float(squares.sum())) / float(squares.sum())
            raise TargetError(
                f"at rank {rank}, which is the most here, {name} is still {percent(float(errors[rank]))} off",
                f"About {percent(math.sqrt(noise))} of its change is rounding noise, which has no low rank.",
                f"Pass a larger {option('max_error')}, or {option('rank')} in its place.",
            )
        rank = min(2 * rank, most)
    # Each factor takes the root of the singular values, which keeps both within float16's range.
    roots = found.b[..., :rank].norm(dim=1, keepdim=True).sqrt()
    a, b = found.a[:, :rank] * roots.mT, torch.where(roots > 0, found.b[..., :rank] / roots, 0)
    lora = Lora(b.mT, a.mT, 1.0) if is_turned else Lora(a, b, 1.0)
    return _Batch(lora.to(dtypes.to_torch(goal.dtype)).to(torch.device("cpu")), lost, changed)


def _bands(fine_tune: FineTune, site: Site, rows: Layout, experts: range, device: torch.device) -> Bands:
    def of_vocabulary() -> Iterator[torch.Tensor]:
        return (band[None].to(device) for band in fine_tune.whole(site, site.leaf).differences())

    if site.role in EMBEDDINGS and rows.rows * site.inputs > HELD_ELEMENTS:
        return of_vocabulary
    held: Iterable[torch.Tensor] = (
        list(of_vocabulary()) if site.role in EMBEDDINGS else [fine_tune.difference(site, rows, experts).to(device)]
    )
    return lambda: held


def _lost_by_rank(found: Directions, rows: Layout | None, modules: Sequence[Layout]) -> torch.Tensor:
    """The directions are orthogonal, so a rank loses the rest, and all the directions that it drops."""
    squares = torch.cat([found.b.double().square(), found.rest[..., None]], 2)
    if rows is None:
        by_module = squares.sum(1)[None]
    else:
        by_part = {part: rows.view(squares, part).sum((1, 2)) for part in rows.parts}
        by_module = torch.stack([torch.stack([by_part[part] for part in one.parts]).sum(0) for one in modules])
    return by_module.flip(-1).cumsum(-1).flip(-1).cpu()


def _errors(lost: torch.Tensor, total: torch.Tensor, dtype: str) -> torch.Tensor:
    """Relative, and with the rounding of the factors."""
    return torch.where(total > 0, lost / total + (dtypes.EPSILON[dtype] / 2) ** 2, 0).sqrt()
