"""A weight stream over a torch.distributed group. All ranks agree before each payload moves, and after the last."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Literal

from ..common.errors import FindingKind, LoraBridgeError, RanksError
from ..common.lazy import torch
from ..common.ranks import RankLost, Ranks, StepFailed, is_distributed
from .receiver import Receiver
from .stream import TensorInfo, WeightStream

State = Literal["stale", "partly updated"]
Pairs = list[tuple[str, "torch.Tensor"]]

_ALIGNMENT = 16


class RefitError(LoraBridgeError):
    """A weight update has failed. Every rank of the group raises it.

    Attributes:
        state: "stale" if no receiver's weights were touched, and "partly updated" if any may have been.
    """

    def __init__(self, problem: str, state: State = "stale") -> None:
        advice = "Send again before sampling." if state == "stale" else "Do not sample until a whole update arrives."
        super().__init__(problem, f"The receivers' weights are {state}. {advice}", kind=FindingKind.RANKS)
        self.state, self.args = state, (problem, state)


def send(stream: WeightStream | Callable[[], WeightStream], *, group: Any = None, timeout: float = 300) -> None:
    """Send one whole update to every other rank of the group, each of which calls `receive`.

    Args:
        stream: The weights, or a function that makes them. Then a failure to make them reaches the receivers too.
        group: A torch.distributed group. By default, all ranks.
        timeout: The most seconds that any one step may wait.

    Raises:
        RefitError: If anything fails on any rank.

    >>> if torch.distributed.get_rank() == 0:
    ...     lora_bridge.refit.send(lambda: lora_bridge.refit.WeightStream("base", "adapter"), timeout=60)
    ... else:
    ...     lora_bridge.refit.receive(lora_bridge.refit.LiveWeights(parameters, model="base"), timeout=60)
    """
    transfer = _Transfer(None, group, timeout)
    with transfer.explaining_failures():
        ready = transfer.ranks.each(lambda: stream if isinstance(stream, WeightStream) else stream())
        pairs = iter(ready)

        def fill(bucket: Pairs) -> None:
            for (_, view), (_, tensor) in zip(bucket, islice(pairs, len(bucket)), strict=True):
                view.copy_(tensor)

        transfer.run(ready, check=_nothing, fill=fill, load=_nothing)


def receive(receiver: Receiver, *, src: int = 0, group: Any = None, timeout: float = 300) -> None:
    """Take one whole update from the rank that calls `send`.

    Args:
        receiver: It checks the metadata, and then loads each bucket.
        src: The sender's global rank.
        group: The sender's group.
        timeout: The most seconds that any one step may wait.

    Raises:
        RefitError: If anything fails on any rank.

    >>> if torch.distributed.get_rank() == 1:
    ...     lora_bridge.refit.send(lora_bridge.refit.WeightStream("base", "adapter"))
    ... else:
    ...     lora_bridge.refit.receive(lora_bridge.refit.LiveWeights(parameters, model="base"), src=1)
    """
    transfer = _Transfer(src, group, timeout)
    with transfer.explaining_failures():
        transfer.ranks.together(_nothing)  # the sender plans
        check, load = partial(_refuse_false, receiver.check), partial(_refuse_false, receiver.load)
        transfer.run(None, check=check, fill=_nothing, load=load)


class _Transfer:
    """One update. Sender and receivers go through the same steps, each with its own part in them."""

    def __init__(self, src: int | None, group: Any, timeout: float) -> None:
        """`src` is None on the sender."""
        if not is_distributed():
            raise RanksError("this process is no rank", "Call torch.distributed.init_process_group first.")
        self.ranks, self._timeout = Ranks.group_or_world(group, timeout), timeout
        self._src = self.ranks.this_rank if src is None else src
        self._state: State = "stale"
        if self._src not in self.ranks.members:
            raise RanksError(f"src is {src}, which is no rank of the group")

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Turn a failure of the ranks into a RefitError."""
        try:
            yield
        except StepFailed as failure:
            said = " ".join("; ".join(map(str, failure.findings)).split())
            raise RefitError(f"rank {failure.ranks[0]} failed: {said}", self._state) from failure.__cause__
        except RankLost as lost:
            problem = f"a rank died or did not answer within {self._timeout:g} s, so make a new group: {lost}"
            raise RefitError(problem, self._state) from lost.__cause__

    def run(
        self,
        stream: WeightStream | None,
        check: Callable[[Sequence[TensorInfo]], None],
        fill: Callable[[Pairs], None],
        load: Callable[[Pairs], None],
    ) -> None:
        """Move each bucket as one buffer. `fill` gets its tensors before that, and `load` after."""

        def prepare(infos: Sequence[TensorInfo]) -> tuple[torch.Tensor, Pairs]:
            sizes = [-(-info.nbytes // _ALIGNMENT) * _ALIGNMENT for info in infos]
            buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=self.ranks.device)
            slots = zip(infos, buffer.split(sizes), strict=True)
            bucket = [(info.name, slot[: info.nbytes].view(info.dtype).view(info.shape)) for info, slot in slots]
            fill(bucket)
            return buffer, bucket

        metadata, lengths = self.ranks.broadcast_object(
            (stream.metadata, stream.bucket_lengths) if stream else ([], []), self._src
        )
        self.ranks.together(partial(check, metadata))
        remaining = iter(metadata)
        for length in lengths:
            buffer, bucket = self.ranks.each(partial(prepare, list(islice(remaining, length))))
            self._state = "partly updated"
            self.ranks.broadcast(buffer, self._src)
            self.ranks.together(partial(load, bucket))
            del buffer, bucket  # before the next is made
        # A late rank may still complete a round that the others have given up. It cannot complete the next.
        self.ranks.together(_nothing)


def _nothing(*_: object) -> None:
    pass


def _refuse_false(method: Callable[[Any], object], argument: Any) -> None:
    """Some servers' loaders report failure as False, or as (False, why)."""
    result = method(argument)
    if result is False or (isinstance(result, tuple) and result and result[0] is False):
        raise RanksError(f"the receiver returned {result!r}")
