"""OpenPipe ART's Megatron trainer. It starts from one file in vLLM's form. Up to 0.5.18 it saves shards first."""

from ....adapter import Adapter
from ....conversion.format import Consumer, Format, Reader
from ....conversion.options import WriteOptions
from ....conversion.verdict import Verdict
from .. import topology
from .handlers import HANDLERS
from .predict import predict_file
from .predict_oldest import predict_oldest
from .read import find_save, read
from .releases import ArtRelease
from .write import plan


def _predict(adapter: Adapter, options: WriteOptions) -> Verdict:
    release = ArtRelease.of(options)
    verdict = (predict_oldest if release.is_oldest else predict_file)(adapter, release)
    if verdict.outcome == "applied":
        release.require_settled(adapter)
    if verdict.outcome == "applied" and not release.is_judged:
        verdict.add("unproved", "this adapter", release.notes[0])
        verdict.mendable = False
    return verdict


FORMAT = Format(
    plan=plan,
    write_options=(*topology.PARALLEL_OPTIONS, "art_version"),
    predict=_predict,
    for_training=True,
    trainer=lambda options: Consumer("ART", ArtRelease.of(options).unsupported),
    support=lambda model_type: "proved" if model_type in HANDLERS else "refused",
)
# Its one file has PEFT's name, so it is told apart as a trainer's is.
TRAINER = Reader(find_save, read, "ART's adapter")
