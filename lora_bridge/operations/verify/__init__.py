"""Proving, by its log-probabilities, that a running server applies an adapter."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

from ...adapter.adapter import Adapter, without_mtp
from ...common.errors import Finding, ServerError
from ...common.messages import listing, operation, option, percent
from ...conversion.options import ReadOptions, pick
from ...conversion.public import public
from ...servers.bases import require_same_base
from ...servers.connection import DEFAULT_TIMEOUT, Connection
from ...servers.server import DEFAULT_NAME, require_name
from ...servers.versions import VERSION_PLACEHOLDER, filled_in, step_of, version_in
from ...sources.opening import AdapterLike, once_for_all_ranks, open_one
from ...tools.table import connect
from ..display import Shown
from .examination import Examination, cause_in_files
from .judgement import Outcome
from .reference import PeftReference, from_trainer, prompts_for
from .scores import Scorer


@dataclass(frozen=True)
class Verification(Shown):
    """What `verify` found. It is true if all is well. A gap is between log-probabilities of the same tokens.

    Attributes:
        ok: There are no findings.
        verdict: "applied", "dropped", "different" or "cannot tell".
        version: What the server has under the name: a version that was pushed, or any other folder.
        tokens: How many were compared.
        effect: The mean gap between the server with the adapter and without.
        noise: The mean gap where there should be none: of the server to itself, or of its base to the reference's.
        tolerance: The largest mean gap that counts as noise. Adapters that are closer than this cannot be told apart.
        gap: The mean gap to the reference. This and the next four are None if there is nothing to measure them by.
        largest_gap: The largest one.
        k3: The K3 estimate of KL divergence from the reference.
        bare_largest_gap: As `largest_gap`, with no adapter on either side.
        bare_k3: As `k3`, likewise.
        applied: The kinds of module that had an effect when they were loaded alone.
        dropped: Those that had none, or the layers and experts in which they had none.
        findings: Why it is not ok.
        notes: What else is worth saying.
    """

    ok: bool
    verdict: Outcome
    version: str
    tokens: int
    effect: float
    noise: float
    tolerance: float
    gap: float | None
    largest_gap: float | None
    k3: float | None
    bare_largest_gap: float | None
    bare_k3: float | None
    applied: tuple[str, ...]
    dropped: tuple[str, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def summary(self) -> Iterator[str]:
        """The figures beside their noise, the verdict, and what it does not show."""
        yield f"the server has {self.version}"
        yield f"effect on {self.tokens:,} log-probabilities: {self.effect:.2g}, beside noise of {self.noise:.2g}"
        if self.k3 is not None:
            yield f"against the reference: K3 {self.k3:.2g}, largest gap {self.largest_gap:.2g}"
        if self.bare_k3 is not None:
            yield f"with no adapter on either side: K3 {self.bare_k3:.2g}, largest gap {self.bare_largest_gap:.2g}"
        yield from (f"  applied: {kind}" for kind in self.applied)
        yield from (f"  dropped: {kind}" for kind in self.dropped)
        yield f"verdict: {self.verdict}"
        if self.verdict == "applied":
            margin = f"{self.tolerance:.2g}, or {percent(self.tolerance / self.effect)} of its effect"
            yield f"The test cannot tell it from an adapter that is within {margin}."


@public
def verify(
    adapter: AdapterLike,
    url: str,
    *,
    name: str = DEFAULT_NAME,
    against: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    through: str | os.PathLike[str] | None = None,
    same_base: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    **options: Unpack[ReadOptions],
) -> Verification:
    """Say whether a running vLLM or SGLang server applies this adapter, by the log-probabilities of a few prompts.

    The server loads, under temporary names, a fresh copy to compare with, and then its parts alone. With `against`,
    it does that only if `through` is given, or to find the cause of a difference.

    Args:
        adapter: What the server should have, as for `push`.
        url: The server.
        name: What requests call the adapter. "{step}" stands for its step, as in `push`.
        against: "peft" runs the base and the adapter here. Or the trainer's `input_ids`, `logprobs` and
            `base_logprobs`, as a JSON file or a dict.
        through, same_base, timeout: As for `push`.
        **options: Those of `ReadOptions`.

    Raises:
        LoraBridgeError: If the test cannot be run. One that fails gives a result.

    >>> done = lora_bridge.push("adapter", "http://localhost:8000", through="shared")
    >>> lora_bridge.verify("adapter", "http://localhost:8000", against="peft").verdict
    'applied'
    """
    reading, connection = pick(ReadOptions, options), Connection(url, timeout)
    require_name(name)
    opened = without_mtp(open_one(adapter, reading))
    return once_for_all_ranks([adapter], partial(verify_open, opened, connection, name, against, through, same_base))


def verify_open(
    opened: Adapter,
    connection: Connection,
    name: str,
    against: str | os.PathLike[str] | Mapping[str, Any] | None,
    through: str | os.PathLike[str] | None,
    same_base: bool,
) -> Verification:
    """As `verify`, for an adapter that is open and has no MTP layers."""
    name = filled_in(name, step_of(opened), VERSION_PLACEHOLDER)
    reference = None if against is None or against == "peft" else from_trainer(against, opened.spec)
    server = connect(connection)
    notes, adapters = require_same_base(server, opened, same_base), server.adapters()
    if name not in adapters:
        others = f"It has {listing(adapters)}: pass {option('name')}. Or load" if adapters else "Load"
        raise ServerError(f"{server} has no adapter called {name}", f"{others} it with {operation('push')}.")
    if through is not None:
        server.require_takes(opened)
    prompts = reference.prompts if reference else prompts_for(opened.spec, server.context)
    scorer = Scorer(server, prompts, reference.adapted if reference else None)
    cache_gap = scorer.cache_gap(name)  # first, since other requests may replace what is cached
    served = scorer.baseline(name)
    peft = PeftReference(opened, prompts) if against == "peft" else None  # late, as the server may refuse at once
    reference = peft.with_adapter(opened) if peft else reference
    folder, examination = adapters[name], Examination(opened, scorer, served, through)
    found, copies = examination.judge(folder, reference)
    causes = [cause_in_files(opened, folder), *examination.read_back(folder), examination.stale_cache(cache_gap, found)]
    if peft and copies and found.outcome == "different" and not any(causes):
        causes.append(examination.misapplied_place(peft, copies, found))
    found = replace(found, findings=[*filter(None, causes), *found.findings])
    gap, bare = found.gap, found.bare_gap
    return Verification(
        ok=not found.findings,
        verdict=found.outcome,
        version=version_in(folder),
        tokens=len(served.adapted),
        effect=found.effect,
        noise=found.noise,
        tolerance=found.tolerance,
        gap=gap.mean if gap else None,
        largest_gap=gap.largest if gap else None,
        k3=gap.k3 if gap else None,
        bare_largest_gap=bare.largest if bare else None,
        bare_k3=bare.k3 if bare else None,
        applied=tuple(copies.applied if copies else ()),
        dropped=tuple(copies.dropped if copies else ()),
        findings=tuple(found.findings),
        notes=(*opened.notes, *notes, *server.notes),
    )
