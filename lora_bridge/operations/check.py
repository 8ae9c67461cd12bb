"""Checking an adapter: its shapes against the model, its values through a round trip, and its fate in a consumer."""

import os
from dataclasses import dataclass, replace
from typing import Literal, Unpack

from ..adapter import Adapter, ExtraTensor
from ..adapter.edits import files_of
from ..adapter.extras import BASE_WEIGHTS, is_under_a_pair, report_extras
from ..adapter.mtp import without_mtp
from ..common import shell
from ..common.spelling import flag, option
from ..common.text import listing
from ..conversion.options import ReadOptions, ReleaseOptions, WriteOptions, pick, without
from ..conversion.public import public
from ..conversion.verdict import Outcome, Verdict, worst
from ..errors import Finding, FindingKind, Findings, LoraBridgeError, explain_os_errors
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
        raise LoraBridgeError(f"{consumer!r} is no consumer that we know", f"Choose from {', '.join(consumers())}.")
    release = pick(WriteOptions, options)
    _require_taken_by(consumer, release)
    predict, verdict = FORMATS[consumer].predict if consumer else None, None
    try:
        reading = pick(ReadOptions, options)
        opened = open_one(adapter, reading)
        if predict:
            is_part = reading.get("exclude") or reading.get("include")
            whole = open_one(adapter, without(reading, "exclude", "include")) if is_part else opened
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
    report = Report(not findings.all(), findings.all(), (*opened.notes, *notes), round_trip_error)
    if verdict and consumer:
        command = _mending_command(opened, consumer, reading, release, verdict)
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
    for keyword in release:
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
    for keyword, value in {**options, **release}.items():
        if isinstance(value, str | int | float | os.PathLike):
            words += [flag(keyword), str(value)]
    for pattern in (*(options.get("exclude") or ()), *sorted(verdict.excludes.union(filter(None, in_the_way)))):
        words += [flag("exclude"), pattern]
    for keyword, listed in (("include", options.get("include")), ("allow", options.get("allow"))):
        words += [word for value in listed or () for word in (flag(keyword), value)]
    return shell.shell_line(words)
