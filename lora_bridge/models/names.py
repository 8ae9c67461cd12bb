"""transformers' names for a model's modules, in both directions, with the spellings of checkpoints and trainers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..algebra.layout import Layout
from .site import Role, Site

EMBEDDING, HEAD = "embed_tokens", "lm_head"
LAYERS, EXPERTS = "layers", "experts"  # what comes before a layer's number, and an expert's
TASK_HEADS = ("score", "classifier", "qa_outputs")

_LAYER = re.compile(rf"(?<![^.]){LAYERS}\.(\d{{1,9}})\.")
_EXPERT = re.compile(rf"(?<=\.{EXPERTS}\.)(\d{{1,9}})\.")
# Unsloth's gpt-oss has a list of experts under each projection, and not the other way round.
_EXPERT_LISTS = {"gate_up_projs": "gate_up_proj", "down_projs": "down_proj"}
_IN_EXPERT_LIST = re.compile(rf"(.*\.{EXPERTS}\.(?:{'|'.join(_EXPERT_LISTS)}))\.(\d{{1,9}})")
_MODEL_PREFIX = re.compile(r"(?:(?:base_model|model|language_model|module)\.)*")
_TRAINING_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OTHER_TOWER = re.compile(r"(?:^|\.)(?:visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\.")
_OTHER_SPELLINGS = {"attn": "self_attn", "unembed_tokens": HEAD, **_EXPERT_LISTS}


class Prefixes(NamedTuple):
    """What one of transformers' classes puts before the names of its layers and embedding, and of its head."""

    body: str = "model."
    head: str = ""

    @property
    def headless(self) -> Prefixes:
        """Those of `AutoModel`'s class."""
        return self._replace(body=self.body.removeprefix("model."))

    @property
    def is_headless(self) -> bool:
        """Whether these are of `AutoModel`'s class."""
        return "model" not in self.body.split(".")


class ParsedName(NamedTuple):
    """What a name means: some rows of a site, and one of its experts if the name has a number for that."""

    site: Site
    rows: Layout
    expert: int | None = None


class TransformersNames:
    """The name table of one model."""

    def __init__(self, sites: Sequence[Site], prefixes: Prefixes, legacy_names: Mapping[str, str]) -> None:
        self._prefixes, self._legacy_names = prefixes, legacy_names
        self._current_names = _OTHER_SPELLINGS | {old: new for new, old in legacy_names.items()}
        self._by_path: dict[str, list[Site]] = {}
        self.modules: dict[str, ParsedName] = {}  # by canonical name
        for site in sites:
            self._by_path.setdefault(site.path, []).append(site)
            for leaf, rows in {**site.aliases, **site.modules}.items():
                self.modules[site.name(leaf)] = ParsedName(site, rows)

    def name(self, site: Site, leaf: str, expert: int | None = None, *, legacy: bool = False) -> str:
        """A module's full name. With `legacy`, as checkpoints and transformers 4 spell it."""
        name = with_expert(site.name(leaf), expert)
        prefix = self._prefixes.head if site.role is Role.HEAD else self._prefixes.body
        return prefix + (self.as_legacy(site, name) if legacy else name)

    def parse(self, name: str) -> ParsedName | None:
        """The module that a name means, with any prefix and in any spelling."""
        name, expert = split_expert(self.canonical(name))
        module = self.modules.get(name)
        return module._replace(expert=expert) if module and expert is not None else module

    def canonical(self, name: str) -> str:
        """The name with no prefix, in transformers 5's spelling."""
        segments = _MODEL_PREFIX.sub("", without_wrappers(name), 1).split(".")
        return ".".join(self._current_names.get(segment, segment) for segment in segments)

    def as_legacy(self, site: Site, name: str) -> str:
        """A name of this site, or any part of one, as checkpoints and transformers 4 spell it."""
        if not (site.experts or site.role is Role.ROUTER):
            return name
        return ".".join(self._legacy_names.get(segment, segment) for segment in name.split("."))

    def sites_under(self, path: str) -> Sequence[Site]:
        """The sites of a parent module, by its canonical name."""
        return self._by_path.get(path, ())

    def experts_under(self, name: str) -> Sequence[Site]:
        """The sites of a layer's experts, if this names the module that holds them."""
        return [site for site in self.sites_under(self.canonical(name)) if site.experts]

    def with_prefix(self, name: str) -> str:
        """A name from the model's root, given one that may have lost its prefix."""
        return name if name.startswith(("model.", "language_model.", HEAD)) else self._prefixes.body + name


def split_expert(name: str) -> tuple[str, int | None]:
    """A name without its expert's number, and that number.

    >>> split_expert("layers.0.mlp.experts.7.up_proj")
    ('layers.0.mlp.experts.up_proj', 7)
    >>> split_expert("layers.0.mlp.experts.down_projs.7")
    ('layers.0.mlp.experts.down_projs', 7)
    """
    if listed := _IN_EXPERT_LIST.fullmatch(name):
        return listed[1], int(listed[2])
    match = _EXPERT.search(name)
    return (name[: match.start()] + name[match.end() :], int(match[1])) if match else (name, None)


def with_expert(name: str, expert: int | None) -> str:
    """The inverse of `split_expert`."""
    if expert is None:
        return name
    return f"{name}.{expert}" if is_expert_list(name) else name.replace(f".{EXPERTS}.", f".{EXPERTS}.{expert}.", 1)


def for_each_expert(name: str, experts: range) -> list[str]:
    """`with_expert` for many."""
    if is_expert_list(name):
        return [f"{name}.{expert}" for expert in experts]
    parent, separator, leaf = name.partition(f".{EXPERTS}.")
    return [f"{parent}{separator}{expert}.{leaf}" for expert in experts]


def is_expert_list(name: str) -> bool:
    """Whether an expert's number comes at the end of this name."""
    return name.rpartition(".")[2] in _EXPERT_LISTS


def start_of_experts(name: str) -> int:
    """Where the part of a name begins that is the same in every layer's experts, or 0."""
    return max(name.find(f".{EXPERTS}."), 0)


def layer_of(name: str) -> int | None:
    """The number of the layer that a name is in."""
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def without_wrappers(name: str) -> str:
    """The name without the segments that torch.compile, activation checkpointing, FSDP and DDP add."""
    return _TRAINING_WRAPPERS.sub("", name).removeprefix("module.")


def other_tower(name: str) -> str | None:
    """The vision or audio tower that a name is in."""
    match = _OTHER_TOWER.search(name)
    return match[0].strip(".") if match else None
