"""What ART's handler for each model type does with an adapter's keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ....models.names import Prefixes
from ....models.site import Role, Site
from ....models.spec import ModelSpec
from .names import GEMMA4_RENAMES, GPT_OSS_RENAMES, QWEN3_5_RENAMES


@dataclass(frozen=True, kw_only=True)
class Handler:
    """ART's handler for a model type.

    Attributes:
        in_0_5_18: That release has it too.
        fuses_experts: An expert's gate and up share an A, and a file has PEFT's fused experts.
        joins_experts: It also takes a gate, an up and a down for each expert, if the first two have the same A.
        renames: For a piece of a module's plain name, what ART's file has in its place.
        takes_plain_names: It also finds a module under the name that is not renamed.
        reads_base_config: It looks up the config of the base that the adapter names.
        pads_experts: Its experts' hidden size and width are rounded up to multiples of these.
        transposes_experts: It turns transposed fused experts round, but without unpacking them.
    """

    in_0_5_18: bool = False
    fuses_experts: bool = False
    joins_experts: bool = False
    renames: Mapping[str, str] = field(default_factory=dict)
    takes_plain_names: bool = True
    reads_base_config: bool = False
    pads_experts: tuple[int, int] = (1, 1)
    transposes_experts: bool = False

    def name(self, site: Site, leaf: str) -> str:
        """A module's name in the file that ART saves for serving."""
        name = plain_name(site, leaf)
        for plain, own in self.renames.items():
            name = name.replace(plain, own, 1)
        return name

    def padded(self, hidden: int, width: int) -> tuple[int, int]:
        """The sizes of its experts, given the model's."""
        return hidden + -hidden % self.pads_experts[0], width + -width % self.pads_experts[1]


_QWEN3 = Handler(in_0_5_18=True)
_QWEN3_5 = Handler(in_0_5_18=True, fuses_experts=True, joins_experts=True, renames=QWEN3_5_RENAMES)
_GEMMA4 = Handler(
    fuses_experts=True,
    joins_experts=True,
    renames=GEMMA4_RENAMES,
    takes_plain_names=False,
    reads_base_config=True,
    pads_experts=(1, 128),
    transposes_experts=True,
)
_GPT_OSS = Handler(fuses_experts=True, renames=GPT_OSS_RENAMES, reads_base_config=True, pads_experts=(128, 1024))

HANDLERS = {
    "llama": Handler(),
    "gpt_oss": _GPT_OSS,
    **dict.fromkeys(("gemma4", "gemma4_text"), _GEMMA4),
    **dict.fromkeys(("qwen3", "qwen3_moe"), _QWEN3),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN3_5),
}


def plain_name(site: Site, leaf: str) -> str:
    """The name of a layer's module in a text model, which is also its name within ART's trainer."""
    return Prefixes().body + site.name(leaf)


def keys_are_values(site: Site) -> bool:
    """Whether this is attention with no projection for values. ART's file then has a copy of the keys' for it."""
    return site.role is Role.QKV and "v" not in site.outputs.parts


def is_gemma4_moe(spec: ModelSpec) -> bool:
    """There ART folds a norm's weights into the dense MLP, so an A inside its trainer is not transformers' A."""
    return HANDLERS.get(spec.family) is _GEMMA4 and spec.experts > 0


def ties_values_wrongly(spec: ModelSpec) -> bool:
    """Whether it is a Gemma 4 whose global layers have values of their own. ART gives those the keys' adapter."""
    return HANDLERS.get(spec.family) is _GEMMA4 and not any(map(keys_are_values, spec.sites))
