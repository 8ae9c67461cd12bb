"""Agreement between the ranks of a torch.distributed group, so that one rank's failure is every rank's."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from .errors import Finding, FindingKind, LoraBridgeError, RanksError, explain_os_errors
from .lazy import torch
from .messages import listing
from .notes import log_notes

T = TypeVar("T")

WAITING_SECONDS = 600  # another rank may be saving a checkpoint
_QUIET_SECONDS = 10
_ARRIVALS = "lora_bridge/arrivals"
_TAG = 0
_GRACE = timedelta(seconds=1)  # gloo must give up first: a process that exits while it does so is aborted


class StepFailed(Exception):
    """A step raised on some ranks. `findings` are those of the first, and `ranks` are global numbers."""

    def __init__(self, findings: tuple[Finding, ...], ranks: list[int]) -> None:
        super().__init__(findings, ranks)
        self.findings, self.ranks = findings, ranks


class RankLost(Exception):
    """A rank died, or did not answer in time. The group is of no more use."""


def device_of(group: Any) -> str:
    """Where tensors must be for this group to move them."""
    backends = torch.distributed.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"
    devices = [pair.partition(":")[0] for pair in backends.split(",")]
    return "cpu" if "cpu" in devices else devices[0]


class Ranks:
    """A process group, or this process alone.

    Attributes:
        members: The global numbers of its ranks.
        this_rank: The global number of this one.
        index: This one's place among the members.
        device: Where the tensors that it moves must be.
    """

    def __init__(self, group: Any, timeout: float | None = None) -> None:
        """With no `group`, this process is alone. No one exchange waits past `timeout` seconds."""
        self._group, self._timeout = group, None if timeout is None else timedelta(seconds=timeout)
        self.members, self.this_rank, self.device = [0], 0, "cpu"
        if group is not None:
            self.members, self.this_rank = (
                torch.distributed.get_process_group_ranks(group),
                torch.distributed.get_rank(),
            )
            self.device = device_of(group)
        self.index = self.members.index(self.this_rank)

    @staticmethod
    def group_or_world(group: Any, timeout: float | None = None) -> Ranks:
        """The ranks of `group`, or all that there are. Without torch.distributed, that is this process."""
        return Ranks((group or torch.distributed.group.WORLD) if is_distributed() else None, timeout)

    def together(self, step: Callable[[], T]) -> list[T]:
        """Run `step` here, and return what it gave on each rank. If it raised on any, raise StepFailed on all.

        A process that is alone has nobody to tell, and lets the error pass as it is.
        """
        return self._agree(step, share_results=True)

    def each(self, step: Callable[[], T]) -> T:
        """As `together`, but each rank keeps its own result, which need not be one that can be sent."""
        return self._agree(step, share_results=False)[0]

    @contextmanager
    def explaining(self, consequence: str) -> Iterator[None]:
        """Turn a failure of the ranks into a LoraBridgeError that says what state it leaves things in."""
        try:
            yield
        except StepFailed as failure:
            summary = Finding(
                f"This failed on rank {listing(failure.ranks)} of {len(self.members)}. {consequence}",
                kind=failure.findings[0].kind,
            )
            raise LoraBridgeError([*failure.findings, summary]) from failure.__cause__
        except RankLost as lost:
            raise RanksError(f"a rank stopped answering: {lost}", consequence) from lost.__cause__

    def broadcast_object(self, value: T, source: int) -> T:
        """The value of the global rank `source`."""
        data = self._pickled(value)
        length = torch.tensor([len(data)], device=self.device)
        self.broadcast(length, source)
        if self.this_rank != source:
            data = data.new_empty(int(length))
        self.broadcast(data, source)
        shared: T = _unpickled(data)
        return shared

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Fill the tensor with that of the global rank `source`."""
        options = torch.distributed.BroadcastOptions()
        options.rootRank = self.members.index(source)
        self._run(self._group.broadcast, [tensor], options=options)

    def send(self, tensor: torch.Tensor, destination: int) -> None:
        """Send the tensor to the global rank `destination`, which calls `receive`."""
        self._wait(lambda: self._group.send([tensor], self.members.index(destination), _TAG))

    def receive(self, tensor: torch.Tensor, source: int) -> None:
        """Fill the tensor with the one that the global rank `source` sends."""
        self._wait(lambda: self._group.recv([tensor], self.members.index(source), _TAG))

    def _agree(self, step: Callable[[], T], share_results: bool) -> list[T]:
        if self._group is None:
            return [step()]
        result: Any = None
        failure = None
        try:
            result = explain_os_errors(step)()
        except Exception as error:
            failure = error
        outcomes: list[Any] = self._exchange(
            (result if share_results else None, _findings_of(failure) if failure else ())
        )
        failures = {rank: findings for rank, (_, findings) in zip(self.members, outcomes, strict=True) if findings}
        if failures:
            raise StepFailed(next(iter(failures.values())), list(failures)) from failure
        return [shared for shared, _ in outcomes] if share_results else [result]

    def _exchange(self, value: T) -> list[T]:
        data = self._pickled(value)
        lengths = [int(length) for length in self._gather(torch.tensor([len(data)], device=self.device))]
        padded = self._gather(torch.nn.functional.pad(data, (0, max(lengths) - len(data))))
        return [_unpickled(data[:length]) for data, length in zip(padded, lengths, strict=True)]

    def _gather(self, contribution: torch.Tensor) -> list[torch.Tensor]:
        everyone = [torch.empty_like(contribution) for _ in self.members]
        self._run(
            self._group.allgather, [everyone], [contribution], options=torch._C._distributed_c10d.AllgatherOptions()
        )
        return everyone

    def _pickled(self, value: object) -> torch.Tensor:
        return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8).to(self.device)

    def _run(self, collective: Callable[..., Any], *tensors: object, options: Any) -> None:
        # gloo goes on with an operation that we stop waiting for, and the group could then never be destroyed.
        # NCCL aborts it. Given a limit of its own, its watchdog would end the process.
        if self._timeout and self.device == "cpu":
            options.timeout = self._timeout
        self._wait(lambda: collective(*tensors, options))

    def _wait(self, start: Callable[[], Any]) -> None:
        try:
            work = start()
            completed = work.wait(self._timeout + _GRACE) if self._timeout else work.wait()
        except RuntimeError as error:
            raise RankLost(str(error)) from error
        if completed is False:
            raise RankLost("the operation was aborted")


def is_distributed() -> bool:
    """Whether this process is a rank."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_sharded(source: Any) -> bool:
    """Whether this is a model whose weights only all ranks together can read, as under FSDP."""
    if not (hasattr(source, "named_parameters") and is_distributed()):
        return False
    return any(hasattr(parameter, "placements") for parameter in source.parameters()) or any(
        hasattr(module, "_fsdp_wrapped_module") for module in source.modules()
    )


def wait_for_every_rank(reason: str) -> None:
    """Raise unless all ranks come here. They meet in the store, since a collective that one misses ruins its group."""
    store, ranks = torch.distributed.distributed_c10d._get_default_store(), torch.distributed.get_world_size()
    everyone, began, has_spoken = -(-store.add(_ARRIVALS, 1) // ranks) * ranks, time.monotonic(), False
    problem = f"{reason}, so every rank must make this call, and not just one"
    while store.add(_ARRIVALS, 0) < everyone:
        waited = time.monotonic() - began
        if waited > WAITING_SECONDS:
            store.add(_ARRIVALS, -1)
            raise RanksError(problem, "Call it on all of them. Only the first writes or sends.")
        if waited > _QUIET_SECONDS and not has_spoken:
            log_notes([f"waiting for the other ranks: {problem}"])
            has_spoken = True
        time.sleep(min(0.001 + waited / 10, 0.5))


def _findings_of(error: Exception) -> tuple[Finding, ...]:
    return (
        error.findings
        if isinstance(error, LoraBridgeError)
        else (Finding(f"{type(error).__name__}: {error}", kind=FindingKind.RANKS),)
    )


def _unpickled(data: torch.Tensor) -> Any:
    return pickle.loads(data.cpu().numpy().tobytes())
