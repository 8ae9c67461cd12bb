"""Loading an adapter into running servers."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Unpack

from ..common.errors import Finding, LoraBridgeError
from ..conversion.options import RankOptions, ReadOptions, WriteOptions, pick
from ..conversion.public import public
from ..servers.connection import DEFAULT_TIMEOUT
from ..sources.opening import AdapterLike, once_for_all_ranks, open_one
from ..storage.tasks import Progress
from .delivery import Delivery, Route, Serving
from .display import Shown


@dataclass(frozen=True)
class Push(Shown):
    """What `push` did.

    Attributes:
        name: What requests call the adapter.
        version: What this push is called. It has the run's step, if that is known, and the time.
        servers: What each server has now: its `url`, its `version`, whether that is `ok`, and `findings` if not.
        notes: What it found worth saying.
    """

    name: str
    version: str
    servers: tuple[Serving, ...]
    notes: tuple[str, ...] = ()

    def summary(self) -> Iterator[str]:
        """A line for each server, with the version that it has."""
        for server in self.servers:
            if server.version is None:
                yield f"{server.url}: failed, and no version of {self.name} is known to be there"
            else:
                yield f"{server.url}: {self.name} is {'now' if server.ok else 'still'} {server.version}"


class PushOptions(ReadOptions, RankOptions):
    """For reading an adapter, and lowering its rank for a server."""


@public
def push(
    adapter: AdapterLike,
    url: str | Sequence[str],
    *,
    name: str | None = None,
    through: str | os.PathLike[str] | None = None,
    same_base: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
    **options: Unpack[PushOptions],
) -> Push:
    """Convert an adapter for running vLLM or SGLang servers, and have each load it or replace the one of that name.

    Keys come from the environment: LORA_BRIDGE_API_KEY, and SGLANG_ADMIN_API_KEY.

    Args:
        adapter: A folder, a training run, a hub id, a PeftModel, or what `from_megatron` returns.
        url: One server or a list.
        name: What requests are to call the adapter. With "{step}" or "{version}" in it, each version has a name of its
            own, and the last four stay loaded. By default it is "adapter", and replaces only one from this source.
        through: A folder that the servers can read under the same path. SGLang and a vLLM with our plug-in need
            none. For another vLLM, the default is one in this user's cache.
        same_base: State that the servers' base is the adapter's, though it has another name.
        timeout: The most seconds to wait for any one answer.
        progress: Called with the bytes converted and the bytes in all.
        **options: Those of `PushOptions`.

    Raises:
        LoraBridgeError: If any server lacks the new version, once all have been tried. It says what each has.

    >>> done = lora_bridge.push(peft_model, "http://localhost:8000", name="policy", through="shared")
    >>> [server.version for server in done.servers] == [done.version]
    True
    """
    reading, writing = pick(ReadOptions, options), pick(WriteOptions, options)
    route = Route.checked(url, name, through, same_base, timeout)
    return require_complete(try_push(adapter, route, reading, writing, progress))


def try_push(
    adapter: AdapterLike, route: Route, reading: ReadOptions, writing: WriteOptions, progress: Progress | None
) -> Push:
    """As `push`, but a server that fails is only reported."""
    opened = open_one(adapter, reading)

    def deliver() -> Push:
        with Delivery(opened, route, writing) as delivery:
            servers = tuple(serving for serving, _ in delivery.send(route.connections, progress))
        return Push(delivery.name, delivery.version, servers, tuple(delivery.notes))

    return once_for_all_ranks([adapter], deliver)


def require_complete(done: Push) -> Push:
    """Raise unless every server has the new version."""
    if findings := findings_of(done):
        raise LoraBridgeError(
            [*findings, Finding("the push is not complete", tuple(done.summary()), kind=findings[0].kind)]
        )
    return done


def findings_of(done: Push) -> list[Finding]:
    """Those of all servers. What is wrong with the adapter is said once."""
    return list(dict.fromkeys(finding for server in done.servers for finding in server.findings))
