"""State dicts. With a GPU, these run on CUDA tensors too."""

import peft
import pytest
import torch
from peft import PeftModel

import lora_bridge
from lora_bridge.common.errors import LoraBridgeError
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import peft_loader, tiny_models
from tests.support import DEVICES, assert_identical, case


def storages(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_moe-bf16", "qwen3_5_moe_vl-all", "qwen3_next-all", "gpt_oss-all"])
def test_a_round_trip_keeps_bits_and_device(name, device):
    found = case(name)
    tensors = {key: value.to(device) for key, value in found.tensors.items()}
    pairs, config = lora_bridge.peft_to_megatron(tensors, found.config, model=found.base)
    assert {value.device.type for value in pairs.values()} == {device}
    plain = {"r": config["r"], "lora_alpha": config["lora_alpha"]}
    assert_identical(lora_bridge.megatron_to_peft(pairs, plain, model=found.base)[0], tensors)


@pytest.mark.parametrize("name", ["qwen3_moe-all", "qwen3_moe-experts-peft0.18.1-tf5.6.2"])
def test_pairs_are_views_of_the_input(name):
    found = case(name)
    tensors = found.tensors
    assert storages(lora_bridge.peft_to_megatron(tensors, found.config, model=found.base)[0]) == storages(tensors)


def test_a_live_peft_model_goes_there_and_back():
    found = case("qwen3_5_moe-all")
    model = peft_loader.load(found.base, found.folder)
    raw = {key: value for key, value in model.named_parameters() if "lora_" in key}
    pairs, config = lora_bridge.peft_to_megatron(raw, model.peft_config["default"], model=model.config)
    tensors, fields = lora_bridge.megatron_to_peft(pairs, config, model=model.config)
    fresh = peft.get_peft_model(tiny_models.build(found.base), peft.LoraConfig(**fields)).eval()
    assert not peft.set_peft_model_state_dict(fresh, tensors).unexpected_keys
    assert torch.equal(tiny_models.logits(fresh), tiny_models.logits(model))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "to"), [("qwen3_moe-down", "vllm"), ("llama4-all", "vllm"), ("gpt_oss-all", "sglang")]
)
def test_serving_tensors_are_the_servers_to_change(name, to, device):
    found = case(name)
    tensors = {key: value.to(device) for key, value in found.tensors.items()}
    unservable = ["experts"] if name == "llama4-all" else []
    adapter = lora_bridge.open_adapter(tensors, found.config, model=found.base, exclude=unservable)
    done = lora_bridge.convert(adapter, to=to)
    assert not storages(done.tensors) & storages(tensors)
    assert len({value.data_ptr() for value in done.tensors.values()}) == len(done.tensors)
    assert all(value.is_contiguous() and value.device.type == device for value in done.tensors.values())
    assert lora_bridge.diff(adapter, lora_bridge.open_adapter(done.tensors, done.config, model=found.base)).error == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("to", ["megatron", "vllm", "sglang"])
def test_a_model_on_a_device_is_written_as_its_folder_is(to, device, tmp_path):
    found = case("qwen3_moe-all")
    model = peft_loader.load(found.base, found.folder).to(device)
    for name, source in {"live": model, "saved": found}.items():
        lora_bridge.convert(source, tmp_path / name, to=to, model=found.base)
    live, saved = (load_checkpoint(tmp_path / name) for name in ("live", "saved"))
    assert_identical(live, saved)
    assert lora_bridge.check(model).ok
    assert lora_bridge.diff(model, found, model=found.base).error == 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_on_a_device_is_merged_as_its_folder_is(device, tmp_path):
    found = case("qwen3_moe-all")
    base = save_checkpoint(tmp_path / "base", published_tensors(found, torch.bfloat16), found.base)
    lora_bridge.merge(peft_loader.load(found.base, found.folder).to(device), tmp_path / "live", model=base)
    lora_bridge.merge(found, tmp_path / "saved", model=base)
    assert_identical(load_checkpoint(tmp_path / "live"), load_checkpoint(tmp_path / "saved"))


def test_max_error_lowers_a_rank_that_is_above_the_servers_limit():
    sizes = {"hidden_size": 640, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    module, strengths = "base_model.model.model.layers.0.self_attn.o_proj", torch.tensor([1.0] * 8 + [1e-4] * 512)
    torch.manual_seed(0)
    a, b = torch.randn(520, 640), torch.randn(640, 520) * strengths
    tensors, model = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, {"model_type": "llama", **sizes}
    adapter = lora_bridge.open_adapter(tensors, {"r": 520, "lora_alpha": 520}, model=model | {"vocab_size": 32})
    assert lora_bridge.convert(adapter, to="vllm", lossy=True, max_error=0.01).config["r"] == 8
    with pytest.raises(LoraBridgeError, match="stops at 512"):
        lora_bridge.convert(adapter, to="vllm")


def test_a_note_that_is_logged_is_also_returned(caplog):
    found = case("llama-all")
    adapter = lora_bridge.open_adapter(PeftModel.from_pretrained(tiny_models.build(found.base), found.folder), {"r": 3})
    logged = [record.getMessage() for record in caplog.records if record.name == "lora_bridge"]
    assert logged == list(adapter.notes) and "`config` has no effect" in logged[0]
