"""Merged weights for running samplers: a stream of tensors, its transport, and its way into live parameters."""

from .packing import BlockMajorK, Packing
from .receiver import LiveWeights, Receiver
from .sglang import send_to_sglang
from .stream import TensorInfo, WeightStream
from .transport import RefitError, receive, send
from .vllm import vllm_source

__all__ = [
    "BlockMajorK",
    "LiveWeights",
    "Packing",
    "Receiver",
    "RefitError",
    "TensorInfo",
    "WeightStream",
    "receive",
    "send",
    "send_to_sglang",
    "vllm_source",
]
