"""Checking an adapter: its shapes against the model, its values through a round trip, and its fate in a consumer."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Unpack

from ..adapter.adapter import Adapter, files_of, without_mtp
from ..adapter.compact import compact, untrained_note
from ..adapter.extras import BASE_WEIGHTS, ExtraTensor, is_under_a_pair, report_extras
from ..adapter.piece import Piece, load_updates
from ..algebra.lora import TorchLora, Update
from ..architectures.site import Site
from ..common import dtypes
from ..common.arrays import bytes_of, contiguous
from ..common.errors import Finding, FindingKind, Findings, LoraBridgeError, UsageError, explain_os_errors
from ..common.lazy import torch
from ..common.messages import flag, listing, option, shell_line
from ..conversion import marker
from ..conversion.base_model import BaseModel
from ..conversion.options import ReadOptions, ReleaseOptions, WriteOptions, pick, without
from ..conversion.plan import Plan
from ..conversion.public import public
from ..conversion.reading import Reading
from ..conversion.slots import Fidelity, at_one_rank, slots_of
from ..conversion.verdict import Outcome, Verdict, worst
from ..pairs.outputs import as_pairs, plain_config
from ..pairs.read import read_tensors
from ..sources.opening import AdapterLike, open_one
from ..storage.buckets import full_name_of
from ..storage.tasks import Progress
from ..storage.tensors import MemoryTensors
from ..tools.table import ConsumerName, consumers, formats
from ..weights.identity import require_unmerged
from ..weights.simplifying import base_at_hand, simplified, without_edits
from .before_training import serving_notes
from .diff import compare
from .display import Shown


@dataclass(frozen=True)
class Report(Shown):
    """What `check` found. It is true if all is well.

    Attributes:
        ok: There are no findings.
        findings: Everything that is wrong.
        notes: What else is worth saying.
        round_trip_error: The largest relative error of a module. None if the values were not checked.
        verdict: What the consumer does with the adapter, or "invalid" for one that cannot be found or read.
        command: One that writes an adapter which the consumer applies.
        consumer: The one that the verdict is for.
    """

    ok: bool
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    round_trip_error: float | None = None
    verdict: Outcome | Literal["invalid"] | None = None
    command: str | None = None
    consumer: ConsumerName | None = None

    def __bool__(self) -> bool:
        return self.ok

    def summary(self) -> Iterator[str]:
        """What follows its findings."""
        error = self.round_trip_error
        if self.ok and error is None:
            yield "ok: the shapes fit the model"
        elif self.ok:
            yield f"ok: the shapes fit the model, and the round trip is {f'off by {error:.2g}' if error else 'exact'}"
        if self.verdict:
            yield f"verdict for {self.consumer}: {self.verdict}"
        if self.command:
            yield "to fix it:"
            yield f"  {self.command}"


class CheckOptions(ReadOptions, ReleaseOptions):
    """For reading an adapter, and naming its consumer's release."""


@public
def check(
    adapter: AdapterLike,
    *,
    consumer: ConsumerName | None = None,
    shapes_only: bool = False,
    progress: Progress | None = None,
    **options: Unpack[CheckOptions],
) -> Report:
    """Report everything that is wrong with an adapter at once. A bad one gives a report, not an exception.

    Args:
        adapter: A folder, a weights file in one, a hub id, a PeftModel or an open adapter.
        consumer: Say what this one will do with the whole adapter as it stands, whatever `exclude` says.
        shapes_only: Read headers, and no values.
        progress: Called with the sites done and the sites in all.
        **options: Those of `CheckOptions`.

    >>> lora_bridge.check("adapter").ok
    True
    >>> report = lora_bridge.check("adapter", consumer="vllm")
    >>> report.verdict, report.command
    ('refused', 'lora-bridge convert .../adapter .../adapter-vllm --to vllm')
    """
    if consumer is not None and consumer not in consumers():
        raise UsageError(f"{consumer!r} is no consumer that we know", f"Choose from {', '.join(consumers())}.")
    release = pick(WriteOptions, options)
    _require_taken_by(consumer, release)
    predict, verdict = formats()[consumer].predict if consumer else None, None
    try:
        reading = pick(ReadOptions, options)
        opened = open_one(adapter, reading)
        if predict:
            is_part = reading.get("exclude") or reading.get("include")
            whole = open_one(adapter, without(reading, "exclude", "include")) if is_part else opened
            whole = whole if consumer and formats()[consumer].carries_mtp else without_mtp(whole)
            verdict = predict(replace(whole, extras=[extra for extra in whole.extras if not extra.file]), release)
            _add_unread(verdict, whole, is_server=bool(consumer and formats()[consumer].server))
        if not shapes_only:
            explain_os_errors(require_unmerged)(opened)
    except LoraBridgeError as error:
        outcome = _verdict_on_invalid(consumer, error) if consumer else None
        return Report(False, error.findings, verdict=outcome, consumer=consumer)
    findings, notes = (verdict.findings, verdict.notes) if verdict else (Findings(), [])
    if consumer and formats()[consumer].for_training:
        notes += serving_notes(opened.spec, ((site, piece.layout) for site, piece in opened.each_piece()))
    if verdict is None:
        report_extras(
            (extra for extra in opened.extras if not extra.is_linear), "a merge, or any format but peft,", findings
        )
        if kinds := dict.fromkeys(extra.kind.value for extra in opened.extras if extra.is_linear):
            notes.append(f"peft and a merge keep {listing(kinds)}, but other formats may not")
    round_trip_error = None if shapes_only else check_values(opened, findings, notes, progress)
    report = Report(not findings.all(), findings.all(), (*opened.notes, *notes), round_trip_error)
    if verdict and consumer:
        command = _mending_command(opened, consumer, reading, release, verdict)
        return replace(report, verdict=verdict.outcome, command=command, consumer=consumer)
    return report


def _add_unread(verdict: Verdict, adapter: Adapter, is_server: bool) -> None:
    """What the consumer passes over: files beside the adapter's, and in a server the base's weights under a pair.

    That is harmless only where the base has the same values.
    """
    unread = [extra for extra in adapter.extras if extra.file or (is_server and is_under_a_pair(extra))]
    has_tensors = any(isinstance(extra, ExtraTensor) for extra in unread)
    try:
        base = explain_os_errors(base_at_hand)(adapter, may_fetch=True) if has_tensors else None
        differing = explain_os_errors(without_edits)(adapter, base, BASE_WEIGHTS, 0).extras if base else adapter.extras
    except LoraBridgeError:
        base, differing = None, adapter.extras
    for extra in (extra for extra in unread if extra in differing):
        if extra.file:
            verdict.add("dropped", extra.name, f"it does not open {extra.file}")
        elif base:
            verdict.add("dropped", extra.name, "it uses the base's own weight, and that differs")
        else:
            reason = f"it uses the base's own weight. To compare the two, give {option('model')} the base's weights"
            verdict.add("unproved", extra.name, reason)


def _require_taken_by(consumer: str | None, release: WriteOptions) -> None:
    for keyword in release:
        takers = [name for name, format in formats().items() if keyword in format.write_options]
        if consumer not in takers:
            raise UsageError(f"{option(keyword)} has no meaning without {option('consumer', takers[0])}")


def _verdict_on_invalid(consumer: str, error: LoraBridgeError) -> Outcome | Literal["invalid"]:
    known: dict[FindingKind, Outcome] = {FindingKind.REFUSED: "refused", FindingKind.RELEASE: "unproved"}
    known |= formats()[consumer].on_invalid
    if any(finding.kind not in known for finding in error.findings):
        return "invalid"
    return worst(known[finding.kind] for finding in error.findings)


def _mending_command(
    adapter: Adapter, consumer: str, options: ReadOptions, release: WriteOptions, verdict: Verdict
) -> str | None:
    given = adapter.origin.given
    if verdict.outcome == "applied" or not verdict.mendable or not given:
        return None
    taker, in_the_way = formats()[consumer].consumer(release), []
    if not formats()[consumer].carries_edits:
        simple = simplified(adapter) if adapter.extras else adapter  # a conversion mends that much by itself
        in_the_way = [extra.exclude for extra in (taker.unheld(simple) if taker else simple.extras)]
    if None in in_the_way or (formats()[consumer].carries_edits and files_of(adapter)):
        return None
    destination = f"{full_name_of(given if given.is_dir() else given.parent)}-{consumer}"
    words = ["lora-bridge", "convert", full_name_of(given), destination, flag("to"), consumer]
    for keyword, value in {**options, **release}.items():
        if isinstance(value, str | int | float | os.PathLike):
            words += [flag(keyword), str(value)]
    for pattern in (*(options.get("exclude") or ()), *sorted(verdict.excludes.union(filter(None, in_the_way)))):
        words += [flag("exclude"), pattern]
    for keyword, listed in (("include", options.get("include")), ("allow", options.get("allow"))):
        words += [word for value in listed or () for word in (flag(keyword), value)]
    return shell_line(words)


def check_values(adapter: Adapter, findings: Findings, notes: list[str], progress: Progress | None) -> float:
    """Add to the findings and the notes. Returns the largest relative error of a module."""
    worst, untrained, repeats = 0.0, list[str](), Repeats()
    for done, (site, pieces) in enumerate(adapter.pieces.items(), 1):
        try:
            updates = explain_os_errors(load_updates)(site, pieces)
            error = _round_trip(adapter, site, updates)
        except LoraBridgeError as refusal:
            findings.absorb(refusal)
            continue
        for piece, update in zip(pieces, updates, strict=True):
            repeats.add(site, piece, update.lora)
            if not update.lora.b.any():
                untrained.append(piece.name)
        if error > 2 * dtypes.tolerance(piece.dtype for piece in pieces):
            problem = f"{pieces[0].name} comes back {error:.2g} off"
            findings.add(FindingKind.ROUND_TRIP, problem, "This is a fault of ours.")
        worst = max(worst, error)
        if progress:
            progress(done, len(adapter.pieces))
    for extra in (extra for extra in adapter.extras if isinstance(extra, ExtraTensor)):
        try:
            explain_os_errors(deque)(extra.bands(), maxlen=0)
        except LoraBridgeError as refusal:
            findings.absorb(refusal)
    if untrained:
        notes.append(untrained_note(untrained))
    notes += repeats.notes()
    return worst


def _round_trip(adapter: Adapter, site: Site, updates: Sequence[Update]) -> float:
    """To a pair for each expert, from there to PEFT's fused form, and back to updates."""
    loaded = [replace(piece, read=update.lora.of) for piece, update in zip(adapter.pieces[site], updates, strict=True)]
    # Writers and readers go through all of a spec's sites, which for each site in turn would take quadratic time.
    spec = replace(adapter.spec, sites=tuple(adapter.spec.siblings(site)))
    current, options = (
        Adapter(adapter.format, spec, {site: loaded}),
        ReadOptions(allow=["partial-load"]),
    )  # no PEFT loads it
    for planner in (_plan_plain_pairs, formats()["peft"].plan):
        plan = planner(compact(current), WriteOptions(transformers_version=5))
        tensors = MemoryTensors(plan.state_dict(Fidelity(), views=True))
        current = read_tensors(Reading(BaseModel(spec, None, {}), options), tensors, plan.config, plan.marker)
    return max(module.error for module in compare(site, updates, load_updates(site, current.pieces[site])))


def _plan_plain_pairs(adapter: Adapter, options: WriteOptions) -> Plan:
    """A pair for every module and expert, at one rank. It needs nothing but transformers' names and row orders."""
    slots, rank, alpha = at_one_rank(slots_of(adapter, lambda site: site.separate, options), options)
    outputs = {slot: as_pairs(slot, adapter.spec.names.name(slot.site, slot.leaf)) for slot in slots}
    config = plain_config(adapter, rank, alpha, [slot.leaf for slot in slots])
    return Plan(adapter, outputs, config, marker.make("peft", row_order="hf"))


class Repeats:
    """Sees each piece once, and keeps only digests."""

    def __init__(self) -> None:
        self._first: dict[bytes, str] = {}
        self._pairs: list[tuple[str, str]] = []

    def add(self, site: Site, piece: Piece, lora: TorchLora) -> None:
        """One adapter that all of a layer's experts share is no repeat."""
        whole = lora.expand(lora.experts)
        a, b = contiguous(whole.a), contiguous(whole.b)
        digests = {expert: _digest(a[expert], b[expert]) for expert in range(lora.experts) if b[expert].any()}
        is_shared = len(digests) == site.batch and len(set(digests.values())) == 1
        if is_shared or lora.experts == 1:
            named = [(piece.name, digest) for digest in set(digests.values())]
        else:
            named = [(f"expert {expert} of {piece.name}", digest) for expert, digest in digests.items()]
        for name, digest in named:
            if digest in self._first:
                self._pairs.append((self._first[digest], name))
            self._first.setdefault(digest, name)

    def notes(self) -> list[str]:
        """At most one."""
        more = f", and {len(self._pairs) - 1} more are repeats" if len(self._pairs) > 1 else ""
        return [
            f"{first} and {second} have identical factors{more}: was one rank's share copied over another's?"
            for first, second in self._pairs[:1]
        ]


def _digest(*factors: "torch.Tensor") -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for factor in factors:
        digest.update(bytes_of(factor))
    return digest.digest()
