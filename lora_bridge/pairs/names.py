"""PEFT's name table: between its keys and transformers' modules, and the names that it treats specially."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ..architectures.names import split_expert, start_of_experts, with_expert, without_wrappers
from ..architectures.spec import ModelSpec
from ..common.messages import option

PREFIX = "base_model.model."
INNER = ".base_layer"  # ends the name of what one of PEFT's wrappers holds
CLASSIFIER_HEADS = ("classifier", "score")  # PEFT trains these for a classifier, whatever modules_to_save lists
FUSED_GATE_AND_UP = "gate_up_proj"

_FACTOR = re.compile(r"(embedding_)?([AB])(?:\.(?!weight$|bias$)([^.]+))?(?(1)(?:\.weight)?|\.weight)")


@dataclass
class Pair:
    """A module's keys.

    Attributes:
        module: Its name. If each expert has keys of its own, this is without the expert's number.
        a: The key of A, by that number, or under None.
        b: The same for B.
        shared: The key of a factor that all experts share, while each has a key of its own for the other.
    """

    module: str
    a: dict[int | None, str] = field(default_factory=dict)
    b: dict[int | None, str] = field(default_factory=dict)
    shared: str | None = None

    @property
    def per_expert(self) -> bool:
        """Whether each expert has keys of its own."""
        return None not in (self.a or self.b)

    @property
    def keys(self) -> list[str]:
        """All of them."""
        return [*self.a.values(), *self.b.values()]

    def of_expert(self, expert: int | None) -> str:
        """One expert's module."""
        return with_expert(self.module, expert)


class ParsedKeys(NamedTuple):
    """Some keys, sorted out.

    Attributes:
        pairs: The LoRA factors.
        others: The keys that are none.
        clashes: Couples of keys that cannot be of one adapter.
    """

    pairs: list[Pair]
    others: list[str]
    clashes: list[tuple[str, str]]


class _ParsedKey(NamedTuple):
    """What a key says."""

    module: str
    expert: int | None
    is_a: bool
    adapter_name: str | None


def factor_keys(module: str, embedding: bool = False) -> tuple[str, str]:
    """The keys of a module's A and B, given its name in transformers.

    >>> factor_keys("lm_head")
    ('base_model.model.lm_head.lora_A.weight', 'base_model.model.lm_head.lora_B.weight')
    """
    if embedding:
        return f"{PREFIX}{module}.lora_embedding_A", f"{PREFIX}{module}.lora_embedding_B"
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def parse_keys(keys: Iterable[str]) -> ParsedKeys:
    """The inverse of `factor_keys`, which also takes the keys of a raw state dict."""
    pairs: dict[tuple[str, str, bool], Pair] = {}
    key_by_adapter: dict[str | None, str] = {}
    others, repeats = [], []
    for key in keys:
        start = start_of_experts(key)
        factor = _parse_ending(key[start:])
        if factor is None:
            others.append(key)
            continue
        key_by_adapter[factor.adapter_name] = key
        identity = key[:start], factor.module, factor.expert is None
        if identity not in pairs:
            pairs[identity] = Pair(key[:start] + factor.module)
        by_expert = pairs[identity].a if factor.is_a else pairs[identity].b
        if by_expert.setdefault(factor.expert, key) is not key:
            repeats.append((by_expert[factor.expert], key))
    for parent, module, is_whole in list(pairs):
        per_expert = pairs.get((parent, module, False))
        if is_whole and per_expert and _share(pairs[parent, module, True], per_expert):
            del pairs[parent, module, True]
    return ParsedKeys(list(pairs.values()), others, [*pairwise(key_by_adapter.values()), *repeats])


def _share(whole: Pair, per_expert: Pair) -> bool:
    """Give each expert the factor that it lacks, if `whole` has only that, as in Bridge's shared-outer export."""
    if not (whole.b or per_expert.a):
        per_expert.shared, per_expert.a = whole.a[None], dict.fromkeys(per_expert.b, whole.a[None])
    elif not (whole.a or per_expert.b):
        per_expert.shared, per_expert.b = whole.b[None], dict.fromkeys(per_expert.a, whole.b[None])
    return per_expert.shared is not None


@lru_cache(maxsize=2**13)  # every layer has the same endings
def _parse_ending(ending: str) -> _ParsedKey | None:
    module, _, rest = ending.rpartition(".lora_")
    match = _FACTOR.fullmatch(rest) if module else None
    return _ParsedKey(*split_expert(module), match[2] == "A", match[3]) if match else None


def in_model(module: str) -> str:
    """The name that PEFT matches its patterns against."""
    return without_wrappers(module).removeprefix(PREFIX)


def has_adapter_name(key: str) -> bool:
    """Whether the key of an A still holds `.default`, as those of a raw state dict do."""
    return not key.endswith((".lora_A.weight", ".lora_embedding_A"))


def is_embedding_key(key: str) -> bool:
    """Whether this is a factor of a table that is looked up."""
    return ".lora_embedding_" in key


def is_megatron_trainers_key(key: str) -> bool:
    """Whether the key is of one module for an expert's gate and up, as only Megatron trainers have."""
    return key.endswith(f".experts.0.{FUSED_GATE_AND_UP}.lora_A.weight")


def renamed_targets(spec: ModelSpec) -> dict[str, str]:
    """For a model whose experts were modules in transformers 4: the parameter that PEFT takes each target for."""
    is_like_mixtral = any(name.endswith(".w2") for site in spec.sites for name in site.stored)
    former = ("w1", "w3", "w2") if is_like_mixtral else ("gate_proj", "up_proj", "down_proj")
    return {"gate": "gate.weight"} | dict(zip(former, (FUSED_GATE_AND_UP, FUSED_GATE_AND_UP, "down_proj"), strict=True))


def ambiguous_targets(spec: ModelSpec, separate_experts: bool) -> set[str]:
    """Endings that PEFT could take for more than is meant."""
    names = {"weight", FUSED_GATE_AND_UP}
    return names | {"down_proj"} if spec.experts and not separate_experts else names


def key_of_b(key_of_a: str) -> str:
    """The key of a factor's partner."""
    return re.sub(r"(lora_|lora_embedding_)A", r"\g<1>B", key_of_a)


# By a pattern in the key: who writes such keys, and how it exports an adapter for PEFT. The first that matches holds.
_WRITERS = {
    r"\.adapter\.linear_|\.adapter\.adapter_|\.adapter\.weight_": (
        "Megatron-Bridge or NeMo",
        "AutoBridge.save_hf_adapter",
    ),
    r"decoder\W+layers\W.*\.linear_\w+\.lora_[AB]": ("ms-swift's Megatron trainer", "--save_safetensors true"),
    r"^layers\.\d+\.(attention|feed_forward)\.": ("mistral-finetune", "its lora.safetensors, under that name"),
    r"\.[AB]_T$": ("ART", "the adapter_model.safetensors of a step"),
    r"\.lora_[ab]\.weight$": ("torchtune", "the adapter_model.safetensors beside its checkpoint"),
    r"\.lora_[ab]$": ("mlx-lm", None),
    r"\.lora_(down|up)\.weight$": ("kohya's scripts or LyCORIS", None),
}


def probable_writer(key: str) -> tuple[str, str | None] | None:
    """The trainer whose keys look like this one, and its own way to export."""
    return next((writer for pattern, writer in _WRITERS.items() if re.search(pattern, key[:1000])), None)


def unknown_name(key: str, pattern: str) -> tuple[str, ...]:
    """The problem and the advice. `pattern` would leave the key out."""
    writer, export = probable_writer(key) or (None, None)
    return (
        f"{key} is a name that lora-bridge does not know" + (f". It is probably from {writer}" if writer else ""),
        "A newer lora-bridge may read it." + (f" Or use the trainer's own export: {export}." if export else ""),
        f"{option('exclude', pattern)} converts the rest, but loses what was trained there.",
    )
