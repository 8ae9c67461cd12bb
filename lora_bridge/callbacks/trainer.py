"""The callback for transformers' Trainer, and for the trainers that derive from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

from ..adapter.adapter import Adapter
from ..common.errors import LiveModelError
from ..common.lazy import torch
from ..common.ranks import Ranks
from ..conversion.options import base_config_of, is_peft_model
from ..tools.peft.live import live_state
from .pushing import PushCallback


class _Context(NamedTuple):
    model: Any
    state: Any


class PushFromTrainer(PushCallback):
    """Keeps servers at the latest step of transformers' or TRL's trainer. Add it on every rank.

    It copies the adapter at the step, and sends it while training goes on. `latest` is the last `PushedStep`.

    >>> callback = lora_bridge.PushFromTrainer("http://localhost:8000", name="policy-{step}", every=10)
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Push what training starts or resumes from."""
        if not is_peft_model(model):
            raise LiveModelError("the trainer's model has no adapter to push", "Give the trainer a LoraConfig.")
        self._begun = None
        self._push_and_wait(_Context(model, state), state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Push if that is due."""
        self._at_step(_Context(model, state), state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Push if that is due."""
        self._at_save(_Context(model, state), state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Push the last step, unless the trainer has gone back to an earlier one, and wait."""
        context = _Context(model, state)
        if args.load_best_model_at_end and state.best_global_step not in (None, state.global_step):
            self._collect(context, waits=True)
        else:
            self._push_and_wait(context, state.global_step)

    def __getattr__(self, event: str) -> Callable[..., None]:
        """Other events are passed over. Deriving from TrainerCallback would do that too, but imports transformers."""
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *_, **__: None

    @cached_property
    def _buffers(self) -> dict[str, torch.Tensor]:
        return {}

    def _copy(self, context: _Context, ranks: Ranks) -> Callable[[], Adapter] | None:
        state = live_state(context.model)
        if ranks.index:
            return None
        for key, tensor in state.tensors.items():
            if key not in self._buffers or self._buffers[key].shape != tensor.shape:
                self._buffers[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._buffers[key].copy_(tensor)
        return partial(state._replace(tensors={key: self._buffers[key] for key in state.tensors}).read, self._reading)

    def _vocabulary(self, context: _Context) -> int:
        return int(base_config_of(context.model).get_text_config().vocab_size)

    def _log_probabilities(self, context: _Context, ranks: Ranks, ids: torch.Tensor, with_adapter: bool) -> Any:
        ids = ids.to(next(context.model.parameters()).device)
        with _evaluating(context.model, with_adapter):
            logits = context.model(input_ids=ids, use_cache=False).logits[:, :-1]
        return logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None].to(logits.device))[..., 0].tolist()

    def _log_k3(self, context: _Context, step: int, k3: float) -> None:
        context.state.log_history.append({"push/k3": k3, "step": step})


@contextmanager
def _evaluating(model: Any, with_adapter: bool) -> Iterator[None]:
    """PEFT's own switch would also change which parameters are trained."""
    modes = {module: module.training for module in model.modules()}
    layers = [] if with_adapter else [module for module in modes if vars(module).get("_disable_adapters") is False]
    model.eval()
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
        for module, mode in modes.items():
            module.training = mode
