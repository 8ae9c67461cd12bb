"""Converting an adapter, to a folder or in memory."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

from ..adapter.adapter import Adapter, files_of, measure_omission, squared_norm, without_mtp
from ..adapter.compact import SampleMisled, compact
from ..adapter.extras import BASE_WEIGHTS, refuse_extras
from ..adapter.piece import Change
from ..common import dtypes, limits
from ..common.errors import FindingKind, LoraBridgeError
from ..common.lazy import torch
from ..common.messages import byte_size, operation, option, percent, shell_word
from ..conversion import marker
from ..conversion.options import (
    ConvertOptions,
    MergeOptions,
    ReadOptions,
    ValueOptions,
    WriteOptions,
    declarations,
    must_keep_update,
    pick,
    without,
)
from ..conversion.plan import Plan
from ..conversion.public import public
from ..conversion.side_files import has_tokenizer, side_files
from ..conversion.slots import Fidelity, Kept
from ..sources.opening import AdapterLike, once_for_all_ranks, open_one
from ..storage.documents import read_bounded
from ..storage.file_kinds import CHAT_TEMPLATE
from ..storage.places import local_path
from ..storage.staging import Stage, staged, staged_with_base
from ..storage.tasks import Progress
from ..tools.table import FormatName, formats
from ..tools.tool import Format, ServingConsumer
from ..weights.identity import require_unmerged
from ..weights.rounding import RoundingCost
from ..weights.simplifying import simplified
from .before_training import training_notes, with_router_biases
from .display import Shown
from .measures import least_rank
from .merge import MergeJob
from .split import can_split, split

T = TypeVar("T")


@dataclass(frozen=True)
class Conversion(Shown):
    """What `convert` did.

    Attributes:
        format: The format that it wrote.
        path: The destination, if there was one.
        kept: How much of the whole source the result is.
        changes: What was done to values, besides moving them.
        error: The largest relative error of any one module's update, as `diff` would find it.
        tensor_count: How many tensors it wrote.
        nbytes: Their size.
        notes: What it found worth saying.
        next_step: The command that serves the result, or the trainer's settings.
        config: The result's config.
        tensors: The result's tensors, if there was no destination.
        left_out: The share of the update's norm that exclusions left out, from 0 to 1.
    """

    format: FormatName
    path: Path | None
    kept: Kept
    changes: tuple[Change, ...]
    error: float
    tensor_count: int
    nbytes: int
    notes: tuple[str, ...]
    next_step: str | None
    config: dict[str, Any]
    tensors: dict[str, "torch.Tensor"] = field(default_factory=dict, repr=False)
    left_out: float = 0.0

    def summary(self) -> Iterator[str]:
        """What was written, what was kept, and what to do next."""
        amount = f"{self.tensor_count:,} tensors, {byte_size(self.nbytes)}"
        yield f"wrote {self.path or 'to memory'} ({self.format}): {amount}"
        details: list[str] = [*self.changes]
        if self.error:
            details.append(f"largest relative error {self.error:.2g}")
        if self.left_out:
            details.append(f"{percent(self.left_out)} of the update's norm left out")
        yield f"kept: {self.kept} ({', '.join(details)})" if details else f"kept: {self.kept}"
        if self.next_step:
            yield "next:"
            yield from self.next_step.split("\n")  # not indented, since some are Python


@public
def convert(
    source: AdapterLike,
    destination: str | os.PathLike[str] | None = None,
    *,
    to: FormatName,
    force: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ConvertOptions],
) -> Conversion:
    """Write an adapter in another format. The result is whole or absent, and the source is never changed.

    Args:
        source: A folder, a weights file in one, a hub id, a PeftModel or an open adapter.
        destination: The folder to write. With none, the result has the `tensors`, which share no memory with the
            source.
        to: The format to write.
        force: Replace the destination, if it is an adapter or a model.
        progress: Called with the bytes done and the bytes in all.
        **options: Those of `ConvertOptions`.

    Raises:
        LoraBridgeError: If the result would be wrong, with the cause and a way out.

    >>> done = lora_bridge.convert("adapter", "shards", to="megatron", tp=2, ep=2)
    >>> done.kept
    'bit-exact'
    >>> print(lora_bridge.convert("shards", "served", to="vllm").next_step)
    vllm serve .../base --enable-lora --max-lora-rank 8 --lora-modules adapter=.../served
    """
    reading, writing = pick(ReadOptions, options), pick(WriteOptions, options)
    require_format_takes(to, writing)
    consumer = formats()[to].consumer(writing)
    merge_rest = options.get("merge_rest")
    merging = without(pick(MergeOptions, options), "dtype")
    if merge_rest and not (consumer and destination):
        raise LoraBridgeError(f"{option('merge_rest')} needs a server's or a trainer's format, and a destination")
    if "rounding" in merging and not merge_rest:
        raise LoraBridgeError(f"{option('rounding')} has no meaning without {option('merge_rest')}")
    if destination is None:
        return convert_in_memory(open_one(source, reading), to, writing, views=False)
    path = local_path(destination)
    new_base = local_path(merge_rest) if merge_rest else None
    job = partial(_convert_to_folder, open_one(source, reading), path, to, writing, new_base, merging, force, progress)
    return once_for_all_ranks([source], job)


def _convert_to_folder(
    opened: Adapter,
    path: Path,
    to: FormatName,
    writing: WriteOptions,
    new_base: Path | None,
    merging: MergeOptions,
    force: bool,
    progress: Progress | None,
) -> Conversion:
    format = formats()[to]
    consumer, adapter = format.consumer(writing), simplified_for(opened, to, writing)
    rest = None  # what the consumer cannot apply, and goes into the new base
    if consumer and new_base:
        adapter, rest = split(adapter, consumer, new_base)
    if format.needs_router_biases(writing):
        adapter = with_router_biases(adapter, opened)
    sources = [folder for folder in (opened.origin.folder, *opened.origin.other_folders) if folder]
    keep = [opened.origin.model_folder] if opened.origin.model_folder else []
    if new_base and rest:
        job = MergeJob([rest], None, merging)
        with staged_with_base(path, new_base, force, sources, [*keep, *job.sources]) as (stage, base_stage):
            plan, done = _write(adapter, to, writing, stage, path, progress)
            job.output.create(base_stage)
            job.output.write(base_stage.folder, 0, 1, None, progress)
            done = _with_merge(done, adapter, job, new_base, merging)
    else:
        with staged(path, force, sources, keep) as stage:
            plan, done = _write(adapter, to, writing, stage, path, progress)
        if new_base:
            done = replace(done, notes=(*done.notes, f"{to} takes it all, so {new_base} is not written"))
    next_step = plan.next_step(os.path.abspath(path)) if plan.next_step else None
    if format.server and next_step:
        next_step += _tokenizer_flags(format.server, os.path.abspath(path), side_files(opened))
    return replace(done, path=path, next_step=next_step)


def _write(
    adapter: Adapter, to: FormatName, options: WriteOptions, stage: Stage, path: Path, progress: Progress | None
) -> tuple[Plan, Conversion]:
    def save(plan: Plan, fidelity: Fidelity) -> None:
        stage.clear()
        plan.save(stage, fidelity, progress)

    plan, fidelity, _ = _carry_out(adapter, to, options, save)
    for name, file in side_files(adapter).items():
        stage.create(name, read_bounded(file, limits.DOCUMENT_BYTES))
    if plan.next_step and plan.next_step_file:
        stage.create(plan.next_step_file, f"{plan.next_step(os.path.abspath(path))}\n".encode())
    for extra in files_of(plan.adapter):
        shutil.copyfile(extra.path, stage.create(extra.name))
    return plan, _summarise(adapter, plan, fidelity, to)  # it may read the source, and so may still fail


def _with_merge(done: Conversion, served: Adapter, job: MergeJob, base: Path, options: MergeOptions) -> Conversion:
    """What stays an adapter is exact, and so counts towards the update that the noise is held against."""
    merged, exact = job.result(base, job.plan.costs), RoundingCost(squared_norm(served), 0, 0)
    if must_keep_update(options):
        way_out = f"Merge it all into a wider dtype, with {operation('merge')} and its {option('dtype')}."
        RoundingCost.total([exact, *job.plan.costs.values()]).require_update_above_noise(way_out)
    note = (
        f"merged {merged.merged:,} tensors into {base}, which keep {merged.share_kept:.1%} of their update, with "
        f"rounding noise of {merged.lost:.2g} times its norm"
    )
    kept: Kept = "lossy" if done.kept == "lossy" or merged.lost > dtypes.tolerance(["bfloat16"]) else "same update"
    changes = (*done.changes, "merged in part")
    notes = (*done.notes, *job.output.notes, note)
    return replace(done, kept=kept, changes=changes, error=max(done.error, merged.lost), notes=notes)


def _tokenizer_flags(server: ServingConsumer, folder: str, own_files: Collection[str]) -> str:
    """Or the server would use the base's."""
    if has_tokenizer(own_files):
        return f" {server.tokenizer_flag} {shell_word(folder)}"
    return f" --chat-template {shell_word(f'{folder}/{CHAT_TEMPLATE}')}" if CHAT_TEMPLATE in own_files else ""


def convert_in_memory(
    adapter: Adapter,
    to: FormatName,
    options: WriteOptions,
    views: bool,
    repack: Callable[[Plan], Plan] = lambda plan: plan,
) -> Conversion:
    """Convert to a state dict. With `views`, a tensor is a view of the source's wherever it can be."""
    simple = simplified_for(adapter, to, options)
    plan, fidelity, tensors = _carry_out(
        simple, to, options, lambda plan, fidelity: repack(plan).state_dict(fidelity, views)
    )
    refuse_extras(files_of(plan.adapter), "a state dict")
    done = _summarise(simple, plan, fidelity, to)
    config = plan.config | {marker.KEY: plan.marker} if plan.marks_config else plan.config
    return replace(done, tensors=tensors, config=config)


def require_format_takes(to: str, options: WriteOptions) -> None:
    """Raise unless this is a format, and it has a use for every option that is given."""
    if to not in formats():
        raise LoraBridgeError(f"{to!r} is no format that can be written", f"Choose from {', '.join(formats())}.")
    if options.get("max_error") and (options.get("rank") or not options.get("lossy")):
        raise LoraBridgeError(f"{option('max_error')} needs {option('lossy', True)}, and no {option('rank')}")
    for keyword in options:
        if keyword not in (*declarations(ValueOptions), *formats()[to].write_options):
            takers = " or ".join(name for name, format in formats().items() if keyword in format.write_options)
            raise LoraBridgeError(f"{option(keyword)} has no meaning for {option('to', to)}", f"It goes with {takers}.")


def simplified_for(adapter: Adapter, to: str, options: WriteOptions) -> Adapter:
    """The adapter with as few edits as this format needs. It raises if the base holds the adapter already."""
    require_unmerged(adapter)
    adapter = adapter if formats()[to].carries_mtp else without_mtp(adapter)
    if not formats()[to].carries_edits:
        return simplified(adapter)
    return simplified(adapter, [*BASE_WEIGHTS, *formats()[to].unheld_edits(adapter, options)], 0)


def _carry_out(
    adapter: Adapter, to: FormatName, options: WriteOptions, compute: Callable[[Plan, Fidelity], T]
) -> tuple[Plan, Fidelity, T]:
    """Compact, plan and compute. Compacting goes by one expert at first, and by all of them if that one misleads."""

    def attempt(trust_sample: bool) -> tuple[Plan, Fidelity, T]:
        plan, fidelity = _plan(compact(adapter, trust_sample), to, options), Fidelity()
        return plan, fidelity, compute(plan, fidelity)

    try:
        return attempt(trust_sample=True)
    except SampleMisled:
        return attempt(trust_sample=False)


def _plan(adapter: Adapter, to: FormatName, options: WriteOptions) -> Plan:
    """The rank is chosen first, and only then held against the target's limit."""
    format, plan = formats()[to], _plan_or_advise(adapter, to, options)
    if max_error := options.get("max_error"):
        plan = _at_least_rank(plan, format, options, max_error)
    rank, server = max(slot.rank for slot in plan.outputs), format.server
    if server and rank > server.most_rank:
        advice = f"Merge, or pass {option('rank', server.most_rank)} with {option('lossy', True)}."
        raise LoraBridgeError(f"this needs rank {rank}, and {server.name} stops at {server.most_rank}", advice)
    return replace(plan, seeds_spare_rank=format.for_training)


def _plan_or_advise(adapter: Adapter, to: FormatName, options: WriteOptions) -> Plan:
    try:
        return formats()[to].plan(adapter, options)
    except LoraBridgeError as error:
        *others, last = error.findings
        consumer = formats()[to].consumer(options)
        if not (consumer and last.kind is FindingKind.UNSUPPORTED and can_split(adapter, consumer)):
            raise
        advice = f"To lose nothing, pass {option('merge_rest', 'FOLDER')}: it merges just these into a new base."
        raise LoraBridgeError([*others, replace(last, advice=(*last.advice, advice))]) from None


def _at_least_rank(plan: Plan, format: Format, options: WriteOptions, max_error: float) -> Plan:
    for rank in range(least_rank(plan, max_error), max(slot.rank for slot in plan.outputs)):
        with suppress(LoraBridgeError):  # a format may need a multiple of its parallel size
            lower = format.plan(plan.adapter, options | {"rank": rank})
            if least_rank(lower, max_error) <= rank:  # it may group the modules in another way
                return replace(lower, notes=[*lower.notes, f"rank {rank} is the least that meets the bound"])
    return replace(plan, notes=[*plan.notes, "no lower rank meets the bound"])


def _summarise(source: Adapter, plan: Plan, fidelity: Fidelity, to: FormatName) -> Conversion:
    notes = [*plan.adapter.notes, *plan.notes, *(training_notes(plan) if formats()[to].for_training else ())]
    if fidelity.lossy:
        notes.append(f"this is lossy: the largest relative error of a module that was kept is {fidelity.error:.2g}")
    omission = measure_omission(source)
    fidelity.add_source(plan.adapter, omission)
    stacks = [output.stack for outputs in plan.outputs.values() for output in outputs]
    stacks += [stack for block in plan.copies for stack in block.stacks]
    return Conversion(
        format=to,
        path=None,
        kept=fidelity.kept,
        changes=tuple(sorted(fidelity.changes)),
        error=fidelity.error,
        tensor_count=sum(len(stack.names) for stack in stacks),
        nbytes=sum(stack.nbytes for stack in stacks),
        notes=(*notes, *omission.notes),
        next_step=None,
        config=plan.config,
        left_out=omission.fraction,
    )
