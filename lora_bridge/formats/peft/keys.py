"""From tensor keys to modules: which keys are LoRA factors, and which module of the model each means."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

from ...spec import ModelSpec

PREFIX = "base_model.model."

_FACTOR = re.compile(r"(embedding_)?([AB])(?:\.(?!weight$|bias$)([^.]+))?(?(1)(?:\.weight)?|\.weight)")
_NUMBERED = re.compile(r"\.experts\.(\d{1,9})\.(.+)")
_MODEL_PREFIX = re.compile(r"(?:(?:base_model|model|language_model|module)\.)*")
_TRAINING_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OTHER_TOWER = re.compile(r"(?:^|\.)(?:visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\.")
_SEGMENTS = {"attn": "self_attn", "unembed_tokens": "lm_head"}


@dataclass
class Pair:
    """A module's keys. For `experts.N.gate_proj`, the module is `experts.gate_proj`, and N indexes its keys."""

    module: str
    a: dict[int | None, str] = field(default_factory=dict)
    b: dict[int | None, str] = field(default_factory=dict)

    @property
    def per_expert(self) -> bool:
        return None not in (self.a or self.b)

    def of_expert(self, expert: int | None) -> str:
        return self.module if expert is None else self.module.replace(".experts.", f".experts.{expert}.", 1)


@lru_cache(maxsize=2**13)
def _parse(ending: str) -> tuple[str, int | None, str, str | None] | None:
    """The module, expert, factor and adapter name in the end of a key. Every layer has the same endings."""
    module, _, rest = ending.rpartition(".lora_")
    match = _FACTOR.fullmatch(rest) if module else None
    if not match:
        return None
    numbered = _NUMBERED.fullmatch(module)
    module, expert = (f".experts.{numbered[2]}", int(numbered[1])) if numbered else (module, None)
    return module, expert, match[2], match[3]


def group(keys: Iterable[str]) -> tuple[list[Pair], list[str], list[tuple[str, str]]]:
    """The pairs, the keys that are no LoRA factor, and couples of keys that cannot be of one adapter."""
    pairs: dict[tuple[str, str, bool], Pair] = {}
    others, repeats, by_name = [], [], dict[str | None, str]()
    for key in keys:
        start = max(key.find(".experts."), 0)
        parsed = _parse(key[start:])
        if parsed is None:
            others.append(key)
            continue
        module, expert, factor, name = parsed
        by_name[name] = key
        identity = key[:start], module, expert is None
        pair = pairs.get(identity) or pairs.setdefault(identity, Pair(key[:start] + module))
        first = (pair.a if factor == "A" else pair.b).setdefault(expert, key)
        if first is not key:
            repeats.append((first, key))
    return list(pairs.values()), others, [*pairwise(by_name.values()), *repeats]


def in_model(module: str) -> str:
    """The name that PEFT matches its patterns against."""
    return _TRAINING_WRAPPERS.sub("", module).removeprefix("module.").removeprefix(PREFIX)


def canonical(module: str, spec: ModelSpec) -> str:
    """The name as `ModelSpec.by_name` has it: no prefix, and transformers 5's spelling."""
    module = _TRAINING_WRAPPERS.sub("", module)
    renames = _SEGMENTS | {old: new for new, old in spec.legacy_names.items()}
    return ".".join(renames.get(segment, segment) for segment in _MODEL_PREFIX.sub("", module, 1).split("."))


def in_other_tower(key: str) -> str | None:
    """The name of the vision or audio tower that this key belongs to."""
    match = _OTHER_TOWER.search(key)
    return match[0].strip(".") if match else None


def factor_keys(module: str, embedding: bool = False) -> tuple[str, str]:
    if embedding:
        return f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"
