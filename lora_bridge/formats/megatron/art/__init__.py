"""OpenPipe ART's Megatron trainer. Up to 0.5.18 it loads shards, and from 0.5.20 on one file in vLLM's form."""

from ....adapter import Adapter
from ....conversion.format import Format, Reader
from ....conversion.options import WriteOptions
from ....conversion.plan import Plan
from ....conversion.verdict import Verdict
from .. import topology
from . import shards
from .handlers import HANDLERS
from .predict import predict_file
from .read import find_save, read
from .releases import Release
from .write import plan_file


def _plan(adapter: Adapter, options: WriteOptions) -> Plan:
    release = Release.of(options)
    return (plan_file if release.loads_one_file else shards.plan)(adapter, options, release)


def _predict(adapter: Adapter, options: WriteOptions) -> Verdict:
    release = Release.of(options)
    return (predict_file if release.loads_one_file else shards.predict)(adapter, release)


FORMAT = Format(
    plan=_plan,
    write_options=(*topology.OPTIONS, "art_version"),
    predict=_predict,
    for_training=True,
    support=lambda model_type: "proved" if model_type in HANDLERS else "refused",
)
# Its one file has PEFT's name, so it is told apart as a trainer's is.
TRAINER = Reader(find_save, read, "ART's adapter")
