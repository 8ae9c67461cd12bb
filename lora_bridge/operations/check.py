"""Checking an adapter: its shapes against the model, its values through a round trip, and its fate in a consumer."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Unpack

from ..adapter import Adapter, load_updates, report_extras
from ..base import dtypes, shell
from ..base.errors import Finding, Findings, LoraBridgeError, explain_os_errors, warn
from ..compact import compact, untrained_note
from ..formats.detect import Source, open_adapter
from ..formats.fit import Ledger
from ..formats.options import Hints, flag, subset
from ..formats.peft.read import read_peft
from ..formats.reading import Reading
from ..formats.targets import TARGETS
from ..formats.verdict import OUTCOMES
from ..spec import Site
from ..storage.tasks import Progress
from ..storage.tensors import MemoryTensors
from .diff import compare
from .repeats import Repeats

CONSUMERS = tuple(name for name, target in TARGETS.items() if target.judge)


@dataclass(frozen=True)
class Report:
    """What `check` found. It is true if all is well."""

    ok: bool
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    round_trip_error: float | None = None  # None if the values were not checked
    verdict: str | None = None  # of the consumer: "applied", "refused", "dropped", "misread", or "invalid"
    command: str | None = None  # that writes an adapter which the consumer applies

    def __bool__(self) -> bool:
        return self.ok


def check(
    adapter: Source,
    *,
    consumer: str | None = None,
    shapes_only: bool = False,
    progress: Progress | None = None,
    **hints: Unpack[Hints],
) -> Report:
    """Report everything that is wrong at once. A bad adapter gives a report, not an exception."""
    if consumer is not None and consumer not in CONSUMERS:
        raise LoraBridgeError(f"{consumer!r} is no consumer that can be judged", f"Choose from {', '.join(CONSUMERS)}.")
    judge = TARGETS[consumer].judge if consumer else None
    try:
        opened = open_adapter(adapter, **hints)
        # A consumer gets the file as it stands, with nothing left out.
        others = subset(hints, hints.keys() - {"exclude"})
        whole = open_adapter(adapter, **others) if judge and hints.get("exclude") else opened
        verdict = judge(whole) if judge else None
    except LoraBridgeError as error:
        fates = {TARGETS[consumer].on_invalid.get(finding.kind) for finding in error.findings} if consumer else set()
        outcome = "invalid" if None in fates else next((outcome for outcome in OUTCOMES if outcome in fates), None)
        return Report(False, error.findings, verdict=outcome)
    findings, notes = (verdict.findings, verdict.notes) if verdict else (Findings(), [])
    if verdict and consumer in ("vllm", "sglang"):
        verdict.add_if_not_utf8(whole)
    if not verdict:
        report_extras(opened, "any format but peft", findings)
    worst = None if shapes_only else _check_values(opened, findings, notes, progress)
    warn(notes)
    report = Report(not findings.all(), findings.all(), (*opened.notes, *notes), worst)
    if not (verdict and consumer):
        return report
    mendable = (
        verdict.outcome != "applied"
        and verdict.mendable
        and (consumer == "peft" or all(e.exclude for e in opened.extras))
    )
    excludes = verdict.excludes | {extra.exclude for extra in opened.extras if extra.exclude and consumer != "peft"}
    return replace(
        report, verdict=verdict.outcome, command=_mend(opened, consumer, hints, excludes) if mendable else None
    )


@explain_os_errors
def _round_trip(adapter: Adapter, site: Site, repeats: Repeats) -> tuple[float, list[str]]:
    """One block to Megatron's form, from there to PEFT's, and back to updates. Also names its untrained modules."""
    updates = load_updates(site, adapter.blocks[site])
    loaded = [replace(piece, load=u.lora.of) for piece, u in zip(adapter.blocks[site], updates, strict=True)]
    # Writers and readers go through all of a spec's sites, which for each block in turn would take quadratic time.
    spec = replace(adapter.spec, sites=tuple(adapter.spec.by_path[site.path]))
    current = replace(adapter, spec=spec, blocks={site: loaded}, extras=(), notes=())
    untrained = [piece.name for piece, update in zip(loaded, updates, strict=True) if not update.lora.b.any()]
    for piece, update in zip(loaded, updates, strict=True):
        repeats.add(site, piece, update.lora)
    for to in ("megatron", "peft"):
        plan = TARGETS[to].plan(compact(current), {})
        tensors = MemoryTensors(plan.state_dict(Ledger(), views=True))
        current = read_peft(Reading(spec, {}), tensors, plan.config, plan.marker)
    errors = [module.error for module in compare(site, updates, load_updates(site, current.blocks[site]))]
    return max(errors), untrained


def _check_values(adapter: Adapter, findings: Findings, notes: list[str], progress: Progress | None) -> float:
    worst, untrained, repeats = 0.0, list[str](), Repeats()
    for index, (site, pieces) in enumerate(adapter.blocks.items()):
        try:
            error, zeros = _round_trip(adapter, site, repeats)
        except LoraBridgeError as refusal:
            findings.absorb(" ".join(refusal.findings[0].advice), refusal)
            continue
        worst = max(worst, error)
        untrained += zeros
        if error > 2 * max(dtypes.EPSILON[piece.dtype] for piece in pieces) + 1e-6:
            findings.add("round trip", f"{pieces[0].name} comes back {error:.2g} off", "This is a fault of ours.")
        if progress:
            progress(index + 1, len(adapter.blocks))
    for extra in adapter.extras:
        try:
            if extra.load:
                explain_os_errors(extra.load)()
        except LoraBridgeError as refusal:
            findings.absorb("extra", refusal)
    if untrained:
        notes.append(untrained_note(untrained))
    notes += repeats.notes()
    return worst


def _mend(adapter: Adapter, consumer: str, hints: Mapping[str, Any], excludes: Iterable[str]) -> str | None:
    if adapter.path is None:
        return None
    source = os.path.abspath(adapter.named or adapter.path)
    words = ["lora-bridge", "convert", source, f"{os.path.abspath(adapter.path)}-{consumer}", "--to", consumer]
    for keyword, value in hints.items():
        if keyword != "exclude" and isinstance(value, str | int | float | os.PathLike):
            words += [flag(keyword), str(value)]
    given = hints.get("exclude") or ()
    for pattern in (*([given] if isinstance(given, str) else given), *sorted(excludes)):
        words += ["--exclude", pattern]
    return shell.join(words)
