"""Opening an adapter."""

from collections.abc import Mapping
from typing import Unpack

from ..adapter.adapter import Adapter
from ..common.lazy import torch
from ..conversion.options import ConfigLike, ReadOptions, pick
from ..conversion.public import public
from ..sources.opening import AdapterLike, open_one


@public
def open_adapter(
    source: AdapterLike | Mapping[str, "torch.Tensor"],
    config: ConfigLike | None = None,
    **options: Unpack[ReadOptions],
) -> Adapter:
    """Open an adapter in any format that we read, and hold its shapes against the model. No value is read yet.

    Most adapters need no keyword. A refusal names the one that it needs.

    Args:
        source: A folder, a weights file in one, a training run, a hub id, a PeftModel, or a state dict.
        config: The adapter's config, as a LoraConfig or a dict. A state dict needs it.
        **options: Those of `ReadOptions`.

    Raises:
        LoraBridgeError: With everything that is wrong, by name.

    >>> lora_bridge.open_adapter("adapter", model="base")
    <Adapter: peft, qwen3_moe, 12 modules>
    """
    return open_one(source, pick(ReadOptions, options), config)
