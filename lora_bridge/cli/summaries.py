"""Each result as lines of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import Conversion, Difference, Merge, Report, Verification
from ..common.text import percent
from .terminal import runs, size

_MODULES_SHOWN = 10


def of_adapter(facts: Mapping[str, Any]) -> Iterator[str]:
    """What `inspect` prints, from `Adapter.describe`."""
    yield f"{facts['format']} adapter for {facts['family']}, {facts['parameters']:,} parameters"
    for question, answer in facts["layout"].items():
        yield f"{question}: {answer['value']} ({answer['evidence']})"
    width = max(len(module["name"]) for module in facts["modules"])
    for module in facts["modules"]:
        columns = [
            f"{module['name']:{width}}",
            f"rank {module['rank']}",
            f"scale {module['scale']:.4g}",
            module["dtype"],
        ]
        if module["layers"]:
            columns.append(f"layers {runs(module['layers'])}")
        if module["experts"]:
            columns.append(f"{module['experts']} experts")
        yield "  " + "  ".join(columns)
    one_of_each_kind = {other["kind"]: other["name"] for other in facts["other"]}
    for kind, name in one_of_each_kind.items():
        yield f"also {kind}: {name}"


def of_spectra(spectra: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """A row for each kind of module, and a column for each power of two and for the highest rank."""
    highest, width = max(len(own["kept"]) for own in spectra), max(len(own["name"]) for own in spectra)
    ranks = sorted({highest, *(2**power for power in range(highest.bit_length()))})
    yield "share of the update's norm that each rank keeps:"
    yield f"  {'':{width}}" + "".join(f"{rank:8}" for rank in ranks)
    for own in spectra:
        yield f"  {own['name']:{width}}" + "".join(f"{own['kept'][:rank][-1]:8.1%}" for rank in ranks)


def of_report(report: Report, consumer: str | None) -> Iterator[str]:
    """What follows its findings."""
    error = report.round_trip_error
    if report.ok and error is None:
        yield "ok: the shapes fit the model"
    elif report.ok:
        yield f"ok: the shapes fit the model, and the round trip is {f'off by {error:.2g}' if error else 'exact'}"
    if report.verdict:
        yield f"verdict for {consumer}: {report.verdict}"
    if report.command:
        yield "to mend it:"
        yield f"  {report.command}"


def of_conversion(done: Conversion, seconds: float) -> Iterator[str]:
    """What was written, what was kept, and what to do next."""
    yield f"wrote {done.path} ({done.format}): {done.tensor_count:,} tensors, {size(done.nbytes)}, {seconds:.1f} s"
    details: list[str] = [*done.changes]
    if done.error:
        details.append(f"largest relative error {done.error:.2g}")
    if done.left_out:
        details.append(f"{percent(done.left_out)} of the update's norm left out")
    yield f"kept: {done.kept} ({', '.join(details)})" if details else f"kept: {done.kept}"
    if done.next_step:
        yield "next:"
        yield from done.next_step.split("\n")  # not indented, since some are Python


def of_difference(difference: Difference) -> Iterator[str]:
    """The verdict, and the worst modules."""
    verdict = "same update in all" if difference.same else f"different in {len(difference.modules)} of"
    figures = f"largest relative error {difference.error:.2g}, tolerance {difference.tolerance:.2g}"
    yield f"{verdict} {difference.compared} modules: {figures}"
    for module in difference.modules[:_MODULES_SHOWN]:
        detail = f"only in the {module.only_in}" if module.only_in else f"{module.error:.2g}"
        expert = "" if module.expert is None else f" (expert {module.expert})"
        yield f"  {module.module}: {detail}{expert}"
    if len(difference.modules) > _MODULES_SHOWN:
        yield "  ... --json lists them all"


def of_merge(done: Merge) -> Iterator[str]:
    """What was written, and what rounding cost."""
    yield f"wrote {done.path}: {done.merged:,} tensors merged, {done.copied:,} copied"
    worst = "".join(f" (at worst {share:.1%}, in {kind})" for kind, share in list(done.shares_kept.items())[:1])
    yield f"kept: {done.share_kept:.1%} of the update{worst}"
    yield f"rounding noise: {done.lost:.2g} times the update's norm"


def of_verification(found: Verification) -> Iterator[str]:
    """The figures beside their noise, the verdict, and what it does not show."""
    yield f"the server has {found.version}"
    yield f"effect on {found.tokens:,} log-probabilities: {found.effect:.2g}, beside noise of {found.noise:.2g}"
    if found.k3 is not None:
        yield f"against the reference: K3 {found.k3:.2g}, largest gap {found.largest_gap:.2g}"
    if found.bare_k3 is not None:
        yield f"       the bare model: K3 {found.bare_k3:.2g}, largest gap {found.bare_largest_gap:.2g}"
    yield from (f"  applied: {kind}" for kind in found.applied)
    yield from (f"  dropped: {kind}" for kind in found.dropped)
    yield f"verdict: {found.verdict}"
    if found.verdict == "applied":
        share = percent(found.tolerance / found.effect)
        yield f"The test cannot tell it from an adapter that is within {found.tolerance:.2g}, or {share} of its effect."
