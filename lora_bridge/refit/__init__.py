"""Merged weights for running samplers: a stream of tensors, its transport, and its way into live parameters."""

from .receiver import BlockMajorK, LiveWeights, Packing, Receiver
from .samplers import send_to_sglang, vllm_source
from .stream import TensorInfo, WeightStream
from .transport import RefitError, receive, send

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
