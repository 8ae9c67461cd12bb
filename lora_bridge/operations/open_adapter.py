"""Opening an adapter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..adapter import Adapter
from ..adapter.adapter import ExpertPacking, LayerNumbering, Orientation, RowOrder
from ..common.lazy import torch
from ..conversion.options import ConfigLike, ExpertFc2, ModelLike, ReadOptions
from ..errors import Allowance
from ..formats.opening import AdapterLike, open_one


def open_adapter(
    source: AdapterLike | Mapping[str, torch.Tensor],
    config: ConfigLike | None = None,
    *,
    model: ModelLike | None = None,
    exclude: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    orientation: Orientation | None = None,
    packing: ExpertPacking | None = None,
    row_order: RowOrder | None = None,
    source_alpha: float | None = None,
    source_tp: int | None = None,
    source_etp: int | None = None,
    expert_fc2: ExpertFc2 | None = None,
    layer_numbering: LayerNumbering | None = None,
    allow: Sequence[Allowance] | None = None,
) -> Adapter:
    """Open an adapter in any format that we read, and hold its shapes against the model. No value is read yet.

    Most adapters need no keyword. A refusal names the one that it needs.

    Args:
        source: A folder, a weights file in one, a training run, a hub id, a PeftModel, or a state dict.
        config: The adapter's config, as a LoraConfig or a dict. A state dict needs it.
        model: The base model: a folder, a config.json, a hub id, or its config as an object or a dict. By default,
            the one that the adapter names, or a PeftModel's own.
        exclude: What to leave out, as whole dotted segments of a name. `*` is a wildcard, and `layers.0-11` a range.
        include: Leave out all that none of these patterns names.
        orientation: Of fused experts, where their shapes are square and so do not prove it.
        packing: Of the B of fused experts. PEFT's is "rank-major", and Unsloth's was "by-expert".
        row_order: Of gated queries and of gpt-oss's gate and up, in a file that PEFT did not write.
        source_alpha: The alpha that training used, where the adapter does not record it.
        source_tp: The tensor parallel size that saved a Bridge checkpoint, if its chunks were joined since.
        source_etp: The same for the expert tensor parallel size.
        expert_fc2: Where Bridge 0.8 computes an expert's second linear wrongly: whether the adapter means what it
            computed ("as-trained") or `B · A` ("as-stored").
        layer_numbering: Of a Megatron checkpoint that does not show it: "hf" if a layer is one of transformers', and
            "hybrid" if its attention and its MLP each count as one.
        allow: The kinds of refusal to override, such as "missing-layers". Each of them names its kind.

    Raises:
        LoraBridgeError: With everything that is wrong, by name.

    >>> lora_bridge.open_adapter("adapter", model="base")
    <Adapter: peft, qwen3_moe, 12 modules>
    """
    return open_one(source, ReadOptions.pick(locals()), config)
