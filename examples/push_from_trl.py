"""TRL fine-tunes an adapter, and one added line keeps a running server at its latest step.

    python examples/push_from_trl.py BASE URL OUT

BASE is the model that the server at URL was started on. The checkpoints go to OUT.
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import lora_bridge

base, url, out = sys.argv[1:]
texts = Dataset.from_dict({"text": ["the sampler has the latest step", "the latest step has the sampler"] * 4})
on_any_machine = {"bf16": False, "use_cpu": True, "model_init_kwargs": {"experts_implementation": "eager"}}
settings = SFTConfig(out, max_steps=4, learning_rate=0.01, **on_any_machine)
lora = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj", "down_proj"])
trainer = SFTTrainer(base, settings, train_dataset=texts, peft_config=lora)

trainer.add_callback(lora_bridge.PushFromTrainer(url, name="policy", every=2, verify=True))  # the added line

trainer.train()
