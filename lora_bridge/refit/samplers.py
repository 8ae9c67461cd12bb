"""A weight stream by the samplers' own protocols: as a source of vLLM's weight transfer, and broadcast to SGLang."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, partial
from itertools import product
from typing import Any

from ..common import dtypes
from ..common.errors import LoraBridgeError, ServerError, UsageError
from ..common.lazy import torch
from ..common.messages import option
from ..common.notes import log_notes
from ..common.ranks import device_of
from ..conversion.public import public
from ..servers.bases import require_same_template
from ..servers.connection import connections_to
from ..storage.tasks import started
from ..tools.sglang.client import SglangServer
from ..tools.sglang.model_types import support_of
from ..tools.table import connect
from .stream import WeightStream
from .transport import Pairs, RefitError, State


def vllm_source(stream: WeightStream, *, device: str | torch.device | None = None) -> Any:
    """The stream as a `WeightSource`, for the trainer's side of vLLM's weight transfer. This imports vLLM.

    Args:
        stream: The weights. Each `send_weights()` makes a new pass, and so reads the adapters afresh.
        device: Where to move each tensor as it is sent, such as the communicator's GPU. By default, nowhere.

    >>> source = lora_bridge.refit.vllm_source(lora_bridge.refit.WeightStream("base", "adapter"))
    >>> [name for name, tensor in source.iter_full()] == [parameter.name for parameter in source.metadata]
    True
    """
    try:
        from vllm.distributed.weight_transfer import ParamMeta, WeightSource
    except ImportError as error:
        raise UsageError(f"vLLM's weight transfer cannot be imported: {error}", "Install vLLM 0.36.") from None

    class StreamSource(WeightSource):  # type: ignore[misc]
        @cached_property
        def metadata(self) -> list[Any]:
            return [ParamMeta(info.name, info.dtype, info.shape) for info in stream.metadata]

        def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
            return ((name, tensor.to(device=device)) for name, tensor in stream)

    return StreamSource()


@public
def send_to_sglang(
    stream: WeightStream,
    url: str | Sequence[str],
    *,
    group: Any,
    group_name: str = "weight_update_group",
    timeout: float = 300,
) -> None:
    """Update the base of running SGLang servers, which must have no request running until this returns.

    Keys come from the environment, as for `push`.

    Args:
        stream: The weights.
        url: The server, or a list of all those in the group.
        group: The process group that they joined through `/init_weights_update_group`. This process is its rank 0.
        group_name: The name under which they joined it.
        timeout: The most seconds to wait for any one answer.

    Raises:
        RefitError: If the update fails.

    >>> lora_bridge.refit.send_to_sglang(lora_bridge.refit.WeightStream("base", "adapter"), url, group=group)
    """
    state: State = "stale"
    begun: list[SglangServer] = []
    try:
        _require_names_fit(stream)
        servers = [_sglang(connect(connection)) for connection in connections_to(url, timeout)]
        for server, adapter in product(servers, stream._first_adapters):
            require_same_template(server, adapter)
        device = device_of(group)
        for number, bucket in enumerate(stream.buckets(), 1):
            for server in servers[len(begun) :]:  # only once there is something to send
                server.begin_weight_update()
                begun.append(server)
            state = "partly updated"
            on_device = [(name, tensor.to(device)) for name, tensor in bucket]
            _send(on_device, servers, group, group_name, timeout, is_last=number == len(stream.bucket_lengths))
        while begun:
            begun.pop().end_weight_update()
    except LoraBridgeError as error:
        said = (" ".join([f"{finding.problem}.", *finding.advice]) for finding in error.findings)
        raise RefitError(" ".join(said), state) from error
    except RuntimeError as error:  # torch's
        raise RefitError(f"a broadcast failed, so make a new group: {error}", state) from error
    finally:
        for server in begun:  # or it would refuse to begin the next update
            with suppress(LoraBridgeError):
                server.hurried().end_weight_update()


def _require_names_fit(stream: WeightStream) -> None:
    """SGLang passes over a tensor whose name it does not know."""
    served = stream._served
    for keyword in ("lora_enabled", "keep_stacked"):
        if getattr(served, keyword):
            raise UsageError(f"{option(keyword)} gives names that only vLLM takes", "Make the stream without it.")
    if support_of(served.spec.family) != "proved":
        log_notes(
            [f"no forward pass has proved that SGLang takes the weights of {served.spec.family} under these names"]
        )


def _sglang(server: object) -> SglangServer:
    if not isinstance(server, SglangServer):
        raise ServerError(f"{server} is not SGLang", "For vLLM, see refit.vllm_source.")
    server.require_takes_weights()
    return server


def _send(
    bucket: Pairs, servers: Sequence[SglangServer], group: Any, group_name: str, timeout: float, is_last: bool
) -> None:
    request = {
        "names": [name for name, _ in bucket],
        "dtypes": [dtypes.name_of(tensor.dtype) for _, tensor in bucket],
        "shapes": [list(tensor.shape) for _, tensor in bucket],
        "group_name": group_name,
        "flush_cache": is_last,
    }
    answers = [started(partial(server.receive_weights, request)) for server in servers]
    broadcasts = [torch.distributed.broadcast(tensor, src=0, group=group, async_op=True) for _, tensor in bucket]
    # The answers come first: a server that refuses the request never joins the broadcasts.
    for answer in as_completed(answers):
        answer.result()
    for broadcast in broadcasts:
        broadcast.wait(timedelta(seconds=timeout))
