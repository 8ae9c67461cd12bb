"""Megatron-Bridge's real LoRA, and its trainer's real save and load, on chunks of `bridge_model` or `megatron_model`.

Every rank must make each call.
"""

import dataclasses
import multiprocessing

import torch

from tests.judges import bridge_import  # noqa: F401

# isort: split
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.peft.canonical_lora import CanonicalLoRA
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.peft.utils import create_peft_hook, load_peft_adapter_checkpoint
from megatron.bridge.training import checkpointing, config
from megatron.bridge.training.state import GlobalState
from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.optimizer import FP32Optimizer
from megatron.core.process_groups_config import ProcessGroupCollection

# Older releases spawn a process for a queue at each save, and it takes ten seconds to import Megatron again.
torch.multiprocessing.get_context = lambda _=None: multiprocessing.get_context("fork")

KINDS = {"LoRA": LoRA, "CanonicalLoRA": CanonicalLoRA}


def apply(chunks, kind="LoRA", **settings):
    """Freeze the chunks and add trainable adapters. `settings` are the fields of Bridge's class."""
    return apply_peft(chunks, KINDS[kind](**settings))


def apply_peft(chunks, peft):
    chunks = create_peft_hook(peft)(chunks)
    for chunk in chunks:
        chunk.peft = peft
        chunk.eval()  # in training mode, MoE with TP demands sequence parallelism, which needs TE's norms
    return chunks


def save(chunks, folder, optimizer=None, step=1):
    """Write `folder/iter_N` and the tracker files. With a Megatron optimizer, add its state and the RNG's."""
    resumable = optimizer is not None
    state = _trainer_state(chunks, save=str(folder), save_optim=resumable, save_rng=resumable)
    state.train_state.step = step
    checkpointing.save_checkpoint(state, chunks, optimizer, None, 0, pg_collection=_groups())


def load(chunks, iteration_folder):
    """Fill the adapters the way that verl's `adapter_path` does. This reads no run_config.yaml."""
    load_peft_adapter_checkpoint(chunks, iteration_folder, chunks[0].peft, pg_collection=_groups())


def resume(chunks, folder, with_optimizer=False, **checkpoint_settings):
    """Fill the adapters the way that the trainer does with `checkpoint.load=folder`. Returns the step it resumes at."""
    state = _trainer_state(chunks, load=str(folder), **checkpoint_settings)
    reconfigure_num_microbatches_calculator(rank=0, global_batch_size=1, micro_batch_size=1, data_parallel_size=1)
    adam = torch.optim.AdamW([weight for chunk in chunks for weight in chunk.parameters() if weight.requires_grad])
    optimizer = FP32Optimizer(adam, OptimizerConfig(), init_state_fn=None) if with_optimizer else None
    return checkpointing.load_checkpoint(state, chunks, optimizer, None, pg_collection=_groups())[0]


def _groups():
    return ProcessGroupCollection.use_mpu_process_groups()


def _provider_of(config):
    fields = [field.name for field in dataclasses.fields(GPTModelProvider) if field.init and field.name in vars(config)]
    return GPTModelProvider(**{name: vars(config)[name] for name in fields})


def _trainer_state(chunks, **checkpoint_settings):
    state = GlobalState()
    state.cfg = config.ConfigContainer(
        model=getattr(chunks[0], "recipe", None) or _provider_of(chunks[0].config),
        peft=chunks[0].peft,
        checkpoint=config.CheckpointConfig(**checkpoint_settings),
        train=config.TrainingConfig(),
        optimizer=config.OptimizerConfig(),
        scheduler=config.SchedulerConfig(),
        logger=config.LoggerConfig(),
        tokenizer=config.TokenizerConfig(),
        dataset=None,
    )
    return state
