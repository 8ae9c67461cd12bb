"""A published fine-tune, extracted by us and by real mergekit. PEFT runs both adapters."""

import subprocess
import sys
import warnings

import peft
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import lora_bridge

pytestmark = pytest.mark.suite("mergekit")

BASE, TUNED = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {
    "Why is the sky blue?": "Air scatters short waves of light the most, so blue reaches us from all sides.",
    "Write a function that adds two numbers.": "Here it is in Python:\n\ndef add(a, b):\n    return a + b",
    "Give me three tips for sleeping well.": "Keep regular hours, darken the room, and avoid late coffee.",
    "What is 12 times 12?": "12 times 12 is 144. You can check it by adding 120 and 24.",
    "Translate 'good morning' into French.": "In French, you would say 'bonjour'. It is used until the evening.",
    "Rewrite this politely: send the file now.": "Could you please send me the file when you have a moment? Thank you.",
}


@pytest.mark.parametrize("rank", [16, 64])
def test_our_kl_is_within_two_percent_of_mergekits(rank, tmp_path):
    base, tuned = (snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]) for name in (BASE, TUNED))
    tokenizer = AutoTokenizer.from_pretrained(tuned)
    chats = (
        [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
        for asked, said in QUESTIONS.items()
    )
    tokens = [tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True) for chat in chats]

    def log_probabilities(folder, adapter=None):
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
            return torch.cat([model(**chat).logits[0].log_softmax(-1) for chat in tokens])

    done = lora_bridge.extract(tuned, tmp_path / "ours", model=base, to="peft", rank=rank)
    flags = ["--model", tuned, "--base-model", base, "--out-path", tmp_path / "mergekit", "--max-rank", str(rank)]
    subprocess.run([sys.executable, "-m", "mergekit.scripts.extract_lora", *flags, "--quiet"], check=True)
    expected = log_probabilities(tuned)
    bare, ours, theirs = (
        float(
            torch.nn.functional.kl_div(
                log_probabilities(base, adapter), expected, log_target=True, reduction="batchmean"
            )
        )
        for adapter in (None, done.path, tmp_path / "mergekit")
    )
    print(*done.summary(), f"KL to the tuned model: base {bare:.4f}, ours {ours:.4f}, mergekit {theirs:.4f}", sep="\n")
    assert ours <= 1.02 * theirs and ours < bare
