"""What only a machine with a GPU can run. The other tests with `cuda` in their names run on the CPU too."""

import pytest
import torch
import torch.distributed as dist

import lora_bridge
from tests.checkpoints import published_tensors, save_checkpoint
from tests.support import case, files

pytestmark = pytest.mark.suite("gpu")

QWEN = case("qwen3_moe-all")


def test_cuda_is_there():
    assert torch.cuda.is_available()


def test_a_merge_and_an_extraction_agree_over_nccl_with_cuda(tmp_path):
    base = save_checkpoint(tmp_path / "base", published_tensors(QWEN), QWEN.base)
    alone = lora_bridge.merge(QWEN, tmp_path / "alone", model=base).path
    dist.init_process_group("nccl", f"file://{tmp_path}/rendezvous", world_size=1, rank=0)
    try:
        options = {"model": base, "device": "cuda", "group": dist.group.WORLD}
        assert files(lora_bridge.merge(QWEN, tmp_path / "ranks", **options).path) == files(alone)
        extracted = lora_bridge.extract(alone, tmp_path / "extracted", to="peft", rank=16, **options).path
    finally:
        dist.destroy_process_group()
    assert lora_bridge.diff(QWEN, extracted, model=base, tolerance=1e-3).same
