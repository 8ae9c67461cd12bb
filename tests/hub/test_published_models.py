"""Adapters that are really trained, on real models that are fetched from the Hub by name."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lora_bridge

TEXT = "A bridge carries the road across the river, and the river does not mind."


@pytest.mark.parametrize("hub_id", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_trained_adapter_converts_and_merges_by_hub_id(hub_id, tmp_path):
    def load(name=hub_id):
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def logits(model):
        with torch.no_grad():
            return model.eval()(**tokens).logits

    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(hub_id)(TEXT, return_tensors="pt")
    model = peft.get_peft_model(load(), peft.LoraConfig(r=4, task_type="CAUSAL_LM", target_modules="all-linear"))
    bare, optimizer = logits(model), torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(3):
        optimizer.zero_grad()
        model(**tokens, labels=tokens.input_ids).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "adapter")
    expected = logits(model)
    effect = (expected - bare).abs().max()
    assert effect > 1

    lora_bridge.convert(tmp_path / "adapter", tmp_path / "shards", to="megatron", pp=2)
    back = lora_bridge.convert(tmp_path / "shards", tmp_path / "back", to="peft").path
    assert logits(peft.PeftModel.from_pretrained(load(), back)).equal(expected)
    merged = lora_bridge.merge(back, tmp_path / "merged", model=hub_id)
    stored = AutoModelForCausalLM.from_pretrained(hub_id, dtype="auto").dtype
    rounded = model.merge_and_unload()
    for parameter in rounded.parameters():
        parameter.data = parameter.data.to(stored).float()
    assert (logits(load(merged.path)) - logits(rounded)).abs().max() < 1e-3 * effect
