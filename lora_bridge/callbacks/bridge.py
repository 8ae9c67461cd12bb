"""The callback for Megatron-Bridge's training loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from ..adapter.adapter import Adapter
from ..common.errors import UsageError
from ..common.lazy import torch
from ..common.messages import option
from ..common.ranks import Ranks
from ..conversion.options import without
from ..operations.from_megatron import Wholes, gather, recorded_base
from .pushing import PushCallback

_READING_OPTIONS = ("model", "expert_fc2", "exclude", "allow")


class PushFromBridge(PushCallback):
    """Keeps servers at the latest step of Megatron-Bridge. Pass it in `callbacks`, on every rank.

    It gathers the adapter at the step, and sends it while training goes on. `latest` is the last `PushedStep`.

    >>> callback = lora_bridge.PushFromBridge("http://localhost:8000", name="policy-{step}", every="save")
    """

    def on_train_start(self, context: Any) -> None:
        """Push what training starts or resumes from."""
        if unused := without(self._reading, *_READING_OPTIONS):
            raise UsageError(f"{option(next(iter(unused)))} has no meaning for a live Megatron model")
        if self._verifies and context.state.cfg.model.context_parallel_size > 1:
            raise UsageError(f"{option('verify')} cannot run a model with context parallelism", "Leave it out.")
        self._begun = None
        self._wrapped_chunks = context.model  # at a save, Bridge passes them without their DDP
        self._push_and_wait(context, context.state.train_state.step)

    def on_train_step_end(self, context: Any) -> None:
        """Push if that is due. Bridge counts the step only afterwards."""
        self._at_step(context, context.state.train_state.step + 1)

    def on_checkpoint_save(self, context: Any) -> None:
        """Push if that is due. After an asynchronous save, the model may be some steps further."""
        self._at_save(context, context.state.train_state.step)

    def on_train_end(self, context: Any) -> None:
        """Push the last step, and wait."""
        self._push_and_wait(context, context.state.train_state.step)

    @cached_property
    def _buffers(self) -> Wholes:
        return {}

    def _copy(self, context: Any, ranks: Ranks) -> Callable[[], Adapter] | None:
        from megatron.bridge.training import train

        ddp, optimizer = context.state.cfg.ddp, context.state.cfg.optimizer
        # With that overlap, a rank has only its own share of the step's update until the next forward pass.
        if ddp.overlap_param_gather and optimizer.use_distributed_optimizer and not ddp.use_megatron_fsdp:
            train.force_param_sync(self._wrapped_chunks, context.optimizer)
        base = self._reading.get("model") or recorded_base(context.state.cfg.model)
        adapter = gather(context.model, base, ranks.members[0], without(self._reading, "model"), ranks, self._buffers)
        return (lambda: adapter) if adapter else None

    def _vocabulary(self, context: Any) -> int:
        return int(context.state.cfg.model.vocab_size)

    def _log_probabilities(self, context: Any, ranks: Ranks, ids: torch.Tensor, with_adapter: bool) -> Any:
        from megatron.core.pipeline_parallel import get_forward_backward_func

        chunks, config = context.model, context.state.cfg.model
        ids = ids.to(next(chunks[0].parameters()).device)
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        inputs: dict[str, Any] = {
            "input_ids": ids,
            "labels": ids.roll(-1, 1),
            "loss_mask": torch.ones_like(ids).float(),
        }
        inputs["position_ids"] = None if config.position_embedding_type == "mrope" else positions  # that finds its own

        def forward(_: Any, chunk: Any) -> tuple[Any, Callable[..., Any]]:
            return chunk(**inputs, attention_mask=None), lambda losses, **_: losses

        was_training = chunks[0].training
        for chunk in chunks:
            chunk.eval()
        try:
            with nullcontext() if with_adapter else context.state.cfg.peft.disable_adapter(chunks):
                losses = get_forward_backward_func()(
                    forward_step_func=forward,
                    data_iterator=[None] * len(chunks),
                    model=chunks,
                    num_microbatches=config.pipeline_model_parallel_size,  # the least that every schedule takes
                    seq_length=ids.shape[1],
                    micro_batch_size=len(ids),
                    forward_only=True,
                    collect_non_loss_data=True,
                )
        finally:
            for chunk in chunks:
                chunk.train(was_training)
        on_last_stage = (-losses[0][:, :-1].float()).clamp(max=0).tolist() if losses else None
        return next(filter(None, ranks.together(lambda: on_last_stage)))

    def _log_k3(self, context: Any, step: int, k3: float) -> None:
        if writer := context.state.tensorboard_logger:
            writer.add_scalar("push/k3", k3, step)
        if writer := context.state.wandb_logger:
            writer.log({"push/k3": k3}, context.state.train_state.step)  # it drops a step that is past
