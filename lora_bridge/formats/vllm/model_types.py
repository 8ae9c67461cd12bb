"""What vLLM's class for each model type does with an adapter, and with base weights.

`./dev servers` writes model_types.json from what vLLM's loader does. What only a forward pass shows is written here.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from ...conversion.format import Support
from ...conversion.survey import Survey, architecture, row_of
from ...models.derived.packed import CHATGLM_MODULES, CUT_MODULES
from ...models.site import Role
from ...models.spec import ModelSpec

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
class ForwardPass:
    """What vLLM's engine has shown of a model type.

    Attributes:
        ignores: It loads an adapter for these, but its forward pass does not use it.
        weights_expert_inputs: The router's score multiplies an expert's input. The experts' LoRA takes it to multiply
            the output, so gate and up miss the score, and down has it twice. The score differs from token to token,
            and so no file can make up for that.
        reorders_rotary_rows: It reorders the base rows of q and k within each head, but not those of an adapter.
    """

    ignores: Collection[Role] = ()
    weights_expert_inputs: bool = False
    reorders_rotary_rows: bool = False


@dataclass(frozen=True)
class Reload:
    """How a class's `load_weights` takes new base weights.

    Attributes:
        stacked_weights: It takes the experts of a layer as one tensor.
        wraps_weights: With LoRA enabled, it wants `.base_layer` in the name of every linear.
    """

    stacked_weights: bool = True
    wraps_weights: bool = False


_DENSE = """
    arcee cohere cohere2 ernie4_5 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text glm glm4 gpt_bigcode gpt_neox
    granite hunyuan_v1_dense internlm3 llama llava ministral ministral3 mistral mistral3 nemotron olmo olmo2 olmo3 opt
    phi phi3 qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_5_text qwen3_vl seed_oss smollm3 stablelm starcoder2
"""
_MOE = """
    afmoe ernie4_5_moe gemma4 gemma4_text glm4_moe glm4_moe_lite glm4v_moe gpt_oss granitemoe granitemoe_swa
    granitemoeshared hunyuan_v1_moe hy_v3 minimax_m2 mixtral nemotron_h
"""
_MOE_THAT_IGNORES_THE_ROUTER = """
    deepseek_v2 deepseek_v3 dots1 exaone_moe flex_olmo mellum mistral4 olmoe qwen2_moe qwen3_5_moe qwen3_5_moe_text
    qwen3_moe qwen3_next qwen3_vl_moe solar_open
"""


# The model types on which the engine has given PEFT's log-probabilities, with every module that we export.
PROVED: Mapping[str, ForwardPass] = {
    **dict.fromkeys((*_DENSE.split(), *_MOE.split()), ForwardPass()),
    **dict.fromkeys(_MOE_THAT_IGNORES_THE_ROUTER.split(), ForwardPass(ignores=[Role.ROUTER])),
    **dict.fromkeys(("llama4", "llama4_text"), ForwardPass(weights_expert_inputs=True, reorders_rotary_rows=True)),
}

# Those on which its pooling runner has given PEFT's class scores, with the adapter's own head.
CLASSIFIED = frozenset(
    [
        "deepseek_v3",
        "gpt_oss",
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_5",
        "qwen3_moe",
        "qwen3_next",
    ]
)

# Those on which it has scored an image with an adapter on each linear module of the tower, and where it ignored one.
SEEN_WITH_IMAGES = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
IGNORES_TOWER_QKV = ("qwen3_vl_moe",)

# The model types whose weights the engine has reloaded from a stream of ours.
RELOADED: Mapping[str, Reload] = {
    **dict.fromkeys(("gemma4", "gemma4_text", "glm4_moe", "llama", "mistral", "olmoe", "qwen2", "qwen2_moe"), Reload()),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"), Reload()),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), Reload()),
    **dict.fromkeys(("gpt_oss", "llama4", "llama4_text"), Reload(wraps_weights=True)),
    "deepseek_v3": Reload(stacked_weights=False, wraps_weights=True),
    "mixtral": Reload(stacked_weights=False),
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
        refuses = tuple(own for own in row.refuses if own != module)  # the survey gave it the module whole
        return msgspec.structs.replace(row, takes=(*row.takes, module), refuses=refuses, cuts=(module,))
    return row


def forward_pass(spec: ModelSpec) -> ForwardPass | None:
    """None unless the engine has been run on this model's class."""
    return PROVED.get(spec.family) if vllm_class(spec).was_built_as(spec) else None


def reload_of(spec: ModelSpec) -> Reload | None:
    """None unless the engine has reloaded such a model's weights."""
    return RELOADED.get(spec.family)


def support_of(model_type: str) -> Support:
    """How far vLLM's LoRA goes on this type."""
    if not table().get(model_type, VllmClass()).takes_lora:
        return "refused"
    return "proved" if model_type in PROVED else "unproved"
