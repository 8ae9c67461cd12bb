"""verl 0.9.1's own config, and its own code for building the LoRA and loading an adapter into it.

The rest of verl is mocked. Its engine's choices that need a GPU, such as flash attention, are left out.
"""

import importlib
import importlib.util
import subprocess
from pathlib import Path
from types import SimpleNamespace

import hydra
from omegaconf import OmegaConf

from tests.judges import bridge_model, partial_import

CONFIGS = Path(importlib.util.find_spec("verl").origin).parent / "trainer" / "config"


def config_with(overrides):
    """`actor_rollout_ref`, after a shell has passed this text to verl's command."""
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {overrides}"], capture_output=True, text=True, check=True)
    with hydra.initialize_config_dir(str(CONFIGS), version_base=None):
        return hydra.compose("ppo_megatron_trainer", words.stdout.split("\0")[:-1]).actor_rollout_ref


def build(config):
    """This rank's chunks, as verl's actor has them before its first step. Every rank must call it."""
    real = ["verl.workers.config.megatron_peft", "verl.utils.megatron_utils", "verl.utils.megatron_peft_utils"]
    partial_import.only(real, of=["verl"])
    megatron_peft, megatron_utils, _ = map(importlib.import_module, real)
    engine = config.actor.megatron
    settings = OmegaConf.to_container(engine.override_transformer_config)
    del settings["attention_backend"]
    recipe = bridge_model.Recipe(
        config.model.path,
        tp=engine.tensor_model_parallel_size,
        ep=engine.expert_model_parallel_size,
        pp=engine.pipeline_model_parallel_size,
        etp=engine.expert_tensor_parallel_size or engine.tensor_model_parallel_size,
        as_provider=True,
        **settings,
    )
    recipe.model.finalize()
    lora = OmegaConf.to_container(config.model.lora)
    chunks, _ = megatron_utils.make_megatron_module(
        megatron_utils.McoreModuleWrapperConfig(wrap_with_ddp=False),
        recipe.model,
        SimpleNamespace(hidden_size=recipe.model.hidden_size),
        bridge=recipe,
        provider=recipe.model,
        peft_cls=megatron_peft.get_peft_cls(SimpleNamespace(lora=lora), recipe, recipe.model),
        peft_config=lora,
    )
    for chunk in chunks:
        getattr(chunk, "language_model", chunk).unpadded_vocab_size = recipe.model.vocab_size
    return [chunk.eval() for chunk in chunks]
