"""Train a tiny MoE adapter with PEFT, convert it to Megatron's form and back, and check it.

python examples/train_with_peft.py OUT
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import lora_bridge

out = Path(sys.argv[1]).absolute()
torch.manual_seed(0)
sizes = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **experts)).save_pretrained(out / "base")


def base():
    return Qwen3MoeForCausalLM.from_pretrained(out / "base", experts_implementation="eager")


targets = {"target_modules": ["q_proj", "v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
model = get_peft_model(base(), LoraConfig(r=4, lora_alpha=16, **targets))
tokens = torch.randint(64, (4, 16))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
for step in range(5):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
model.save_pretrained(out / "trained")

there = lora_bridge.convert(out / "trained", out / "megatron", to="megatron", tp=2, ep=2)
back = lora_bridge.convert(out / "megatron", out / "back", to="peft")
print(f"there: {there.kept}; back: {back.kept}")
print("check passes:", lora_bridge.check(out / "back").ok)
print("same update:", lora_bridge.diff(out / "trained", out / "megatron").same)
reloaded = PeftModel.from_pretrained(base(), out / "back")
print("same logits:", torch.equal(reloaded(input_ids=tokens).logits, model.eval()(input_ids=tokens).logits))
