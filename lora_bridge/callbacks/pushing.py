"""What the callbacks of all trainers share: when to push, sending in the background, and failing on every rank."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Unpack

from ..adapter.adapter import Adapter, without_mtp
from ..common.errors import Finding, LoraBridgeError, UsageError, explain_os_errors
from ..common.lazy import torch
from ..common.messages import option
from ..common.notes import log_notes, logging_once, skip_notes
from ..common.ranks import Ranks
from ..conversion.options import ReadOptions, WriteOptions, declarations, pick
from ..operations.delivery import Route
from ..operations.push import Push, PushOptions, require_complete, try_push
from ..operations.verify import Verification, verify_open
from ..operations.verify.reference import random_prompts
from ..servers.connection import DEFAULT_TIMEOUT
from ..storage.tasks import started

_PROMPTS, _PROMPT_LENGTH = 4, 16  # a length that sequence parallelism can cut


@dataclass(frozen=True)
class PushedStep:
    """How the push of one step ended.

    Attributes:
        step: The trainer's step.
        push: What `push` returned, unless it failed.
        verifications: One for each server, if they were asked for.
        findings: Why it failed, if it did.
    """

    step: int
    push: Push | None = None
    verifications: tuple[Verification, ...] = ()
    findings: tuple[Finding, ...] = ()

    @property
    def k3(self) -> float | None:
        """The largest K3 between a server and the trainer."""
        return max((found.k3 for found in self.verifications if found.k3 is not None), default=None)


class PushCallback(ABC):
    """A trainer's events call `_at_step`, `_at_save` and `_push_and_wait`, on every rank."""

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        name: str | None = None,
        every: int | Literal["save"] = 1,
        verify: bool = False,
        keep_training: bool = False,
        through: str | os.PathLike[str] | None = None,
        same_base: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Unpack[PushOptions],
    ) -> None:
        """The first and the last step are always pushed.

        Args:
            url, name, through, same_base, timeout: As for `push`.
            every: Push after every so many steps, or with "save" at each checkpoint.
            verify: Hold each server's log-probabilities against the trainer's own, and log their K3.
            keep_training: Only log a push that fails. By default it stops training.
            **options: Those of `PushOptions`.
        """
        if every != "save" and not (type(every) is int and every > 0):
            raise UsageError(f'{option("every")} must be a number of steps or "save", not {every!r}')
        if unknown := options.keys() - declarations(PushOptions).keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")
        self._route = Route.checked(url, name, through, same_base, timeout)
        self._reading, self._writing = pick(ReadOptions, options), pick(WriteOptions, options)
        self._every, self._verifies, self._keeps_training = every, verify, keep_training
        self.latest: PushedStep | None = None  # the last push that has ended, on every rank
        self._begun: int | None = None
        self._is_under_way = False
        self._sending: Future[PushedStep] | None = None  # on the first rank
        self._said: set[str] = set()

    @abstractmethod
    def _copy(self, context: Any, ranks: Ranks) -> Callable[[], Adapter] | None:
        """Copy the weights to the first rank. There, what is returned opens the copy, on another thread."""

    @abstractmethod
    def _vocabulary(self, context: Any) -> int:
        """How many tokens the model has."""

    @abstractmethod
    def _log_probabilities(self, context: Any, ranks: Ranks, ids: "torch.Tensor", with_adapter: bool) -> Any:
        """Of each token but the first, with no dropout. Only the first rank's are used."""

    @abstractmethod
    def _log_k3(self, context: Any, step: int, k3: float) -> None:
        """Where the trainer keeps its own figures."""

    def _at_step(self, context: Any, step: int) -> None:
        if self._every != "save" and step % self._every == 0:
            self._push(context, step)
        else:
            self._collect(context, waits=False)

    def _at_save(self, context: Any, step: int) -> None:
        if self._every == "save":
            self._push(context, step)

    def _push_and_wait(self, context: Any, step: int) -> None:
        """At the start, so that a wrong URL costs no step, and at the end."""
        self._push(context, step)
        self._collect(context, waits=True)

    @explain_os_errors
    def _push(self, context: Any, step: int) -> None:
        if step == self._begun:
            return
        self._collect(context, waits=True)  # the copy is about to be overwritten
        self._begun, ranks, reference = step, Ranks.group_or_world(None), None
        try:
            with torch.no_grad():
                open_copy = self._copy(context, ranks)
                reference = self._reference(context, ranks) if self._verifies else None
        except LoraBridgeError as error:
            self._take(context, PushedStep(step, findings=error.findings), ranks)
            return
        self._is_under_way = True
        if open_copy:
            self._sending = started(partial(self._send, open_copy, step, reference))

    def _reference(self, context: Any, ranks: Ranks) -> dict[str, Any]:
        ids = torch.tensor(random_prompts(self._vocabulary(context), _PROMPTS, _PROMPT_LENGTH), device="cpu")
        adapted, bare = (self._log_probabilities(context, ranks, ids, with_adapter) for with_adapter in (True, False))
        return {"input_ids": ids, "logprobs": adapted, "base_logprobs": bare}

    @explain_os_errors
    def _send(self, open_copy: Callable[[], Adapter], step: int, reference: dict[str, Any] | None) -> PushedStep:
        with logging_once():
            skip_notes(self._said)
            try:
                copy = open_copy()
                adapter = replace(copy, origin=replace(copy.origin, step=step))
                done = require_complete(try_push(adapter, self._route, {}, self._writing, None))
                verifications = tuple(
                    verify_open(without_mtp(adapter), connection, done.name, reference, None, self._route.same_base)
                    for connection in (self._route.connections if reference else ())
                )
            except LoraBridgeError as error:
                return PushedStep(step, findings=error.findings)
            log_notes(done.notes)
            self._said.update(done.notes)
        # Early in a run the adapter's effect is within the noise, which is no failure.
        wrong = (found for found in verifications if found.verdict in ("dropped", "different"))
        return PushedStep(step, done, verifications, tuple(finding for found in wrong for finding in found.findings))

    def _collect(self, context: Any, waits: bool) -> None:
        """All ranks learn how the push has ended, if it has."""
        if not self._is_under_way:
            return
        ranks, sending = Ranks.group_or_world(None), self._sending
        with ranks.explaining("Training was stopped."):
            ended = ranks.together(lambda: sending.result() if sending and (waits or sending.done()) else None)[0]
        if ended:
            self._is_under_way, self._sending = False, None
            self._take(context, ended, ranks)

    def _take(self, context: Any, ended: PushedStep, ranks: Ranks) -> None:
        self.latest, lines = ended, []
        if ended.k3 is not None:
            self._log_k3(context, ended.step, ended.k3)
            lines.append(f"step {ended.step}: K3 between the servers and the trainer is {ended.k3:.2g}")
        if ended.findings and not self._keeps_training:
            advice = f"To train on with stale samplers all the same, pass {option('keep_training', True)}."
            raise LoraBridgeError(
                [
                    *ended.findings,
                    Finding(f"the push of step {ended.step} failed", (advice,), kind=ended.findings[0].kind),
                ]
            )
        lines += [f"the push of step {ended.step} failed: {finding.problem}" for finding in ended.findings]
        if ranks.index == 0:
            log_notes(lines)
