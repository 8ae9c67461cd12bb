"""Checkpoints that torch's own writer saved."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from lora_bridge import LoraBridgeError
from lora_bridge.common.arrays import as_torch
from lora_bridge.storage.torch_dist import TorchDist


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.float8_e4m3fn], ids=str)
def test_chunks_of_one_size_that_lie_in_different_orders(dtype, tmp_path):
    values = torch.arange(48).view(4, 3, 4).to(dtype)
    tensors = {"plain": values, "alike": values.view(3, 4, 4).mT.reshape(4, 3, 4), "turned": values.permute(2, 1, 0)}
    dcp.save(tensors, checkpoint_id=tmp_path, no_dist=True)
    checkpoint = TorchDist(tmp_path)
    for key, tensor in tensors.items():
        checkpoint.grid(key)
        assert torch.equal(as_torch(checkpoint.read(key)).double(), tensor.double())
        some = as_torch(checkpoint.read(key, [range(1, 3), range(1, 2)]))
        assert (some.dtype, some.double().tolist()) == (dtype, tensor[1:3, 1:2].double().tolist())


def test_a_chunk_of_another_save(tmp_path):
    for name, shape in (("wide", (2, 6)), ("tall", (6, 2))):
        dcp.save({"a": torch.ones(shape)}, checkpoint_id=tmp_path / name, no_dist=True)
    (tmp_path / "tall" / "__0_0.distcp").replace(tmp_path / "wide" / "__0_0.distcp")
    checkpoint = TorchDist(tmp_path / "wide")
    checkpoint.grid("a")
    with pytest.raises(LoraBridgeError, match=r"is not the tensor that \.metadata lists"):
        checkpoint.read("a")
