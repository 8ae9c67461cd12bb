"""Extracting an adapter from a full fine-tune: the best pair for each matrix that has changed."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Unpack

from ...common import dtypes, limits
from ...common.errors import TargetError, UsageError
from ...common.messages import option, percent
from ...common.notes import skip_notes
from ...common.ranks import Ranks
from ...conversion.base_model import find_base
from ...conversion.options import ExtractOptions, device_of, pick, without
from ...conversion.public import public
from ...storage.checkpoint import open_checkpoint
from ...storage.staging import require_free
from ...storage.tasks import Progress
from ...tools.table import FormatName, formats
from ...weights.base import BaseWeights
from ...weights.fine_tune import FineTune
from ...weights.low_rank import Goal, Measure
from ..convert import Conversion, Output
from .outline import Outline
from .work import Work

DEFAULT_RANK = 64
_WORST_SHOWN = 3


@dataclass(frozen=True)
class ExtractedModule:
    """What became of one module that had changed.

    Attributes:
        name: In transformers.
        rank: That of its pair. None if it is carried whole, or left out.
        share_kept: Of the norm of its change, from 0 to 1.
        error: The relative error of its change, in its worst expert.
    """

    name: str
    rank: int | None
    share_kept: float
    error: float


@dataclass(frozen=True)
class Extraction(Conversion):
    """What `extract` did. Each share is of the norm of all the change from the base to the tuned model.

    Attributes:
        share_kept: What the adapter has.
        share_kept_at_twice: What one of twice the rank would have, at least.
        noise: An estimate of what is only the rounding of the checkpoints' number formats.
        modules: The worst first.
    """

    share_kept: float = 0.0
    share_kept_at_twice: float = 0.0
    noise: float = 0.0
    modules: tuple[ExtractedModule, ...] = field(default=(), repr=False)

    def summary(self) -> Iterator[str]:
        """What was written, how much of the change it keeps, and what to do next."""
        written, _, *next_step = super().summary()
        pairs = [module for module in self.modules if module.rank]
        ranks = sorted({module.rank or 0 for module in pairs})
        at = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        yield written
        kept, at_twice = percent(self.share_kept), percent(self.share_kept_at_twice)
        yield f"kept: {kept} of the change's norm at {at}; twice the rank would keep {at_twice}"
        yield "least kept: " + ", ".join(f"{percent(one.share_kept)} of {one.name}" for one in pairs[:_WORST_SHOWN])
        yield f"rounding noise in the checkpoints: about {percent(self.noise)} of the change's norm"
        yield from next_step


@public
def extract(
    tuned: str | os.PathLike[str],
    destination: str | os.PathLike[str] | None = None,
    *,
    model: str | os.PathLike[str],
    to: FormatName,
    force: bool = False,
    group: Any = None,
    progress: Progress | None = None,
    **options: Unpack[ExtractOptions],
) -> Extraction:
    """Write the adapter that takes a base as near as it can to a fully fine-tuned model.

    Args:
        tuned: The fine-tuned model: a folder, a URL or a hub id.
        destination: The folder or the URL to write. With none, the result has the `tensors`.
        model: The base that it was trained from, likewise.
        to: The format to write.
        force: Replace the destination, if it is an adapter or a model.
        group: A torch.distributed group. All its ranks must then call this, and they share out the matrices.
        progress: Called with the weights done and the weights in all.
        **options: Those of `ExtractOptions`.

    >>> tuned = lora_bridge.merge("adapter", "tuned", model="base").path
    >>> done = lora_bridge.extract(tuned, "extracted", model="base", to="peft", rank=16)
    >>> round(done.share_kept, 3)
    1.0
    """
    options, ranks = pick(ExtractOptions, options), Ranks(group)
    if "rank" in options and "max_error" in options:
        raise UsageError(f"give {option('rank')} or {option('max_error')}, and not both")
    with ranks.explaining("Nothing was written."):
        output = Output.checked(destination, to, force, without(options, "rank", "max_error", "lossy"))
        if output.new_base:  # what goes into it is in the tuned model's own precision
            output = replace(output, merging={"rounding": "nearest"} | output.merging)
        work, outline, goal = ranks.each(lambda: _prepare(tuned, model, output, options, ranks))
        outline.settle(*work.survey())
        pieces, measures = work.approximate(outline.pairs, goal, progress)
        measures += work.measure(outline.whole, outline.left_out)

        def write() -> Extraction:
            return _report(output.write(outline.adapter(pieces), None), measures, goal)

        done = ranks.together(lambda: write() if ranks.index == 0 else None)[0]
    assert done is not None
    if ranks.index:
        skip_notes(done.notes)
    return done


def _prepare(
    tuned: str | os.PathLike[str], model: str | os.PathLike[str], output: Output, options: ExtractOptions, ranks: Ranks
) -> tuple[Work, Outline, Goal]:
    device = device_of(options)
    of_tuned, of_base = open_checkpoint(tuned, whole=True, what="the tuned model"), open_checkpoint(model)
    for destination in filter(None, (output.destination, output.new_base)) if ranks.index == 0 else ():
        require_free(destination, output.force, [of_tuned.folder, of_base.folder])
    base = find_base(model)
    fine_tune = FineTune(BaseWeights(of_tuned, find_base(tuned).spec), BaseWeights(of_base, base.spec))
    server, max_error = formats()[output.to].server, options.get("max_error")
    most = server.most_rank if server else limits.RANK
    if server and (options.get("rank") or 0) > most:
        raise TargetError(f"{server.name} stops at rank {most}", f"Pass {option('rank', most)}.")
    dtype = dtypes.parse(options.get("dtype")) or fine_tune.tuned.dtype
    goal = Goal(options.get("rank") or (most if max_error else DEFAULT_RANK), max_error, dtype)
    work = Work(fine_tune, ranks, options.get("jobs"), device)
    return work, Outline(fine_tune, base, of_tuned.folder, output, options), goal


def _report(done: Conversion, measures: Sequence[Measure], goal: Goal) -> Extraction:
    total = math.fsum(one.total for one in measures)

    def share(squares: float, of: float = total) -> float:
        return math.sqrt(min(max(squares / of, 0), 1)) if of else 1.0

    modules = [ExtractedModule(m.name, m.rank, share(m.total - m.lost, m.total), m.error) for m in measures]
    error = max(done.error, *(one.error for one in measures))
    is_exact = error <= dtypes.tolerance([goal.dtype]) and done.kept != "lossy"
    common = {one.name: getattr(done, one.name) for one in fields(done)}
    common |= {"kept": "same update" if is_exact else "lossy", "error": error}
    common["left_out"] = share(math.fsum(one.lost for one in measures if one.rank is None))
    return Extraction(
        **common,
        share_kept=share(total - math.fsum(one.lost for one in measures)),
        share_kept_at_twice=share(total - math.fsum(one.lost_at_twice for one in measures)),
        noise=share(math.fsum(one.noise for one in measures)),
        modules=tuple(sorted(modules, key=lambda one: (one.share_kept, one.name))),
    )
