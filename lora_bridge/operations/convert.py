"""Converting an adapter, to a folder or in memory."""

import os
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
from ..common.errors import FindingKind, LoraBridgeError, TargetError, UsageError
from ..common.lazy import torch
from ..common.messages import byte_size, operation, option, percent, printable, shell_word
from ..conversion import marker
from ..conversion.options import (
    ConvertOptions,
    MergeOptions,
    OutputOptions,
    PublishOptions,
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
from ..conversion.slots import Fidelity, Kept, least_rank
from ..sources.opening import AdapterLike, once_for_all_ranks, open_one
from ..storage.blocks import copy_file
from ..storage.documents import read_bounded
from ..storage.file_kinds import CARD, CHAT_TEMPLATE
from ..storage.staging import Destination, Stage, staged, staged_with_base
from ..storage.tasks import Progress
from ..tools.table import FormatName, formats
from ..tools.tool import Format, ServingConsumer
from ..weights.identity import require_unmerged
from ..weights.rounding import RoundingCost
from ..weights.simplifying import simplified
from .before_training import training_notes, with_router_biases
from .cards import adapter_card
from .display import Shown
from .merge import MergeJob
from .split import can_split, split

T = TypeVar("T")


@dataclass(frozen=True)
class Conversion(Shown):
    """What `convert` did.

    Attributes:
        format: The format that it wrote.
        path: The destination, if there was one. A URL is a `str`.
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
        rank: The highest in the result. Where the target has one matrix for several modules, their ranks add up.
        source_rank: The highest that the source needs.
    """

    format: FormatName
    path: Path | str | None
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
    rank: int = 0
    source_rank: int = 0

    def summary(self) -> Iterator[str]:
        """What was written, what was kept, and what to do next."""
        amount = f"{self.tensor_count:,} tensors, {byte_size(self.nbytes)}"
        yield f"wrote {self.path or 'to memory'} ({self.format}): {amount}"
        details: list[str] = [*self.changes]
        if self.rank != self.source_rank:
            details.append(f"rank {self.source_rank} became {self.rank}")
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
        source: A folder, a weights file in one, a URL, a hub id, a PeftModel or an open adapter.
        destination: The folder or the URL to write. With none, the result has the `tensors`, which share no memory
            with the source.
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
    output = Output.checked(destination, to, force, options)
    opened = open_one(source, pick(ReadOptions, options))
    if destination is None:
        return output.write(opened, progress)
    return once_for_all_ranks([source], partial(output.write, opened, progress))


@dataclass(frozen=True)
class Output:
    """What is asked of a result, whatever its source.

    Attributes:
        to: Its format.
        destination: None for a state dict.
        new_base: Where what the consumer cannot apply is merged to, if anywhere.
        force, writing, merging: As the caller gave them.
    """

    to: FormatName
    destination: Destination | None
    new_base: Destination | None
    force: bool
    writing: WriteOptions
    merging: MergeOptions

    @staticmethod
    def checked(
        destination: str | os.PathLike[str] | None, to: FormatName, force: bool, options: OutputOptions
    ) -> "Output":
        """Raise if the options do not go together."""
        writing, merging = pick(WriteOptions, options), without(pick(MergeOptions, options), "dtype")
        require_format_takes(to, writing)
        merge_rest, is_public = options.get("merge_rest"), pick(PublishOptions, options).get("public")
        if merge_rest and not (formats()[to].consumer(writing) and destination):
            raise UsageError(f"{option('merge_rest')} needs a server's or a trainer's format, and a destination")
        if "rounding" in merging and not merge_rest:
            raise UsageError(f"{option('rounding')} has no meaning without {option('merge_rest')}")
        new_base = Destination.of(merge_rest) if merge_rest else None
        if new_base and new_base.is_on_hub:
            new_base = replace(new_base, is_public=bool(is_public))
        where = None if destination is None else Destination.of(destination, is_public)
        return Output(to, where, new_base, force, writing, merging)

    def write(self, opened: Adapter, progress: Progress | None) -> Conversion:
        """The result is whole or absent."""
        done = self._write(opened, progress)
        # Making pairs of edits raises the rank too.
        return replace(done, source_rank=min(done.source_rank, max(piece.rank for _, piece in opened.each_piece())))

    def _write(self, opened: Adapter, progress: Progress | None) -> Conversion:
        destination, new_base, format = self.destination, self.new_base, formats()[self.to]
        if destination is None:
            return convert_in_memory(opened, self.to, self.writing, views=False)
        consumer, adapter = format.consumer(self.writing), simplified_for(opened, self.to, self.writing)
        rest = None  # what the consumer cannot apply, and goes into the new base
        if consumer and new_base:
            adapter, rest = split(adapter, consumer, new_base.full_name)
        if format.needs_router_biases(self.writing):
            adapter = with_router_biases(adapter, opened)
        sources = [folder for folder in (opened.origin.folder, *opened.origin.other_folders) if folder]
        keep = [opened.origin.model_folder] if opened.origin.model_folder else []
        if new_base and rest:
            job = MergeJob([rest], None, self.merging)
            with staged_with_base(destination, new_base, self.force, sources, [*keep, *job.sources]) as stages:
                done = self._fill(stages[0], destination, adapter, progress)
                job.create(stages[1], new_base)
                job.output.write(stages[1].folder, 0, 1, None, progress)
                return _with_merge(done, adapter, job, new_base, self.merging)
        with staged(destination, self.force, sources, keep) as stage:
            done = self._fill(stage, destination, adapter, progress)
        if new_base:
            done = replace(done, notes=(*done.notes, f"{self.to} takes it all, so {new_base.name} is not written"))
        return done

    def _fill(self, stage: Stage, destination: Destination, adapter: Adapter, progress: Progress | None) -> Conversion:
        def save(plan: Plan, fidelity: Fidelity) -> None:
            stage.clear()
            plan.save(stage, fidelity, progress)

        plan, fidelity, _ = _carry_out(adapter, self.to, self.writing, save)
        own_files, folder, server = side_files(adapter), destination.local_folder, formats()[self.to].server
        for name, file in own_files.items():
            stage.create(name, read_bounded(file, limits.DOCUMENT_BYTES))
        next_step = plan.next_step(folder) if plan.next_step else None
        if next_step and plan.next_step_file:
            stage.create(plan.next_step_file, f"{next_step}\n".encode())
        if next_step and server:
            next_step += _tokenizer_flags(server, folder, own_files)
        for extra in files_of(plan.adapter):
            stage.create(extra.name)
            copy_file(extra.path, stage.folder, extra.name)
        if (destination.is_on_hub or not stage.has_card) and (card := adapter_card(plan, self.to, destination)):
            stage.create(CARD, card.encoded())
        if next_step and isinstance(destination.name, str):
            next_step = f"# first copy {printable(destination.name)} to {printable(folder)}\n{next_step}"
        done = _summarise(adapter, plan, fidelity, self.to)  # it may read the source, and so may still fail
        return replace(done, path=destination.name, next_step=next_step)


def _with_merge(
    done: Conversion, served: Adapter, job: MergeJob, base: Destination, options: MergeOptions
) -> Conversion:
    """What stays an adapter is exact, and so counts towards the update that the noise is held against."""
    merged, exact = job.result(base.name, job.plan.costs), RoundingCost(squared_norm(served), 0, 0)
    if must_keep_update(options):
        way_out = f"Merge it all into a wider dtype, with {operation('merge')} and its {option('dtype')}."
        RoundingCost.total([exact, *job.plan.costs.values()]).require_update_above_noise(way_out)
    note = (
        f"merged {merged.merged:,} tensors into {base.name}, which keep {merged.share_kept:.1%} of their update, with "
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
        raise UsageError(f"{to!r} is no format that can be written", f"Choose from {', '.join(formats())}.")
    if options.get("max_error") and (options.get("rank") or not options.get("lossy")):
        raise UsageError(f"{option('max_error')} needs {option('lossy', True)}, and no {option('rank')}")
    for keyword in options:
        if keyword not in (*declarations(ValueOptions), *formats()[to].write_options):
            takers = " or ".join(name for name, format in formats().items() if keyword in format.write_options)
            raise UsageError(f"{option(keyword)} has no meaning for {option('to', to)}", f"It goes with {takers}.")


def simplified_for(adapter: Adapter, to: str, options: WriteOptions) -> Adapter:
    """The adapter with as few edits as this format needs. It raises if the base holds the adapter already."""
    adapter = adapter if formats()[to].carries_mtp else without_mtp(adapter)
    if adapter.is_extracted:
        return adapter
    require_unmerged(adapter)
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
    if (max_error := options.get("max_error")) and (options.get("alpha") or not format.ranks_per_module):
        plan = _at_least_rank(plan, format, options, max_error)
    rank, server = max(slot.rank for slot in plan.outputs), format.server
    if server and rank > server.most_rank:
        advice = f"Merge, or pass {option('rank', server.most_rank)} with {option('lossy', True)}."
        raise TargetError(f"this needs rank {rank}, and {server.name} stops at {server.most_rank}", advice)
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
    def least(plan: Plan) -> int:
        return max(least_rank(plan.adapter, slot, max_error) for slot in plan.outputs)

    for rank in range(least(plan), max(slot.rank for slot in plan.outputs)):
        with suppress(LoraBridgeError):  # a format may need a multiple of its parallel size
            lower = format.plan(plan.adapter, options | {"rank": rank})
            if least(lower) <= rank:  # it may group the modules in another way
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
        rank=max(slot.rank for slot in plan.outputs),
        source_rank=max(piece.rank for _, piece in plan.adapter.each_piece()),
    )
