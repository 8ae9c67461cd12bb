"""QLoRA. Real bitsandbytes quantises the base as transformers loads it, and its forward pass is the judge."""

import warnings

import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit
from peft import LoraConfig, get_peft_model

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.checkpoints import load_checkpoint, save_checkpoint
from tests.judges import tiny_models
from tests.support import read_json, without

FORMS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "for fsdp": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "float32"},
    "int8": {"load_in_8bit": True},
}
# Rows of 96 and 200 end within a block of 64.
FIELDS = tiny_models.CONFIGS["qwen3"] | {"hidden_size": 96, "intermediate_size": 200, "head_dim": 16}


def qlora(form, folder, dtype=torch.float32):
    tiny_models.build(FIELDS).save_pretrained(folder / "plain")
    with warnings.catch_warnings(action="ignore"):
        config = transformers.BitsAndBytesConfig(**FORMS[form])
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "plain", quantization_config=config, device_map="cpu", dtype=dtype
        )
        base.save_pretrained(folder / "base")
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    model.save_pretrained(folder / "adapter")
    return model.eval()


@pytest.mark.parametrize("form", FORMS)
def test_a_merge_is_the_model_that_was_trained(form, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_bridge.weights.update.TILE_ELEMENTS", 1000)
    model = qlora(form, tmp_path)
    with warnings.catch_warnings(action="ignore"):
        expected = tiny_models.logits(model)

    def gap(base):
        merged = lora_bridge.merge(tmp_path / "adapter", tmp_path / f"into {base}", model=tmp_path / base).path
        assert "quantization_config" not in read_json(merged / "config.json")
        found = tiny_models.logits(transformers.AutoModelForCausalLM.from_pretrained(merged))
        return float((found - expected).norm() / expected.norm())

    if form != "int8":
        assert gap("base") < 1e-4 < 1e-2 < gap("plain")
        return
    assert gap("base") < 0.05  # it quantises the activations too
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    decoded = torch.ops.bitsandbytes.int8_vectorwise_dequant(layer.weight.data, layer.state.SCB)
    torch.testing.assert_close(load_checkpoint(tmp_path / "into base")["model.layers.0.mlp.up_proj.weight"], decoded)


def test_weights_with_no_update_are_bitsandbytes_own_in_bfloat16(tmp_path):
    weight = qlora("nested", tmp_path, torch.bfloat16).base_model.model.model.layers[1].mlp.up_proj.weight
    merged = load_checkpoint(lora_bridge.merge(tmp_path / "adapter", tmp_path / "out", model=tmp_path / "base").path)
    assert merged["model.layers.1.mlp.up_proj.weight"].equal(dequantize_4bit(weight.data, weight.quant_state))
    done = lora_bridge.extract(tmp_path / "out", model=tmp_path / "base", to="peft", rank=4)
    assert {module.name.rpartition(".")[2] for module in done.modules} == {"q_proj", "down_proj"}


def test_a_stream_and_a_damaged_base_are_refused(tmp_path):
    qlora("nf4", tmp_path)
    with pytest.raises(LoraBridgeError, match="cannot hold an update"):
        list(refit.WeightStream(tmp_path / "base", tmp_path / "adapter"))
    tensors = without(load_checkpoint(tmp_path / "base"), r"1\.mlp.up_proj.weight.absmax")
    damaged = save_checkpoint(tmp_path / "damaged", tensors, tmp_path / "base")
    with pytest.raises(LoraBridgeError, match="absmax is missing"):
        lora_bridge.merge(tmp_path / "adapter", tmp_path / "out", model=damaged)
