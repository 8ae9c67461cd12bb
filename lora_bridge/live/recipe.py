"""`set_up_recipe`: one of Bridge's recipes, started from an adapter with no checkpoint in between."""

from __future__ import annotations

from typing import Any

from ..adapter.compact import compact
from ..conversion.options import ModelLike, WriteOptions
from ..conversion.public import public
from ..formats.megatron.bridge.recipe import recipe_for
from ..formats.opening import AdapterLike
from .load import load_into_megatron, open_for_loading


@public
def set_up_recipe(cfg: Any, adapter: AdapterLike, *, model: ModelLike | None = None) -> None:
    """Make one of Megatron-Bridge's recipes train on from an adapter. Call it after all other changes to the recipe.

    It sets `cfg.peft` to the least LoRA that holds the adapter, and has the model filled once Bridge has built it. A
    job that has a checkpoint of its own resumes from that, and is not filled.

    Args:
        cfg: The recipe's `ConfigContainer`.
        adapter: A folder, a file, a hub id, a PeftModel or an open adapter.
        model: The base model's folder, hub id or config, if the adapter does not name it.

    >>> lora_bridge.set_up_recipe(cfg, "adapter")
    """
    from megatron.bridge.package_info import __version__ as bridge_version
    from megatron.bridge.peft.utils import create_peft
    from megatron.bridge.training.utils.checkpoint_utils import checkpoint_exists

    opened = open_for_loading(adapter, model, fold=False)
    layout = WriteOptions(tp=cfg.model.tensor_model_parallel_size, bridge_version=bridge_version)
    recipe = recipe_for(compact(opened), layout, held=opened.extras)
    cfg.peft = create_peft({"type": recipe.choice.type, **recipe.lora})
    for name, value in recipe.model.items():
        setattr(cfg.model, name, value)
    if recipe.new_base:
        cfg.checkpoint.pretrained_checkpoint = recipe.pretrained_checkpoint
        record = getattr(cfg.model, "extra_checkpoint_metadata", None) or vars(cfg.model)
        record.update(hf_model_id=recipe.new_base, hf_model_revision=None)
    if checkpoint_exists(cfg.checkpoint.save):
        cfg.checkpoint.load = cfg.checkpoint.save

    def fill(chunks: Any) -> Any:
        # A resumed job needs it too if its own checkpoint lacks the routers' biases. The trainer loads the rest later.
        if opened.extras or not checkpoint_exists(cfg.checkpoint.load):
            load_into_megatron(chunks, opened)
        return chunks

    if hasattr(cfg.model, "post_wrap_hooks"):  # a builder's config
        cfg.model.post_wrap_hooks.append(fill)
    else:
        cfg.model.register_post_wrap_hook(fill)
