"""Megatron's per-expert form: a safetensors file and a manifest for each rank, as OpenPipe ART has them."""

from ....conversion.format import Format, Reader
from ...peft.model_types import round_trip_support
from .. import topology
from .files import find_shard
from .read import read
from .write import plan

FORMAT = Format(
    plan=plan,
    write_options=topology.PARALLEL_OPTIONS,
    for_training=True,
    support=round_trip_support,
    reader=Reader(find_shard, read, "adapter_model-NN-of-NN shards", hub_files=("adapter_*",)),
)
