"""Any live model with an adapter of PEFT's is a source."""

import copy

import peft
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from lora_bridge.common import ranks as agreement
from tests.judges import ranks, tiny_models
from tests.mock_servers import MockSglang

LORA = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}


@pytest.fixture
def model(tmp_path):
    """Its adapter is also saved as `saved`."""
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path / "base")
    base = copy.deepcopy(tiny_models.build("qwen3_moe"))
    base.name_or_path = base.config.name_or_path = str(tmp_path / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(**LORA))
    adapted.save_pretrained(tmp_path / "saved")
    return adapted


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.get_base_model().model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda model: torch.nn.DataParallel(torch.compile(model))])
def test_a_wrapper(wrap, model, tmp_path):
    assert lora_bridge.diff(wrap(model), tmp_path / "saved").same
    assert len(list(refit.WeightStream(tiny_models.build("qwen3_moe").state_dict(), wrap(model), only_changed=True)))


def test_one_rank_alone_reads_a_model_in_ddp(model, tmp_path):
    def run():
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        return torch.distributed.get_rank() or lora_bridge.convert(wrapped, tmp_path / "out", to="peft").kept

    assert ranks.launch(run, 2) == ["bit-exact", 1]
    assert lora_bridge.diff(tmp_path / "out", tmp_path / "saved").same


def test_transformers_own_add_adapter(tmp_path):
    model = copy.deepcopy(tiny_models.build("qwen3_moe"))
    model.add_adapter(peft.LoraConfig(**LORA | {"target_parameters": ["experts.down_proj"]}), "mine")
    lora_bridge.convert(model, tmp_path / "out", to="peft")
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(tiny_models.build("qwen3_moe")), tmp_path / "out")
    torch.testing.assert_close(tiny_models.logits(loaded), tiny_models.logits(model))
    assert not torch.allclose(tiny_models.logits(model), tiny_models.logits(tiny_models.build("qwen3_moe")), atol=0.01)


def test_every_rank_of_fsdp2_makes_the_call_and_the_first_does_the_job(model, tmp_path):
    def run(url):
        source = sharded(model)
        paths = [lora_bridge.convert(source, tmp_path / "out", to="vllm").path]
        paths.append(lora_bridge.combine([source], tmp_path / "sum", to="peft").path)
        with pytest.raises(LoraBridgeError, match="force"):
            lora_bridge.convert(source, tmp_path / "out", to="vllm")
        return paths, lora_bridge.push(source, url).version, lora_bridge.verify(source, url, against="peft").verdict

    with MockSglang(tmp_path / "base") as server:
        first, second = ranks.launch(run, 2, server.url)
    assert first == second and first[2] == "applied"
    assert all(lora_bridge.diff(path, tmp_path / "saved").same for path in first[0])


def test_one_rank_of_fsdp2_alone_is_refused_and_the_group_still_works(model, tmp_path, monkeypatch):
    def run():
        source = sharded(model)
        if torch.distributed.get_rank() == 0:
            with monkeypatch.context() as patch, pytest.raises(LoraBridgeError, match="every rank must"):
                patch.setattr(agreement, "WAITING_SECONDS", 0.05)
                lora_bridge.convert(source, tmp_path / "out", to="peft")
        torch.distributed.barrier()
        return lora_bridge.diff(source, tmp_path / "saved").same

    assert ranks.launch(run, 2) == [True, True]
