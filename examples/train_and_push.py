"""A whole loop: Megatron-Bridge trains at TP2 and EP2, and a running server gets each step and is held to it.

    torchrun --nproc-per-node 2 -m examples.train_and_push BASE URL SHARED

BASE is the folder that the server at URL was started on, and SHARED is one that it can read too. This runs on CPUs, in
the environment that `./dev bridge` builds. `tests.judges` makes the tiny Megatron model that a recipe would make for a
real one.
"""

import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import lora_bridge
from tests.judges import bridge_lora, bridge_model, megatron_model, tiny_models

base, url, shared = sys.argv[1:]
tokens = torch.tensor(tiny_models.TOKENS)

dist.init_process_group("gloo")
model = bridge_model.build(AutoModelForCausalLM.from_pretrained(base), tp=2, ep=2)
model = bridge_lora.apply(model, dim=8, alpha=16, share_expert_adapters=False)
# With TP = EP = the world's size, no LoRA weight has a replica, so a plain optimizer will do.
optimizer = torch.optim.AdamW([p for p in model[0].parameters() if p.requires_grad], lr=0.003)


def log_probabilities():
    return megatron_model.logits(model, tokens)[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def report(when, found):
    print(f"{when}: {found.verdict}, K3 {found.k3:.1e} beside {found.bare_k3:.1e} for the bare model")


with torch.no_grad(), model[0].peft.disable_adapter(model):
    bare = log_probabilities()

for step in (1, 2):
    (-log_probabilities().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        trainers = {"input_ids": tokens, "logprobs": log_probabilities(), "base_logprobs": bare}
    adapter = lora_bridge.from_megatron(model, model=base)  # every rank calls it, and the first gets it
    if adapter is not None:
        if step > 1:
            report(f"step {step}, before its push", lora_bridge.verify(adapter, url, name="policy", against=trainers))
        lora_bridge.push(adapter, url, name="policy", through=shared)
        report(f"step {step}, after its push", lora_bridge.verify(adapter, url, name="policy", against=trainers))

dist.barrier()
dist.destroy_process_group()
