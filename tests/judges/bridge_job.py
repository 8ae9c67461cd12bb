"""A training job from Megatron-Bridge's own PEFT recipe for Qwen3.5-MoE, with its MTP layer and its vision tower.

It takes the steps of Bridge's `setup` that concern the model: the base's loading, the LoRA, the optimizer and the
checkpoint. The data are the test's, and so is the loop unless it calls `run`. Every rank must make each call.
"""

import sys
from unittest.mock import patch

import torch

from tests.judges import bridge_import, bridge_model, mamba_cpu, megatron_cpu

sys.modules["megatron.bridge"].AutoBridge = bridge_model.AutoBridge
for _package in (["recipes"], ["recipes", "utils"], ["recipes", "qwen_vl"], ["recipes", "qwen_vl", "h100"]):
    bridge_import.skip_init(*_package)

# isort: split
from megatron.bridge.recipes.qwen_vl.h100 import qwen35_vl  # noqa: E402
from megatron.bridge.training import checkpointing, setup, train  # noqa: E402
from megatron.bridge.training.callbacks import normalize_callbacks  # noqa: E402
from megatron.bridge.training.state import GlobalState  # noqa: E402
from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import finalize_model_grads  # noqa: E402
from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.utils import get_model_config  # noqa: E402

train.get_tensor_shapes_adjust_fn_for_distillation = lambda *_, **__: None  # as ModelOpt's, with no teacher


def stock_recipe(base, run):
    """`cfg`, with what a user changes: the model, the folders and EP 2. The rest makes it run on a CPU."""
    megatron_cpu.install()
    mamba_cpu.install()
    tiny = bridge_model.AutoBridge.from_hf_pretrained(str(base))
    with patch.object(bridge_model.AutoBridge, "from_hf_pretrained", lambda *_, **__: tiny):
        cfg = qwen35_vl.qwen35_vl_35b_a3b_peft_4gpu_h100_bf16_config()
    cfg.checkpoint.pretrained_checkpoint = str(base)
    cfg.checkpoint.save = cfg.checkpoint.load = str(run)
    cfg.model.expert_model_parallel_size = 2
    on_cpu = {"recompute_granularity": None, "recompute_method": None, "recompute_num_layers": None}
    on_cpu |= {"gdn_pre_gated_delta_rule_fusion": False}
    for name, value in (bridge_model.ON_CPU | on_cpu).items():
        if hasattr(cfg.model, name):
            setattr(cfg.model, name, value)
    cfg.optimizer.bf16, cfg.optimizer.params_dtype = False, torch.float32
    cfg.optimizer.use_distributed_optimizer = cfg.ddp.use_distributed_optimizer = False
    cfg.optimizer.clip_grad, cfg.optimizer.lr, cfg.scheduler.lr_warmup_iters = 0.0, 0.01, 0
    cfg.checkpoint.async_save, cfg.logger.tensorboard_dir = False, None
    cfg.checkpoint.save_rng = False  # that is CUDA's
    return cfg


class Job:
    """Making it starts or resumes the job, as the trainer would."""

    def __init__(self, cfg):
        model = cfg.model
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            model.tensor_model_parallel_size,
            expert_model_parallel_size=model.expert_model_parallel_size,
            expert_tensor_parallel_size=model.expert_tensor_parallel_size,
        )
        reconfigure_num_microbatches_calculator(rank=0, global_batch_size=1, micro_batch_size=1, data_parallel_size=1)
        self.state, self.groups = GlobalState(), ProcessGroupCollection.use_mpu_process_groups()
        self.state.cfg = cfg
        cfg.ddp.finalize()
        cfg.optimizer.finalize()
        cfg.scheduler.lr_warmup_steps, cfg.scheduler.lr_decay_steps, cfg.scheduler.wd_incr_steps = 0, 1000, 1000
        hook = setup._create_peft_pre_wrap_hook(cfg, self.state)
        setup._register_setup_pre_wrap_hook(model, hook, setup_hook_name="peft")
        self.chunks = setup._build_distributed_model(cfg, self.groups)
        self.optimizer, self.scheduler = setup.setup_optimizer(cfg.optimizer, cfg.scheduler, self.chunks)
        if setup._should_load_checkpoint(cfg, checkpointing.create_checkpoint_manager(cfg.checkpoint)):
            cfg.checkpoint.finetune = False
            checkpointing.load_checkpoint(
                self.state, self.chunks, self.optimizer, self.scheduler, pg_collection=self.groups
            )

    @property
    def step(self):
        return self.state.train_state.step

    def _forward(self, inputs, **more):
        return self.chunks[0](**inputs, position_ids=None, attention_mask=None, **more)

    @torch.no_grad()
    def logits(self, inputs):
        self.chunks[0].eval()
        whole = tensor_parallel.gather_from_tensor_model_parallel_region(self._forward(inputs))
        return whole[..., : self.state.cfg.model.vocab_size]

    def train(self, inputs, steps):
        """On the next token's loss, to which Megatron adds that of the MTP layer."""
        ids = inputs["input_ids"]
        self.chunks[0].train()
        for _ in range(steps):
            self.chunks[0].zero_grad_buffer()
            self.optimizer.zero_grad()
            self._forward(inputs, labels=ids.roll(-1, 1), loss_mask=torch.ones_like(ids).float()).mean().backward()
            finalize_model_grads(self.chunks, pg_collection=self.groups)
            self.optimizer.step()
            self.scheduler.step(1)
            self.state.train_state.step += 1

    def run(self, ids, steps, callbacks=None):
        """Bridge's own training loop, as `finetune` enters it."""
        cfg = self.state.cfg
        cfg.train.train_iters, cfg.train.micro_batch_size, cfg.model.seq_length = steps, len(ids), ids.shape[1]
        cfg.train.global_batch_size, cfg.data_parallel_size = len(ids) * self.groups.dp.size(), self.groups.dp.size()
        cfg.logger.skip_train_metrics_log = True  # they are of a GPU's memory and speed
        cfg.model.ffn_hidden_size = cfg.model.ffn_hidden_size or 1  # only its count of operations reads that
        cfg.dataset.dataloader_type, self.state.train_state.do_train = "single", True
        setup._update_model_config_funcs(
            self.chunks, get_model_config(self.chunks[0]), cfg.ddp, self.optimizer, pg_collection=self.groups
        )

        def forward_step(data, model):
            losses = model(
                ids,
                position_ids=None,
                attention_mask=None,
                labels=ids.roll(-1, 1),
                loss_mask=torch.ones_like(ids).float(),
            )
            return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach().view(1)})

        manager = checkpointing.create_checkpoint_manager(cfg.checkpoint)
        train.train(
            forward_step,
            self.chunks,
            self.optimizer,
            self.scheduler,
            None,
            None,
            self.state,
            manager,
            self.groups,
            callback_manager=normalize_callbacks(callbacks),
        )

    def save(self):
        checkpointing.save_checkpoint(
            self.state, self.chunks, self.optimizer, self.scheduler, 0, pg_collection=self.groups
        )
