"""Merged weights for running samplers: a stream of tensors, its transport, and its way into live parameters."""

from .packing import BlockMajorK, Packing
from .receiver import LiveWeights, Receiver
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
]
