"""transformers' names for a model's modules, in both directions, with the spellings of checkpoints and trainers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from ..algebra.layout import Layout
from .site import Role, Site, Stored

EMBEDDING, HEAD = "embed_tokens", "lm_head"
ROUTER_BIAS = "e_score_correction_bias"
ROUTER_STATISTICS = "moe_statics"  # the module in which ERNIE's routers have that
LAYERS, EXPERTS = "layers", "experts"  # what comes before a layer's number, and an expert's
_TASK_HEADS = ("score", "classifier", "pre_classifier", "classification_head", "qa_outputs")

_LAYER = re.compile(rf"(?<![^.]){LAYERS}\.(\d{{1,9}})\.")
_EXPERT = re.compile(rf"(?<=\.{EXPERTS}\.)(\d{{1,9}})\.")
# Unsloth's gpt-oss has a list of experts under each projection, and not the other way round.
_EXPERT_LISTS = {"gate_up_projs": "gate_up_proj", "down_projs": "down_proj"}
_IN_EXPERT_LIST = re.compile(rf"(.*\.{EXPERTS}\.(?:{'|'.join(_EXPERT_LISTS)}))\.(\d{{1,9}})")
_MODEL_SEGMENTS = ("base_model", "model", "language_model", "module")
_PEFT_PREFIX = "base_model.model."
_EXACT = "="  # in a table, before a full name
_TRAINING_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OTHER_TOWER = re.compile(r"(?:^|\.)(?:visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\.")
_INNER_TOWER = re.compile(r"\.(?:vision|text)_model\.")  # CLIP and its kin had this within them in transformers 4
_OTHER_SPELLINGS = {"unembed_tokens": HEAD, **_EXPERT_LISTS}

T = TypeVar("T")


class Prefixes(NamedTuple):
    """What one of transformers' classes puts before names.

    Attributes:
        body: Before those of the language model's layers and embedding.
        head: Before the head's.
        base: What a class with a head has before all that `AutoModel`'s class has.
        is_headless: These are of `AutoModel`'s class.
        part: What an adapter's names lack, since it was trained on that part of the model alone.
    """

    body: str = "model."
    head: str = ""
    base: str = "model."
    is_headless: bool = False
    part: str = ""

    @property
    def headless(self) -> Prefixes:
        """Those of `AutoModel`'s class."""
        if not (self.base and self.body.startswith(self.base)):
            return self
        return self._replace(body=self.body.removeprefix(self.base), is_headless=True)

    def of(self, site: Site, name: str) -> str:
        """The full name of one of the site's modules."""
        if site.tower:
            return name.removeprefix(self.base) if self.is_headless else name
        return (self.head if site.role is Role.HEAD else self.body) + name


class ParsedName(NamedTuple):
    """What a name means: some rows of a site, and one of its experts if the name has a number for that."""

    site: Site
    rows: Layout
    expert: int | None = None


class TransformersNames:
    """The name table of one model. `tensors` are the full names of any that are no matrices."""

    def __init__(self, sites: Sequence[Site], prefixes: Prefixes, tensors: Iterable[str] = ()) -> None:
        self._sites, self._prefixes, self._tensors = sites, prefixes, tensors
        self._by_path: dict[str, list[Site]] = {}
        for site in sites:
            self._by_path.setdefault(site.path, []).append(site)
        # Any of these may stand before a name, in any order.
        segments = {*_MODEL_SEGMENTS, prefixes.base.removesuffix(".")} - {""}
        self._any_prefix = re.compile(rf"(?:(?:{'|'.join(map(re.escape, segments))})\.)*")
        self._rest_of_body = self._any_prefix.sub("", prefixes.body, 1)
        known_segments = {segment for path in self._by_path for segment in path.split(".")}
        self._has_moe_module = "moe" in known_segments  # some writers put Gemma 4's experts in one
        has_attn = any("attn" in site.path.split(".") for site in sites if not site.tower)
        self._spellings = _OTHER_SPELLINGS | (
            {"attn": "self_attn"} if "self_attn" in known_segments and not has_attn else {}
        )

    def name(self, site: Site, leaf: str, expert: int | None = None, *, legacy: bool = False) -> str:
        """A module's full name. With `legacy`, as checkpoints and transformers 4 spell it."""
        name = self._prefixes.of(site, site.name(leaf))
        if legacy and (older := site.older_names):
            rows = {**site.aliases, **site.separate, **site.modules}.get(leaf)
            beside = f"{next(iter(older)).rpartition('.')[0]}.{leaf}" if site.experts else name
            name = next((older_name for older_name, held in older.items() if held == rows), beside)
            name = name.removeprefix(self._prefixes.base) if self._prefixes.is_headless else name
        return with_expert(name, expert)

    def parse(self, name: str) -> ParsedName | None:
        """The module that a name means, with any prefix and in any spelling."""
        name, expert = split_expert(name)
        module = self._look_up(self._modules, name) or self._look_up(self._older_modules, name)
        return module._replace(expert=expert) if module and expert is not None else module

    def parse_stored(self, name: str) -> tuple[ParsedName, Stored] | None:
        """As `parse`, for the name of a tensor that a checkpoint is known to have. It may be another module's now."""
        name, expert = split_expert(name)
        found = self._look_up(self._stored, name)
        return (ParsedName(found[0], found[1].rows, expert), found[1]) if found else None

    def parse_tensor(self, name: str) -> str | None:
        """The full name of one of `tensors`, given one with any prefix."""
        return self._look_up(self._full_names, name)

    def canonical(self, name: str) -> str:
        """The name with no prefix, and without other trainers' spellings."""
        name = self._any_prefix.sub("", without_wrappers(name), 1).removeprefix(self._rest_of_body)
        name = _INNER_TOWER.sub(".", name)
        name = name if self._has_moe_module else name.replace(f".moe.{EXPERTS}.", f".{EXPERTS}.")
        return ".".join(self._spellings.get(segment, segment) for segment in name.split("."))

    def sites_under(self, path: str) -> Sequence[Site]:
        """The sites that have this `path`."""
        return self._by_path.get(path, ())

    def experts_under(self, name: str) -> Sequence[Site]:
        """The sites of a layer's experts, if this names the module that holds them."""
        path = self._look_up(self._expert_paths, name)
        return [site for site in self.sites_under(path) if site.experts] if path else ()

    def with_prefix(self, site: Site, name: str) -> str:
        """A name from the model's root, given one of this site that may have lost its prefix."""
        has_one = name.startswith(("model.", "language_model.", self._prefixes.body, self._prefixes.base or "."))
        return name if has_one or site.tower or site.role is Role.HEAD else self._prefixes.body + name

    def in_whole(self, name: str) -> str:
        """A name from the model's root, given one from that of the part which an adapter was trained on."""
        part = self._prefixes.part
        return part + without_wrappers(name).removeprefix(_PEFT_PREFIX).removeprefix(part) if part else name

    def _look_up(self, table: Mapping[str, T], name: str) -> T | None:
        found = self._look_up_as_given(table, name)
        return self._look_up_as_given(table, self.in_whole(name)) if self._prefixes.part and not found else found

    def _look_up_as_given(self, table: Mapping[str, T], name: str) -> T | None:
        return table.get(_EXACT + without_wrappers(name).removeprefix(_PEFT_PREFIX)) or table.get(self.canonical(name))

    def _table(self, entries: Iterable[tuple[str, T]]) -> dict[str, T]:
        """By full name, and by canonical name where that means one thing only."""
        table, ambiguous = dict[str, T](), set[str]()
        for name, value in entries:
            table[_EXACT + name] = value
            if table.setdefault(canonical := self.canonical(name), value) != value:
                ambiguous.add(canonical)
        return {name: value for name, value in table.items() if name not in ambiguous}

    @cached_property
    def _modules(self) -> dict[str, ParsedName]:
        return self._table(
            (self.name(site, leaf), ParsedName(site, rows))
            for site in self._sites
            for leaf, rows in {**site.aliases, **site.modules}.items()
        )

    @cached_property
    def _older_modules(self) -> dict[str, ParsedName]:
        """Writers mix the two spellings of a parent and of a leaf."""
        return self._table(
            (f"{name.rpartition('.')[0]}.{leaf}".lstrip("."), ParsedName(site, rows))
            for site in self._sites
            for name, held in site.older_names.items()
            for leaf, rows in (*_experts_leaves(site).items(), (_leaf(name), held))
        )

    @cached_property
    def _stored(self) -> dict[str, tuple[Site, Stored]]:
        return self._table((name, (site, stored)) for site in self._sites for name, stored in site.stored.items())

    @cached_property
    def _expert_paths(self) -> dict[str, str]:
        return self._table(
            (parent, site.path)
            for site in self._sites
            if site.experts
            for name in (self.name(site, site.leaf), *site.stored)
            if _leaf(parent := name.rpartition(".")[0]) == EXPERTS
        )

    @cached_property
    def _full_names(self) -> dict[str, str]:
        return self._table((name, name) for name in self._tensors)


def _experts_leaves(site: Site) -> dict[str, Layout]:
    return {**site.separate, **site.modules} if site.experts else {}


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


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


def is_task_head(name: str) -> bool:
    """Whether this canonical name is in the head of a classifier or a reward model."""
    return name.partition(".")[0] in _TASK_HEADS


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
