"""Megatron-Bridge trains its own recipe for Qwen3.5-MoE, and one added line keeps a running server at its latest step.

    torchrun --nproc-per-node 2 -m examples.push_from_bridge BASE URL OUT

BASE is the folder that the server at URL was started on, and the checkpoints go to OUT. This runs on CPUs, in the
environment that `./dev bridge` builds, where `Job.run` enters Bridge's training loop. On GPUs, the last line is
`finetune(cfg, forward_step, callbacks=callbacks)`.
"""

import sys

import torch
import torch.distributed as dist

import lora_bridge
from tests.judges import bridge_job, tiny_models

base, url, out = sys.argv[1:]
dist.init_process_group("gloo")
cfg = bridge_job.stock_recipe(base, out)

callbacks = [lora_bridge.PushFromBridge(url, name="policy", every=2, verify=True, exclude=["vision_model"])]  # added

bridge_job.Job(cfg).run(torch.tensor(tiny_models.TOKENS), steps=3, callbacks=callbacks)
dist.destroy_process_group()
