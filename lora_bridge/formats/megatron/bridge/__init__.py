"""Megatron-Bridge's adapter-only `torch_dist` checkpoints, which verl and NeMo-RL save too."""

from ....conversion.format import Format, Reader
from ....storage.torch_dist import METADATA
from .. import topology
from ..names import FAMILIES
from .expert_rows import restore
from .predict import predict
from .read import read
from .run import RUN_CONFIG, find_iteration
from .write import plan

FORMAT = Format(
    plan=plan,
    write_options=(*topology.OPTIONS, "layer_keys", "bridge_version"),
    restore=restore,
    predict=predict,
    for_training=True,
    support=lambda model_type: "proved" if model_type in FAMILIES else "refused",
    reader=Reader(find_iteration, read, "Bridge's iter_N folder", hub_files=(METADATA, "*.distcp", RUN_CONFIG)),
)
