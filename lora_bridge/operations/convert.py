"""Converting an adapter, to a folder or in memory."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..adapter import Adapter, Change, ExtraKind
from ..adapter.adapter import ExpertPacking, LayerNumbering, Orientation, RowOrder
from ..adapter.compact import SampleMisled, compact
from ..adapter.edits import files_of
from ..adapter.extras import BASE_WEIGHTS, refuse_extras
from ..adapter.left_out import measure_omission, squared_norm
from ..adapter.mtp import without_mtp
from ..common import dtypes, limits, shell
from ..common.lazy import torch
from ..common.spelling import operation, option
from ..conversion import marker
from ..conversion.fidelity import Fidelity, Kept
from ..conversion.format import COMMON_WRITE_OPTIONS, Server
from ..conversion.options import (
    DtypeName,
    ExpertFc2,
    LayerKeys,
    MergeOptions,
    ModelClass,
    ModelLike,
    ReadOptions,
    Rounding,
    TransformersVersion,
    WriteOptions,
)
from ..conversion.plan import Plan
from ..conversion.side_files import has_tokenizer, side_files
from ..errors import Allowance, FindingKind, LoraBridgeError, explain_os_errors, warn
from ..formats.opening import AdapterLike, open_one
from ..formats.peft.write import forbids_lora_bias
from ..formats.table import FORMATS, FormatName
from ..storage.documents import read_bounded
from ..storage.file_kinds import CHAT_TEMPLATE
from ..storage.paths import local_path
from ..storage.staging import Stage, staged, staged_with_base
from ..storage.tasks import Progress
from ..weights.fingerprint import require_unmerged
from ..weights.rounding_cost import RoundingCost
from ..weights.simplifying import simplified
from .before_training import training_notes, with_router_biases
from .merge import MergeJob
from .spectrum import least_rank
from .split import can_split, split


@dataclass(frozen=True)
class Conversion:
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
    tensors: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)
    left_out: float = 0.0


@explain_os_errors
def convert(
    source: AdapterLike,
    destination: str | os.PathLike[str] | None = None,
    *,
    to: FormatName,
    force: bool = False,
    progress: Progress | None = None,
    tp: int | None = None,
    ep: int | None = None,
    pp: int | None = None,
    etp: int | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    dtype: DtypeName | torch.dtype | None = None,
    lossy: bool | None = None,
    max_error: float | None = None,
    peft_version: str | None = None,
    transformers_version: TransformersVersion | None = None,
    model_class: ModelClass | None = None,
    layer_keys: LayerKeys | None = None,
    bridge_version: str | None = None,
    art_version: str | None = None,
    vllm_version: str | None = None,
    merge_rest: str | os.PathLike[str] | None = None,
    rounding: Rounding | None = None,
    model: ModelLike | None = None,
    exclude: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    orientation: Orientation | None = None,
    packing: ExpertPacking | None = None,
    row_order: RowOrder | None = None,
    source_alpha: float | None = None,
    source_tp: int | None = None,
    source_etp: int | None = None,
    expert_fc2: ExpertFc2 | None = None,
    layer_numbering: LayerNumbering | None = None,
    allow: Sequence[Allowance] | None = None,
) -> Conversion:
    """Write an adapter in another format. The result is whole or absent, and the source is never changed.

    Args:
        source: A folder, a weights file in one, a hub id, a PeftModel or an open adapter.
        destination: The folder to write. With none, the result has the `tensors`, which share no memory with the
            source.
        to: The format to write.
        force: Replace the destination, if it is an adapter or a model.
        progress: Called with the bytes done and the bytes in all.
        tp: The tensor parallel size, for a Megatron format.
        ep: The expert parallel size, likewise.
        pp: The pipeline parallel size, likewise.
        etp: The expert tensor parallel size, likewise.
        rank: Pad to this rank or, with `lossy`, lower it.
        alpha: Write this alpha, and fold the change of scale into B.
        dtype: Cast to this. By default, each module keeps its own.
        lossy: Allow a `rank` that is too low to be exact, and a `merge_rest` whose rounding drowns the update.
        max_error: With `lossy`: take the least rank at which no module's relative error is larger than this.
        peft_version: For "peft": write the orientation that this release reads, such as "0.18.1".
        transformers_version: For "peft": 4 writes a module for each expert, on models that had them, and 5 fuses
            them. By default they stay as PEFT saved them, if the installed transformers loads that.
        model_class: For "peft": whether PEFT is to wrap the "multimodal" class, the "text" one, or AutoModel's, which
            is "headless". By default, the one that it wrapped in training, or else the one in the model's config.
        layer_keys: For "megatron-bridge" and "verl": whether one key has all layers. By default, if they are all alike.
        bridge_version: For those two: the release of Bridge that is to load it, such as "0.8.0". By default the
            installed one, or else the newest that is tested. For "verl", the one that verl has.
        art_version: For "art": likewise, such as "0.5.23".
        vllm_version: For "vllm": likewise, such as "0.25.1".
        merge_rest: For a server or a trainer: write a base into this folder, with all that it cannot apply merged into
            that. The result is then the other modules, as an adapter of that base.
        rounding: For `merge_rest`, as for `merge`.
        model, exclude, include, orientation, packing, row_order, source_alpha, source_tp, source_etp, expert_fc2,
        layer_numbering, allow:
            As for `open_adapter`.

    Raises:
        LoraBridgeError: If the result would be wrong, with the cause and a way out.

    >>> done = lora_bridge.convert("adapter", "shards", to="megatron", tp=2, ep=2)
    >>> done.kept
    'bit-exact'
    >>> print(lora_bridge.convert("shards", "served", to="vllm").next_step)
    vllm serve .../base --enable-lora --max-lora-rank 8 --lora-modules adapter=.../served
    """
    reading, writing = ReadOptions.pick(locals()), WriteOptions.pick(locals())
    require_taken(to, writing)
    server, consumer = FORMATS[to].server, FORMATS[to].consumer(writing)
    merging = MergeOptions.pick({"rounding": rounding, "lossy": lossy})
    if merge_rest and not (consumer and destination):
        raise LoraBridgeError(f"{option('merge_rest')} needs a server's or a trainer's format, and a destination")
    if rounding and not merge_rest:
        raise LoraBridgeError(f"{option('rounding')} has no meaning without {option('merge_rest')}")
    if destination is None:
        return convert_in_memory(open_one(source, reading), to, writing, views=False)
    path, new_base = local_path(destination), local_path(merge_rest) if merge_rest else None
    opened = open_one(source, reading)
    adapter = simplified_for(opened, to, writing)
    adapter, rest = split(adapter, consumer, new_base) if consumer and new_base else (adapter, None)
    if FORMATS[to].needs_router_biases(writing):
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
    warn(done.notes[len(opened.notes) :])
    next_step = plan.next_step(os.path.abspath(path)) if plan.next_step else None
    if server and next_step:
        next_step += _tokenizer_flags(server, os.path.abspath(path), side_files(opened))
    return replace(done, path=path, next_step=next_step)


def _write(
    adapter: Adapter, to: FormatName, options: WriteOptions, stage: Stage, path: Path, progress: Progress | None
) -> tuple[Plan, Conversion]:
    try:
        plan, fidelity = _save(compact(adapter, trust_sample=True), to, options, stage, progress)
    except SampleMisled:
        stage.clear()
        plan, fidelity = _save(compact(adapter), to, options, stage, progress)
    for name, file in side_files(adapter).items():
        stage.create(name, read_bounded(file, limits.DOCUMENT_BYTES))
    if plan.next_step and plan.next_step_file:
        stage.create(plan.next_step_file, f"{plan.next_step(os.path.abspath(path))}\n".encode())
    for extra in files_of(plan.adapter):
        shutil.copyfile(extra.path, stage.create(extra.name))
    return plan, _summarise(adapter, plan, fidelity, to)  # it may read the source, and so may still fail


def _with_merge(done: Conversion, served: Adapter, job: MergeJob, base: Path, options: MergeOptions) -> Conversion:
    """What stays an adapter is exact, and so counts towards the update that the noise is held against."""
    merged, exact = job.summary(base, job.plan.costs), RoundingCost(squared_norm(served), 0, 0)
    if options.must_keep_update:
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


def _tokenizer_flags(server: Server, folder: str, own_files: Collection[str]) -> str:
    """Or the server would use the base's."""
    if has_tokenizer(own_files):
        return f" {server.tokenizer_flag} {shell.quote(folder)}"
    return f" --chat-template {shell.quote(f'{folder}/{CHAT_TEMPLATE}')}" if CHAT_TEMPLATE in own_files else ""


def convert_in_memory(adapter: Adapter, to: FormatName, options: WriteOptions, views: bool) -> Conversion:
    """Convert to a state dict. With `views`, a tensor is a view of the source's wherever it can be."""
    simple = simplified_for(adapter, to, options)
    try:
        plan, fidelity = _plan(compact(simple, trust_sample=True), to, options), Fidelity()
        tensors = plan.state_dict(fidelity, views)
    except SampleMisled:
        plan, fidelity = _plan(compact(simple), to, options), Fidelity()
        tensors = plan.state_dict(fidelity, views)
    refuse_extras(files_of(plan.adapter), "a state dict")
    done = _summarise(simple, plan, fidelity, to)
    warn(done.notes[len(adapter.notes) :])
    config = plan.config | {marker.KEY: plan.marker} if plan.marks_config else plan.config
    return replace(done, tensors=tensors, config=config)


def require_taken(to: str, options: WriteOptions) -> None:
    """Raise unless this is a format, and it has a use for every option that is given."""
    if to not in FORMATS:
        raise LoraBridgeError(f"{to!r} is no format that can be written", f"Choose from {', '.join(FORMATS)}.")
    if options.max_error and (options.rank or not options.lossy):
        raise LoraBridgeError(f"{option('max_error')} needs {option('lossy', True)}, and no {option('rank')}")
    for keyword in options.given():
        if keyword not in (*COMMON_WRITE_OPTIONS, *FORMATS[to].write_options):
            takers = " or ".join(name for name, format in FORMATS.items() if keyword in format.write_options)
            raise LoraBridgeError(f"{option(keyword)} has no meaning for {option('to', to)}", f"It goes with {takers}.")


def simplified_for(adapter: Adapter, to: str, options: WriteOptions) -> Adapter:
    """The adapter with as few edits as this format needs. It raises if the base holds the adapter already."""
    require_unmerged(adapter)
    adapter = adapter if FORMATS[to].carries_mtp else without_mtp(adapter)
    if not FORMATS[to].carries_edits:
        return simplified(adapter)
    kinds = [*BASE_WEIGHTS]
    if options.rank or options.alpha or options.max_error:  # then the start that PEFT computes would be another
        kinds.append(ExtraKind.DECOMPOSING_INIT)
    if forbids_lora_bias(adapter):
        kinds.append(ExtraKind.LORA_BIAS)
    return simplified(adapter, kinds, 0)


def _save(
    adapter: Adapter, to: FormatName, options: WriteOptions, stage: Stage, progress: Progress | None
) -> tuple[Plan, Fidelity]:
    plan, fidelity = _plan(adapter, to, options), Fidelity()
    plan.save(stage, fidelity, progress)
    return plan, fidelity


def _plan(adapter: Adapter, to: FormatName, options: WriteOptions) -> Plan:
    return replace(_plan_at_least_rank(adapter, to, options), seeds_spare_rank=FORMATS[to].for_training)


def _plan_at_least_rank(adapter: Adapter, to: FormatName, options: WriteOptions) -> Plan:
    try:
        plan = FORMATS[to].plan(adapter, options)
    except LoraBridgeError as error:
        *others, last = error.findings
        consumer = FORMATS[to].consumer(options)
        if not (consumer and last.kind is FindingKind.UNSUPPORTED and can_split(adapter, consumer)):
            raise
        advice = f"To lose nothing, pass {option('merge_rest', 'FOLDER')}: it merges just these into a new base."
        raise LoraBridgeError([*others, replace(last, advice=(*last.advice, advice))]) from None
    if not options.max_error:
        return plan
    for rank in range(least_rank(plan, options.max_error), max(slot.rank for slot in plan.outputs)):
        with suppress(LoraBridgeError):  # a format may need a multiple of its parallel size
            lower = FORMATS[to].plan(adapter, replace(options, rank=rank))
            if least_rank(lower, options.max_error) <= rank:  # it may group the modules in another way
                return replace(lower, notes=[*lower.notes, f"rank {rank} is the least that meets the bound"])
    return replace(plan, notes=[*plan.notes, "no lower rank meets the bound"])


def _summarise(source: Adapter, plan: Plan, fidelity: Fidelity, to: FormatName) -> Conversion:
    notes = [*plan.adapter.notes, *plan.notes, *(training_notes(plan) if FORMATS[to].for_training else ())]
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
