"""Checking an adapter: its shapes against the model, its values through a round trip, and its fate in a consumer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..adapter import Adapter, ExtraTensor
from ..adapter.adapter import ExpertPacking, LayerNumbering, Orientation, RowOrder
from ..adapter.edits import files_of
from ..adapter.extras import BASE_WEIGHTS, is_under_a_pair, report_extras
from ..adapter.mtp import without_mtp
from ..common import shell
from ..common.spelling import flag, option
from ..common.text import listing
from ..conversion.exclusions import Exclusions
from ..conversion.options import ExpertFc2, ModelLike, ReadOptions, WriteOptions
from ..conversion.verdict import Outcome, Verdict, worst
from ..errors import Allowance, Finding, FindingKind, Findings, LoraBridgeError, explain_os_errors, warn
from ..formats.opening import AdapterLike, open_one
from ..formats.table import FORMATS, ConsumerName, consumers
from ..storage.tasks import Progress
from ..weights.fingerprint import require_unmerged
from ..weights.simplifying import base_at_hand, simplified, without_edits
from .before_training import serving_notes
from .round_trip import check_values


@dataclass(frozen=True)
class Report:
    """What `check` found. It is true if all is well.

    Attributes:
        ok: There are no findings.
        findings: Everything that is wrong.
        notes: What else is worth saying.
        round_trip_error: The largest relative error of a module. None if the values were not checked.
        verdict: What the consumer does with the adapter, or "invalid" for one that cannot be found or read.
        command: One that writes an adapter which the consumer applies.
    """

    ok: bool
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    round_trip_error: float | None = None
    verdict: Outcome | Literal["invalid"] | None = None
    command: str | None = None

    def __bool__(self) -> bool:
        return self.ok


def check(
    adapter: AdapterLike,
    *,
    consumer: ConsumerName | None = None,
    shapes_only: bool = False,
    progress: Progress | None = None,
    bridge_version: str | None = None,
    art_version: str | None = None,
    vllm_version: str | None = None,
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
) -> Report:
    """Report everything that is wrong with an adapter at once. A bad one gives a report, not an exception.

    Args:
        adapter: A folder, a weights file in one, a hub id, a PeftModel or an open adapter.
        consumer: Say what this one will do with the whole adapter as it stands, whatever `exclude` says.
        shapes_only: Read headers, and no values.
        progress: Called with the sites done and the sites in all.
        bridge_version, art_version, vllm_version: The consumer's release, as for `convert`.
        model, exclude, include, orientation, packing, row_order, source_alpha, source_tp, source_etp, expert_fc2,
        layer_numbering, allow:
            As for `open_adapter`.

    >>> lora_bridge.check("adapter").ok
    True
    >>> report = lora_bridge.check("adapter", consumer="vllm")
    >>> report.verdict, report.command
    ('refused', 'lora-bridge convert .../adapter .../adapter-vllm --to vllm')
    """
    keywords = locals()
    if consumer is not None and consumer not in consumers():
        raise LoraBridgeError(f"{consumer!r} is no consumer that we know", f"Choose from {', '.join(consumers())}.")
    release = WriteOptions.pick(keywords)
    _require_taken_by(consumer, release)
    predict, verdict = FORMATS[consumer].predict if consumer else None, None
    try:
        options = ReadOptions.pick(keywords)
        opened = open_one(adapter, options)
        if predict:
            is_part = options.exclude or options.include
            whole = open_one(adapter, replace(options, exclude=None, include=None)) if is_part else opened
            whole = whole if consumer and FORMATS[consumer].carries_mtp else without_mtp(whole)
            verdict = predict(replace(whole, extras=[extra for extra in whole.extras if not extra.file]), release)
            _add_unread(verdict, whole, is_server=bool(consumer and FORMATS[consumer].server))
        if not shapes_only:
            explain_os_errors(require_unmerged)(opened)
    except LoraBridgeError as error:
        return Report(False, error.findings, verdict=_verdict_on_invalid(consumer, error) if consumer else None)
    findings, notes = (verdict.findings, verdict.notes) if verdict else (Findings(), [])
    if consumer and FORMATS[consumer].for_training:
        notes += serving_notes(opened.spec, ((site, piece.layout) for site, piece in opened.each_piece()))
    if verdict is None:
        report_extras(
            (extra for extra in opened.extras if not extra.is_linear), "a merge, or any format but peft,", findings
        )
        if kinds := dict.fromkeys(extra.kind.value for extra in opened.extras if extra.is_linear):
            notes.append(f"peft and a merge keep {listing(kinds)}, but other formats may not")
    round_trip_error = None if shapes_only else check_values(opened, findings, notes, progress)
    warn(notes)
    report = Report(not findings.all(), findings.all(), (*opened.notes, *notes), round_trip_error)
    if verdict and consumer:
        command = _mending_command(opened, consumer, options, release, verdict)
        return replace(report, verdict=verdict.outcome, command=command)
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
    for keyword in release.given():
        takers = [name for name, format in FORMATS.items() if keyword in format.write_options]
        if consumer not in takers:
            raise LoraBridgeError(f"{option(keyword)} has no meaning without {option('consumer', takers[0])}")


def _verdict_on_invalid(consumer: str, error: LoraBridgeError) -> Outcome | Literal["invalid"]:
    known: dict[FindingKind, Outcome] = {FindingKind.REFUSED: "refused", FindingKind.RELEASE: "unproved"}
    known |= FORMATS[consumer].on_invalid
    if any(finding.kind not in known for finding in error.findings):
        return "invalid"
    return worst(known[finding.kind] for finding in error.findings)


def _mending_command(
    adapter: Adapter, consumer: str, options: ReadOptions, release: WriteOptions, verdict: Verdict
) -> str | None:
    given = adapter.origin.given
    if verdict.outcome == "applied" or not verdict.mendable or not given:
        return None
    taker, in_the_way = FORMATS[consumer].consumer(release), []
    if not FORMATS[consumer].carries_edits:
        simple = simplified(adapter) if adapter.extras else adapter  # a conversion mends that much by itself
        in_the_way = [extra.exclude for extra in (taker.unheld(simple) if taker else simple.extras)]
    if None in in_the_way or (FORMATS[consumer].carries_edits and files_of(adapter)):
        return None
    destination = f"{os.path.abspath(given if given.is_dir() else given.parent)}-{consumer}"
    words = ["lora-bridge", "convert", os.path.abspath(given), destination, flag("to"), consumer]
    for keyword, value in (replace(options, exclude=None).given() | release.given()).items():
        if isinstance(value, str | int | float | os.PathLike):
            words += [flag(keyword), str(value)]
    for pattern in (*Exclusions(options.exclude).patterns, *sorted(verdict.excludes.union(filter(None, in_the_way)))):
        words += [flag("exclude"), pattern]
    for keyword, listed in (("include", options.include), ("allow", options.allow)):
        words += [word for value in listed or () for word in (flag(keyword), value)]
    return shell.join(words)
