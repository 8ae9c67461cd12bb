"""From PEFT into Megatron-Bridge, a few optimizer steps at TP2 and EP2, and out in vLLM's format.

    torchrun --nproc-per-node 2 -m examples.train_in_megatron OUT

It runs on CPUs, in the environment that `./dev bridge` builds. `tests.judges` makes the tiny Megatron model that a
recipe would make for a real one.
"""

import sys

import torch
import torch.distributed as dist

import lora_bridge
from tests.judges import bridge_lora, bridge_model, megatron_model, peft_loader, tiny_models
from tests.support import case

start, out = case("qwen3_moe-all"), sys.argv[1]
base, tokens = tiny_models.build(start.base), torch.tensor(tiny_models.TOKENS)


def log_probabilities(logits):
    return logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])


def k3(trainer, adapter):
    """The usual estimate of KL divergence in RL, between Megatron and transformers with the adapter."""
    gap = (log_probabilities(tiny_models.logits(peft_loader.load(base, adapter, strict=False))) - trainer).double()
    return (gap.expm1() - gap).mean()


dist.init_process_group("gloo")
first = dist.get_rank() == 0
# q, k and v each have an A of rank 3, so linear_qkv needs rank 9, and TP must divide it.
model = bridge_lora.apply(bridge_model.build(base, tp=2, ep=2), dim=10, alpha=20, share_expert_adapters=False)
lora_bridge.load_into_megatron(model, start.folder, model=start.base)

# With TP = EP = the world's size, no LoRA weight has a replica, so a plain optimizer will do.
optimizer = torch.optim.AdamW([p for p in model[0].parameters() if p.requires_grad], lr=0.003)
for step in range(4):
    loss = -log_probabilities(megatron_model.logits(model, tokens)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if first:
        print(f"step {step}: loss {loss.item():.3f}")

trained = log_probabilities(megatron_model.logits(model, tokens)).detach()
adapter = lora_bridge.from_megatron(model)
if first:
    print(lora_bridge.convert(adapter, out, to="vllm").next_step)
    print(f"K3 to the exported adapter: {k3(trained, out):.2e}")
    print(f"K3 to the adapter that it started from: {k3(trained, start.folder):.2e}")
dist.barrier()
dist.destroy_process_group()
