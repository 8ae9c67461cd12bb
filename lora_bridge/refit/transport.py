"""A weight stream over a torch.distributed group. All ranks agree before each payload moves, and after the last."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any

from ..base import dtypes
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..base.ranks import findings_of
from .receiver import Receiver
from .stream import TensorInfo, WeightStream

_MESSAGE_BYTES = 2048
_ALIGNMENT = 16


class RefitError(LoraBridgeError):
    """`state` is "stale" if no receiver's weights were touched, and "partly updated" if any may have been."""

    def __init__(self, problem: str, state: str = "stale") -> None:
        advice = "Send again before sampling." if state == "stale" else "Do not sample until a whole update arrives."
        super().__init__(problem, f"The receivers' weights are {state}. {advice}")
        self.state, self.args = state, (problem, state)


def send(stream: WeightStream | Callable[[], WeightStream], *, group: Any = None, timeout: float = 300) -> None:
    """Send to every other rank of the group, each of which calls `receive`. No one step waits past `timeout` seconds.

    Given a function that makes the stream, a failure to make it reaches the receivers at once too.
    """
    channel = _Channel(torch.distributed.get_rank(), group, timeout)
    made: list[WeightStream] = []
    channel.agree(lambda: made.append(stream if isinstance(stream, WeightStream) else stream()))
    (ready,) = made
    metadata = [(name, shape, dtypes.name_of(dtype)) for name, shape, dtype in ready.metadata]
    channel.share_text(json.dumps([metadata, ready.bucket_lengths]))
    channel.agree(lambda: None)  # the receivers check it
    pairs = iter(ready)
    for infos in _buckets(ready.metadata, ready.bucket_lengths):

        def fill(views: list[torch.Tensor]) -> None:
            for view, (_, tensor) in zip(views, islice(pairs, len(views)), strict=True):
                view.copy_(tensor)

        channel.move(infos, before=fill, after=lambda _: None)
    channel.confirm()


def receive(receiver: Receiver, *, src: int = 0, group: Any = None, timeout: float = 300) -> None:
    """Take one whole update from the global rank `src`, or raise RefitError, as every other rank then does."""
    channel = _Channel(src, group, timeout)
    channel.agree(lambda: None)  # the sender plans
    entries, lengths = json.loads(channel.share_text())
    metadata = [TensorInfo(name, tuple(shape), dtypes.to_torch(dtype)) for name, shape, dtype in entries]
    channel.agree(lambda: _refuse_false(receiver.check, metadata))
    for infos in _buckets(metadata, lengths):

        def load(views: list[torch.Tensor], infos: Sequence[TensorInfo] = infos) -> None:
            _refuse_false(receiver.load, [(info.name, view) for info, view in zip(infos, views, strict=True)])

        channel.move(infos, before=lambda _: None, after=load)
    channel.confirm()


def _refuse_false(method: Callable[[Any], object], argument: Any) -> None:
    """Some servers' loaders report failure as False, or as (False, why)."""
    result = method(argument)
    if result is False or (isinstance(result, tuple) and result and result[0] is False):
        raise LoraBridgeError(f"the receiver returned {result!r}")


def _buckets(metadata: Sequence[TensorInfo], lengths: Sequence[int]) -> Iterator[list[TensorInfo]]:
    remaining = iter(metadata)
    return (list(islice(remaining, length)) for length in lengths)


class _Channel:
    def __init__(self, src: int, group: Any, timeout: float) -> None:
        dist = torch.distributed
        self.src, self.timeout, self.state = src, timedelta(seconds=timeout), "stale"
        self.group: Any = group or dist.group.WORLD
        self.ranks = dist.get_process_group_ranks(self.group)
        if src not in self.ranks:
            raise LoraBridgeError(f"src is {src}, which is no rank of the group")
        self.device = torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")

    def agree(self, step: Callable[[], object]) -> None:
        """Run the step, and raise on every rank if it raised on any."""
        message, failure = b"", None
        try:
            step()
        except Exception as error:
            message, failure = "; ".join(map(str, findings_of(error))).encode(errors="replace"), error
        own = self._tensor(message[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"))
        everyone = [torch.empty_like(own) for _ in self.ranks]
        options = self._limited(torch._C._distributed_c10d.AllgatherOptions())
        self._wait(lambda: self.group.allgather([everyone], [own], options))
        for rank, answer in zip(self.ranks, everyone, strict=True):
            if answer.any():
                said = answer.cpu().numpy().tobytes().rstrip(b"\0").decode(errors="replace")
                raise RefitError(f"rank {rank} failed: {' '.join(said.split())}", self.state) from failure

    def confirm(self) -> None:
        """A late rank may still complete a round that the others have given up. It cannot complete the next."""
        self.agree(lambda: None)

    def share_text(self, text: str = " ") -> str:
        length = torch.tensor([len(text)], device=self.device)
        self._broadcast(length)
        data = self._tensor(text.encode().ljust(int(length)))
        self._broadcast(data)
        return data.cpu().numpy().tobytes().decode()

    def move(
        self,
        infos: Sequence[TensorInfo],
        before: Callable[[list[torch.Tensor]], None],
        after: Callable[[list[torch.Tensor]], None],
    ) -> None:
        """One bucket, as one buffer. Both functions get its tensors."""
        sizes = [-(-info.nbytes // _ALIGNMENT) * _ALIGNMENT for info in infos]
        buffers: list[torch.Tensor] = []

        def views() -> list[torch.Tensor]:
            slots = zip(buffers[0].split(sizes), infos, strict=True)
            return [slot[: info.nbytes].view(info.dtype).view(info.shape) for slot, info in slots]

        def prepare() -> None:
            buffers.append(torch.empty(sum(sizes), dtype=torch.uint8, device=self.device))
            before(views())

        self.agree(prepare)
        self.state = "partly updated"
        self._broadcast(buffers[0])
        self.agree(lambda: after(views()))

    def _tensor(self, data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device)

    def _broadcast(self, tensor: torch.Tensor) -> None:
        options = self._limited(torch.distributed.BroadcastOptions())
        options.rootRank = self.ranks.index(self.src)
        self._wait(lambda: self.group.broadcast([tensor], options))

    def _limited(self, options: Any) -> Any:
        """gloo goes on with an operation that we stop waiting for, and the group could then never be destroyed.

        NCCL aborts it. Given a limit of its own, its watchdog would end the process.
        """
        if self.device.type == "cpu":
            options.timeout = self.timeout
        return options

    def _wait(self, start: Callable[[], Any]) -> None:
        try:
            if start().wait(self.timeout) is False:
                raise RuntimeError("the operation was aborted")
        except RuntimeError as error:
            problem = f"a rank died or did not answer within {self.timeout.total_seconds():g} s, so make a new group"
            raise RefitError(f"{problem}: {error}", self.state) from error
