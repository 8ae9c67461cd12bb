"""Megatron-Bridge's adapter-only `torch_dist` checkpoints, which verl and NeMo-RL save too."""

from dataclasses import replace

from ....conversion.format import Format, Reader
from ....storage.torch_dist import METADATA
from .. import topology
from ..names import FAMILIES
from . import verl
from .predict import predict
from .read import read
from .releases import release_of
from .run import RUN_CONFIG, find_iteration
from .write import plan, trainer_of_checkpoint

FORMAT = Format(
    plan=plan,
    write_options=(*topology.PARALLEL_OPTIONS, "layer_keys", "bridge_version"),
    predict=predict,
    for_training=True,
    carries_mtp=True,
    trainer=trainer_of_checkpoint,
    support=lambda model_type: "proved" if model_type in FAMILIES else "refused",
    reader=Reader(find_iteration, read, "Bridge's iter_N folder", hub_files=(METADATA, "*.distcp", RUN_CONFIG)),
)
FOR_VERL = replace(
    FORMAT,
    plan=verl.plan,
    predict=lambda adapter, options: predict(adapter, verl.with_its_bridge(options), in_verl=True),
    trainer=lambda options: trainer_of_checkpoint(verl.with_its_bridge(options)),
    needs_router_biases=lambda options: release_of(verl.with_its_bridge(options)).saves_router_biases,
    reader=None,
)
