"""What vLLM's class for each model type does with an adapter, and with base weights.

`./dev servers` writes model_types.json from what vLLM's loader does. What only a forward pass shows is written here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from ...adapter.permutations import ROTARY_HALVES, Permutation
from ...architectures.derived.assembling import CHATGLM_MODULES, CUT_MODULES
from ...architectures.spec import ModelSpec
from ...conversion.survey import Survey, architecture, row_of
from ...conversion.verdict import Support

RECORD = Path(__file__).with_suffix(".json")


class VllmClass(Survey, frozen=True):
    """One of vLLM's model classes. A module outside the layers goes by its full name.

    Attributes:
        fused_experts: It wants PEFT's fused experts, and not a pair for each expert.
        tower: It can adapt its vision or audio tower and their connector, with `--enable-tower-connector-lora`.
        classifier: The head that an adapter may replace when the model is served as a classifier, if that was seen.
        stacks: What may stand before a layer's number in a key.
        renames: Its names for the modules that it does not find under the checkpoint's.
        packs: The modules whose weights it holds as one.
        cuts: The modules that it wants a pair for each projection of. No survey fills this in.
    """

    fused_experts: bool = False
    tower: bool = False
    classifier: str = ""
    stacks: tuple[str, ...] = ()
    renames: dict[str, str] = msgspec.field(default_factory=dict)
    packs: tuple[tuple[str, ...], ...] = ()
    cuts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reload:
    """How a class's `load_weights` takes new base weights.

    Attributes:
        stacked_weights: It takes the experts of a layer as one tensor.
        wraps_weights: With LoRA enabled, it wants `.base_layer` in the name of every linear.
    """

    stacked_weights: bool = True
    wraps_weights: bool = False


@dataclass(frozen=True)
class EngineFacts:
    """What vLLM's engine has shown of a model type, on which it has given PEFT's log-probabilities.

    Attributes:
        ignores_router: It loads an adapter for the router, but its forward pass does not use that.
        weights_expert_inputs: The router's score multiplies an expert's input. The experts' LoRA takes it to multiply
            the output, so gate and up miss the score, and down has it twice. The score differs from token to token,
            and so no file can make up for that.
        permutation: The order that it gives the base's rows for its rotary kernel, and not an adapter's.
        classifies: Its pooling runner has given PEFT's class scores, with the adapter's own head.
        sees_images: It has scored an image, with an adapter on each linear module of the tower.
        ignores_tower_qkv: There, it passed over the adapter of attention's inputs.
        reload: Given if it has reloaded its weights from a stream of ours.
    """

    ignores_router: bool = False
    weights_expert_inputs: bool = False
    permutation: Permutation | None = None
    classifies: bool = False
    sees_images: bool = False
    ignores_tower_qkv: bool = False
    reload: Reload | None = None


# By model type. One that has no row is unproved.
PROVED: Mapping[str, EngineFacts] = {
    "afmoe": EngineFacts(),
    "arcee": EngineFacts(),
    "cohere": EngineFacts(),
    "cohere2": EngineFacts(),
    "deepseek_v2": EngineFacts(ignores_router=True),
    "deepseek_v3": EngineFacts(
        ignores_router=True, classifies=True, reload=Reload(stacked_weights=False, wraps_weights=True)
    ),
    "dots1": EngineFacts(ignores_router=True),
    "ernie4_5": EngineFacts(),
    "ernie4_5_moe": EngineFacts(),
    "exaone4": EngineFacts(),
    "exaone_moe": EngineFacts(ignores_router=True),
    "falcon_h1": EngineFacts(),
    "flex_olmo": EngineFacts(ignores_router=True),
    "gemma": EngineFacts(),
    "gemma2": EngineFacts(),
    "gemma3": EngineFacts(),
    "gemma3_text": EngineFacts(),
    "gemma4": EngineFacts(reload=Reload()),
    "gemma4_text": EngineFacts(reload=Reload()),
    "glm": EngineFacts(),
    "glm4": EngineFacts(),
    "glm4_moe": EngineFacts(reload=Reload()),
    "glm4_moe_lite": EngineFacts(),
    "glm4v_moe": EngineFacts(),
    "gpt_bigcode": EngineFacts(),
    "gpt_neox": EngineFacts(),
    "gpt_oss": EngineFacts(classifies=True, reload=Reload(wraps_weights=True)),
    "granite": EngineFacts(),
    "granitemoe": EngineFacts(),
    "granitemoe_swa": EngineFacts(),
    "granitemoeshared": EngineFacts(),
    "hunyuan_v1_dense": EngineFacts(),
    "hunyuan_v1_moe": EngineFacts(),
    "hy_v3": EngineFacts(),
    "internlm3": EngineFacts(),
    "llama": EngineFacts(classifies=True, reload=Reload()),
    "llama4": EngineFacts(weights_expert_inputs=True, permutation=ROTARY_HALVES, reload=Reload(wraps_weights=True)),
    "llama4_text": EngineFacts(
        weights_expert_inputs=True, permutation=ROTARY_HALVES, reload=Reload(wraps_weights=True)
    ),
    "llava": EngineFacts(),
    "mellum": EngineFacts(ignores_router=True),
    "minimax_m2": EngineFacts(),
    "ministral": EngineFacts(),
    "ministral3": EngineFacts(),
    "mistral": EngineFacts(classifies=True, reload=Reload()),
    "mistral3": EngineFacts(),
    "mistral4": EngineFacts(ignores_router=True),
    "mixtral": EngineFacts(classifies=True, reload=Reload(stacked_weights=False)),
    "nemotron": EngineFacts(),
    "nemotron_h": EngineFacts(),
    "olmo": EngineFacts(),
    "olmo2": EngineFacts(),
    "olmo3": EngineFacts(),
    "olmoe": EngineFacts(ignores_router=True, reload=Reload()),
    "opt": EngineFacts(),
    "phi": EngineFacts(),
    "phi3": EngineFacts(),
    "qwen2": EngineFacts(classifies=True, reload=Reload()),
    "qwen2_5_vl": EngineFacts(),
    "qwen2_moe": EngineFacts(ignores_router=True, classifies=True, reload=Reload()),
    "qwen2_vl": EngineFacts(),
    "qwen3": EngineFacts(classifies=True, reload=Reload()),
    "qwen3_5": EngineFacts(classifies=True, sees_images=True, reload=Reload()),
    "qwen3_5_moe": EngineFacts(ignores_router=True, sees_images=True, reload=Reload()),
    "qwen3_5_moe_text": EngineFacts(ignores_router=True, reload=Reload()),
    "qwen3_5_text": EngineFacts(reload=Reload()),
    "qwen3_moe": EngineFacts(ignores_router=True, classifies=True, reload=Reload()),
    "qwen3_next": EngineFacts(ignores_router=True, classifies=True, reload=Reload()),
    "qwen3_vl": EngineFacts(sees_images=True),
    "qwen3_vl_moe": EngineFacts(ignores_router=True, sees_images=True, ignores_tower_qkv=True, reload=Reload()),
    "seed_oss": EngineFacts(),
    "smollm3": EngineFacts(),
    "solar_open": EngineFacts(ignores_router=True),
    "stablelm": EngineFacts(),
    "starcoder2": EngineFacts(),
}


@cache
def table() -> dict[str, VllmClass]:
    """By model type, and by architecture."""
    return msgspec.json.decode(RECORD.read_bytes(), type=dict[str, VllmClass])


def vllm_class(spec: ModelSpec) -> VllmClass:
    """The class that vLLM serves this model with. Its row is empty if none is on record."""
    row = row_of(table(), spec) or VllmClass()
    if spec.source == "checkpoint":
        return msgspec.structs.replace(
            row, takes=CHATGLM_MODULES if architecture(spec).startswith("ChatGLM") else row.takes
        )
    if module := CUT_MODULES.get(spec.family):
        refuses = tuple(refused for refused in row.refuses if refused != module)  # the survey gave it the module whole
        return msgspec.structs.replace(row, takes=(*row.takes, module), refuses=refuses, cuts=(module,))
    return row


def forward_pass(spec: ModelSpec) -> EngineFacts | None:
    """None unless the engine has been run on this model's class."""
    return PROVED.get(spec.family) if vllm_class(spec).was_built_as(spec) else None


def reload_of(spec: ModelSpec) -> Reload | None:
    """None unless the engine has reloaded such a model's weights."""
    return PROVED.get(spec.family, EngineFacts()).reload


def support_of(model_type: str) -> Support:
    """How far vLLM's LoRA goes on this type."""
    if not table().get(model_type, VllmClass()).takes_lora:
        return "refused"
    return "proved" if model_type in PROVED else "unproved"
