"""Adapters that are really trained, on real models that are fetched from the Hub by name."""

import os
import subprocess
import sys

import datasets
import peft
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, WhisperForConditionalGeneration

import lora_bridge
from tests.support import CONFIG, edit_json

pytestmark = pytest.mark.suite("hub")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A bridge carries the road across the river, and the river does not mind."


@pytest.mark.parametrize("hub_id", [SMOL, "openai-community/gpt2"])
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
    edit_json(back / CONFIG, base_model_name_or_path=hub_id.removeprefix("openai-community/"))  # as tutorials have it
    merged = lora_bridge.merge(back, tmp_path / "merged", dtype="float32")
    assert (logits(load(merged.path)) - expected).abs().max() < 1e-4 * effect


def test_a_trl_run_with_its_own_chat_format_merges_into_the_model_that_was_trained(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>"], "eos_token": "<done>"})
    tokenizer.chat_template = (
        "{% for m in messages %}### {{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}### assistant:{% endif %}"
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    added = tokenizer.convert_tokens_to_ids(["<tool>", "<done>"])
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "<tool> x"}]
    arguments = {
        "max_steps": 8,
        "save_steps": 8,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
    }
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(tmp_path, report_to="none", use_cpu=True, bf16=False, gradient_checkpointing=False, **arguments),
        train_dataset=datasets.Dataset.from_list([{"messages": chat}]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"]),
    )
    trainer.train()
    merged = lora_bridge.merge(tmp_path, tmp_path.with_name("merged"), dtype="float32").path

    def answer(model, tokenizer):
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
        return model.eval().generate(**prompt, max_new_tokens=12, do_sample=False)[0].tolist()

    expected = answer(trainer.model, tokenizer)
    assert expected[-3:] == [added[0], *tokenizer.encode(" x"), added[1]]  # it has learnt both, and stops by itself
    assert answer(AutoModelForCausalLM.from_pretrained(merged), AutoTokenizer.from_pretrained(merged)) == expected


def test_whisper_runs_with_the_config_that_we_write_and_its_download_draws_no_bar_in_a_pipe(tmp_path):
    def load():
        return WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype=torch.float32)

    torch.manual_seed(0)
    sound = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.tensor([[5, 17, 42]])}
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    trained = peft.get_peft_model(load(), lora).eval()
    trained.save_pretrained(tmp_path / "adapter")
    command = [sys.executable, "-m", "lora_bridge", "convert", "adapter", "out", "--to", "peft"]
    empty_cache = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | empty_cache, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert peft.PeftModel.from_pretrained(load(), tmp_path / "out")(**sound).logits.equal(trained(**sound).logits)
