"""ART's releases: the handler that each has for a model type, its LoRA modules, and its fields in a config."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...adapter.adapter import Adapter
from ...algebra.layout import Layout
from ...architectures.names import Prefixes
from ...architectures.site import DELTA_NET, SHARED_EXPERT, Role, Site
from ...architectures.spec import ModelSpec
from ...common.errors import FindingKind, LoraBridgeError
from ...common.messages import option
from ...common.versions import Version, choose_release, dotted, release_needed
from ...conversion.base_model import as_dict
from ...conversion.options import ConfigLike, WriteOptions
from ...conversion.verdict import Problem

# For a piece of a module's plain name, what the file that ART saves for serving has in its place.
QWEN3_5_RENAMES = {"model.layers.": "model.language_model.layers."}
GEMMA4_RENAMES = {".experts.": ".moe.experts."}
GPT_OSS_RENAMES = {".self_attn.": ".attn."}

QUERIES, KEYS, VALUES = "q_proj", "k_proj", "v_proj"

# How the keys of one expert's factors end.
GATE_UP_A, GATE_UP_B = ".gate_up_proj.lora_A.weight", ".gate_up_proj.lora_B.weight"
DOWN_A, DOWN_B = ".down_proj.lora_A.weight", ".down_proj.lora_B.weight"


def is_experts_key(key: str) -> bool:
    """Whether the key is of a routed expert, under ART's name or transformers'."""
    return ".experts." in key


FORMAT_FIELD = "art_lora_format"
SERVED, CHECKPOINT = "vllm", "art-trainer-rank-v1"  # its values
LAYOUT_FIELD = "art_lora_layout"


def is_arts(config: ConfigLike | None) -> bool:
    """Whether it says that ART saved its tensors."""
    return config is not None and as_dict(config).get(FORMAT_FIELD) is not None


def expansion(config: Mapping[str, Any]) -> int:
    """The file's rank over the trainer's. To serve separate As as one, ART multiplies both the rank and alpha."""
    trained = config.get("art_lora_native_config")
    ranks = config.get("r"), trained.get("r") if isinstance(trained, dict) else None
    return max(ranks[0] // ranks[1], 1) if type(ranks[0]) is int and type(ranks[1]) is int and ranks[1] else 1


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
        for plain, renamed in self.renames.items():
            name = name.replace(plain, renamed, 1)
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


ALPHA = 32  # a constant in every release: the trainer ignores the adapter's config
OLDEST, ONE_FILE, LAYOUTS, NEWEST = (0, 5, 18), (0, 5, 20), (0, 5, 22), (0, 5, 23)

_ADAPTED = {Role.QKV, Role.ATTENTION_OUT, *DELTA_NET, Role.MLP_IN, Role.MLP_OUT, Role.EXPERTS_IN, Role.EXPERTS_OUT}
_PARTS_NOT_ADAPTED = {"a", "b"}  # DeltaNet's two gates


@dataclass(frozen=True)
class ArtRelease:
    """A release of ART. One after the newest that we know is taken to be like that.

    Attributes:
        version: Its number.
        is_assumed: Nothing told which release it is.
    """

    version: Version
    is_assumed: bool = False

    @staticmethod
    def of(options: WriteOptions) -> ArtRelease:
        """The one that is to load the adapter."""
        version, is_assumed = choose_release(options.get("art_version"), "openpipe-art", NEWEST)
        if version < OLDEST:
            raise LoraBridgeError(
                f"what ART {dotted(version)} loads is not known: the oldest known release is {dotted(OLDEST)}",
                f"Upgrade ART, and pass that release as {option('art_version')}.",
                kind=FindingKind.RELEASE,
            )
        return ArtRelease(version, is_assumed)

    def __str__(self) -> str:
        return f"ART {dotted(self.version)}"

    @property
    def is_oldest(self) -> bool:
        """Whether it is as 0.5.18, whose trainer has a constant rank and needs every one of its modules."""
        return self.version < ONE_FILE

    @property
    def is_judged(self) -> bool:
        """Whether its own code has been run on what we write."""
        return self.version in (OLDEST, NEWEST)

    @property
    def notes(self) -> list[str]:
        """What a user must know about this choice."""
        judged = f"only {dotted(OLDEST)} and {dotted(NEWEST)} have been run"
        return [] if self.is_judged else [f"{self} is unproved: {judged}"]

    def require_settled(self, adapter: Adapter) -> None:
        """Raise if nothing tells the release, and the oldest would pass over some of this adapter."""
        is_partial = any(site.role in SHARED_EXPERT for site in adapter.pieces)
        if self.is_assumed and is_partial and self.handler(adapter.spec).in_0_5_18:
            difference = f"before {dotted(ONE_FILE)}, it drops the shared experts' LoRA with no error"
            raise release_needed(
                "ART",
                "art_version",
                difference,
                [dotted(OLDEST), f"a later one, as {dotted(NEWEST)}"],
            )

    def handler(self, spec: ModelSpec) -> Handler:
        """Its handler for this model. It raises if there is none."""
        handler = HANDLERS.get(spec.family)
        if handler and self.is_oldest and not handler.in_0_5_18:
            advice = f"{dotted(ONE_FILE)} and later have one: pass {option('art_version', dotted(NEWEST))}."
            raise LoraBridgeError(f"{self} has no handler for {spec.family}", advice, kind=FindingKind.REFUSED)
        if handler is None or ties_values_wrongly(spec):
            model = f"{spec.family} without attention_k_eq_v" if handler else spec.family
            advice = f"Use {option('to', 'megatron')} for the plain shards."
            raise LoraBridgeError(f"{self} has no handler for {model}", advice, kind=FindingKind.REFUSED)
        return handler

    def modules(self, spec: ModelSpec, site: Site) -> Mapping[str, Layout]:
        """Its trainer's LoRA modules at the site, with their rows in transformers' order."""
        if site.tower or (site.role not in _ADAPTED and (site.role not in SHARED_EXPERT or self.is_oldest)):
            return {}
        modules = site.modules if HANDLERS[spec.family].fuses_experts else site.separate
        return {leaf: rows for leaf, rows in modules.items() if _PARTS_NOT_ADAPTED.isdisjoint(rows.parts)}

    def unsupported(self, spec: ModelSpec, site: Site, leaf: str) -> Problem | None:
        """What it does with the adapter of a module, unless it applies it."""
        if (site.experts and not site.tower) or leaf in self.modules(spec, site):
            return None
        if site.role in SHARED_EXPERT:
            return "dropped", f"its trainer has no LoRA module there before {dotted(ONE_FILE)}"
        return "dropped", "its trainer has no LoRA module there"


def constants(rank: int, alpha: float) -> str:
    """What 0.5.18 needs for this rank and alpha. It does not read the adapter's."""
    return f"art.megatron.lora must have LORA_RANK = {rank} and LORA_ALPHA = {alpha}; it ships with 1 and {ALPHA}"


def rank_setting(rank: int) -> str:
    """The argument of `art.TrainableModel` that gives its trainer this rank. It does not read the adapter's."""
    return f"lora_config={json.dumps({'rank': rank})}"
