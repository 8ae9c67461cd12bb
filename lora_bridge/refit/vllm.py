"""A weight stream as the source of vLLM's own weight transfer."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ..common.lazy import torch
from ..errors import LoraBridgeError
from .stream import WeightStream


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
        raise LoraBridgeError(f"vLLM's weight transfer cannot be imported: {error}", "Install vLLM 0.36.") from None

    class StreamSource(WeightSource):  # type: ignore[misc]
        @cached_property
        def metadata(self) -> list[Any]:
            return [ParamMeta(info.name, info.dtype, info.shape) for info in stream.metadata]

        def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
            return ((name, tensor.to(device=device)) for name, tensor in stream)

    return StreamSource()
