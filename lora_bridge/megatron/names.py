"""Megatron's name table: its module for each site, how tensor parallelism cuts that, and its row order.

This is also the one place that numbers layers, in checkpoints and in live models alike.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from ..adapter.adapter import LayerNumbering
from ..algebra.layout import Layout
from ..architectures.names import ROUTER_BIAS
from ..architectures.site import EMBEDDINGS, MAMBA, Role, Site
from ..architectures.spec import MTP, ModelSpec, in_mtp_layer, name_in_mtp_layer
from ..common.errors import FindingKind, LoraBridgeError
from ..common.messages import option
from .model_types import megatron_model


class Split(Enum):
    """What a tensor-parallel rank holds of a matrix."""

    ROWS = auto()  # one of equal blocks of rows
    PARTS = auto()  # a slice of each part's rows
    COLUMNS = auto()
    NONE = auto()  # all of it


class _MegatronModule(NamedTuple):
    """A module's name within its layer, and its split."""

    name: str
    split: Split


_INDEXER = "self_attention.core_attention.indexer"
_MODULES = {
    Role.EMBEDDING: _MegatronModule("embedding.word_embeddings", Split.COLUMNS),
    Role.QKV: _MegatronModule("self_attention.linear_qkv", Split.ROWS),
    Role.ATTENTION_OUT: _MegatronModule("self_attention.linear_proj", Split.COLUMNS),
    Role.LATENT_Q: _MegatronModule("self_attention.linear_q_proj", Split.ROWS),
    Role.LATENT_Q_DOWN: _MegatronModule("self_attention.linear_q_down_proj", Split.NONE),
    Role.LATENT_Q_UP: _MegatronModule("self_attention.linear_q_up_proj", Split.ROWS),
    Role.LATENT_KV_DOWN: _MegatronModule("self_attention.linear_kv_down_proj", Split.NONE),
    Role.LATENT_KV_UP: _MegatronModule("self_attention.linear_kv_up_proj", Split.ROWS),
    Role.INDEXER_Q: _MegatronModule(f"{_INDEXER}.linear_wq_b", Split.NONE),
    Role.INDEXER_K: _MegatronModule(f"{_INDEXER}.linear_wk", Split.NONE),
    Role.INDEXER_WEIGHTS: _MegatronModule(f"{_INDEXER}.linear_weights_proj", Split.NONE),
    Role.DELTA_NET_IN: _MegatronModule("self_attention.in_proj", Split.PARTS),
    Role.DELTA_NET_OUT: _MegatronModule("self_attention.out_proj", Split.COLUMNS),
    Role.MAMBA_IN: _MegatronModule("mixer.in_proj", Split.PARTS),
    Role.MAMBA_OUT: _MegatronModule("mixer.out_proj", Split.COLUMNS),
    Role.MLP_IN: _MegatronModule("mlp.linear_fc1", Split.PARTS),
    Role.MLP_OUT: _MegatronModule("mlp.linear_fc2", Split.COLUMNS),
    Role.ROUTER: _MegatronModule("mlp.router", Split.NONE),
    Role.EXPERTS_IN: _MegatronModule("mlp.experts.linear_fc1", Split.PARTS),
    Role.EXPERTS_OUT: _MegatronModule("mlp.experts.linear_fc2", Split.COLUMNS),
    Role.EXPERTS_LATENT_DOWN: _MegatronModule("mlp.fc1_latent_proj", Split.NONE),
    Role.EXPERTS_LATENT_UP: _MegatronModule("mlp.fc2_latent_proj", Split.NONE),
    Role.SHARED_EXPERT_IN: _MegatronModule("mlp.shared_experts.linear_fc1", Split.PARTS),
    Role.SHARED_EXPERT_OUT: _MegatronModule("mlp.shared_experts.linear_fc2", Split.COLUMNS),
    Role.SHARED_EXPERT_GATE: _MegatronModule("mlp.shared_experts", Split.NONE),  # its gate_weight
    Role.HEAD: _MegatronModule("output_layer", Split.ROWS),
}
# Outside the language model's layers, a module's name here begins with its stack's.
VISION, IN_MTP = "vision_model.", f"{MTP}."
_DEEPSTACK = f"{VISION}decoder.deepstack_merger_list."  # mergers of some of the tower's layers' outputs
_VISION_TOWER = "model.visual."
_IN_VISION_BLOCK = {
    "attn.qkv": _MegatronModule(f"{VISION}self_attention.linear_qkv", Split.ROWS),
    "attn.proj": _MegatronModule(f"{VISION}self_attention.linear_proj", Split.COLUMNS),
    "mlp.linear_fc1": _MegatronModule(f"{VISION}mlp.linear_fc1", Split.ROWS),
    "mlp.linear_fc2": _MegatronModule(f"{VISION}mlp.linear_fc2", Split.COLUMNS),
}
_IN_MERGER = {"linear_fc1": Split.ROWS, "linear_fc2": Split.COLUMNS}

EXPERT_BIAS = "expert_bias"  # a buffer of the router
MAMBA_PARTS = ("z", "x", "B", "C", "dt")  # a checkpoint has a tensor for each, named by a suffix to B's key
FACTOR_PARAMETERS = ("linear_in.weight", "linear_out.weight")  # A and B, within one of Bridge's adapters

_LAYERS, _EXPERTS, _TOWER = "decoder.layers", "mlp.experts.", "language_model."
_MTP_LAYER = r"mtp\.layers\.(?P<depth>\d{1,2})\.(?:mtp_model_layer|transformer_layer)(?:\.layers\.\d+)?"
_VISION_LAYERS, _MERGERS = r"(?P<vision>vision_model\.)?decoder\.layers", rf"(?P<mergers>{re.escape(_DEEPSTACK[:-1])})"
_KEY = re.compile(
    r"(?:(?:module|model|language_model)\.)*"
    rf"(?:(?P<layers>{_VISION_LAYERS}|{_MERGERS})\.(?:(?P<position>\d{{1,9}})\.)?|{_MTP_LAYER}\.)?"
    r"(?P<module>.+)\.(?:adapter\.(?:adapter_(?P<part>\w+)\.)?(?P<factor>linear_(?:in|out)\.weight)|expert_bias)"
)
_LIVE = re.compile(
    r"(?:module\.)*(?:language_model\.)?"
    rf"(?:(?P<layer>{_VISION_LAYERS}\.\d+|{_MERGERS}\.(?P<merger>\d+)|{_MTP_LAYER})(?:\.|$))?(?P<module>.*)"
)
_POSITION = re.compile(r"(?<!vision_model\.decoder\.layers\.)(?<=decoder\.layers\.)\d{1,9}(?=\.)")
_LOCAL_EXPERT = re.compile(r"local_experts\.(\d+)\.")


class FactorKey(NamedTuple):
    """What a key of a checkpoint says.

    Attributes:
        a, b: The keys of its pair.
        module: The module's name within its layer, as `module_name` gives it.
        position: The layer's number in Megatron, if the key has one.
        stacked: It has none, as the tensor has a first axis of layers.
        part: For one of CanonicalLoRA's adapters, which has one each for q, k, v, gate and up.
    """

    a: str
    b: str
    module: str
    position: int | None
    stacked: bool
    part: str | None

    @property
    def adapter(self) -> str:
        """The name of the module that holds both factors."""
        return self.a.removesuffix(f".{FACTOR_PARAMETERS[0]}")


class BiasKey(NamedTuple):
    """What the key of a router's bias says. The attributes are as for a factor's."""

    module: str
    position: int | None
    stacked: bool


class LiveName(NamedTuple):
    """What the name of a live module says.

    Attributes:
        layer: The name of the layer that it is in, if any. The number there counts within a pipeline stage.
        module: Its name within that layer. It is empty for the layer itself.
        local_expert: Its expert's number on this rank, if each expert is a module of its own.
        position: The number of the MTP layer or of the merger that it is in, which is the same on every rank.
    """

    layer: str | None
    module: str
    local_expert: int | None
    position: int | None


class MegatronNames:
    """The names of one model's sites in Megatron's own modules."""

    def __init__(self, spec: ModelSpec, numbering: LayerNumbering = "hf") -> None:
        if not megatron_model(spec.family).is_proved:
            raise LoraBridgeError(
                f"how Megatron's own modules hold {spec.family} is not established",
                f"Use {option('to', 'megatron')} for plain shards.",
            )
        self.numbering, self._spec = numbering, spec
        self._tower = _TOWER if spec.multimodal else ""
        self._sites = {(self.position(site), module_name(site)): site for site in spec.sites if is_known(site)}
        self._last = {module_name(site): site for site in spec.sites if is_known(site) and site.layer is not None}
        self.positions = range(spec.layers * (2 if numbering == "hybrid" else 1))

    def position(self, site: Site) -> int | None:
        """The number that Megatron gives the site's layer, within its stack."""
        if site.tower:
            return site.tower_layer
        if site.layer is None or self.numbering == "hf":
            return site.layer
        return 2 * site.layer + (1 if module_name(site).startswith("mlp.") else 0)

    def positions_of(self, module: str) -> range:
        """Those of the stack of layers that a module of this name is in."""
        if not module.startswith(VISION):
            return self.positions
        return range(self._layers_with[module])

    @cached_property
    def _layers_with(self) -> Counter[str]:
        return Counter(module for _, module in self._sites)

    def with_transformers_layer(self, key: str) -> str:
        """A key with the number that transformers gives its layer, which is the one that users mean."""
        return _POSITION.sub(lambda found: str(int(found[0]) // 2), key, 1) if self.numbering == "hybrid" else key

    def parse(self, position: int | None, module: str) -> Site | None:
        """The site of a module in the layer of this number. A spec lists an MTP layer's only once it is adapted."""
        if module.startswith(IN_MTP) and position is not None and (like := self._last.get(module[len(IN_MTP) :])):
            return in_mtp_layer(self._spec, like, position)
        return self._sites.get((position, module))

    def name(self, site: Site, stacked: bool = False) -> str:
        """The inverse of `parse`, as a checkpoint spells it, but for the language model's prefix."""
        position, module = self.position(site), module_name(site)
        if site.tower == MTP:
            module, layer = module.removeprefix(IN_MTP), "transformer_layer"
            if self.numbering == "hybrid" or self._spec.has(MAMBA):
                layer = f"mtp_model_layer.layers.{int(module.startswith('mlp.'))}"
            return f"{IN_MTP}layers.{position}.{layer}.{module}"
        if position is None:
            return module
        if site.tower:  # its layers are all alike
            return module if module.startswith(_DEEPSTACK) else f"{VISION}{_LAYERS}.{module.removeprefix(VISION)}"
        return f"{_LAYERS}.{module}" if stacked else f"{_LAYERS}.{position}.{module}"

    def entry(self, site: Site, stacked: bool) -> tuple[int, int] | None:
        """Where its key has all layers: the site's place among them, and their number."""
        position = self.position(site)
        if position is None or site.tower == MTP or not (stacked or site.tower):
            return None
        return position, len(self.positions_of(module_name(site)))

    def factor_keys(self, site: Site, stacked: bool, part: str | None = None) -> tuple[str, str]:
        """The keys of its A and B in a checkpoint: the inverse of `parse_key`."""
        module = self.name(site, stacked).replace(_EXPERTS, f"{_EXPERTS}experts.")
        adapter = f"adapter.adapter_{part}" if part else "adapter"
        a, b = (f"{self._prefix(site)}{module}.{adapter}.{parameter}" for parameter in FACTOR_PARAMETERS)
        return a, b

    def bias_key(self, router: Site, stacked: bool) -> str:
        """The key of a router's bias in a checkpoint."""
        return f"{self._prefix(router)}{self.name(router, stacked)}.{EXPERT_BIAS}"

    def bias_in_transformers(self, router: Site) -> str:
        """The name of that tensor in the base. MiniMax has it beside the router, and the others in it."""
        like = self._last[module_name(router).removeprefix(IN_MTP)] if router.tower else router
        module = self._spec.names.name(like, like.leaf)
        beside = self._spec.names.parse_tensor(f"{module.rpartition('.')[0]}.{ROUTER_BIAS}")
        name = beside or f"{module}.{ROUTER_BIAS}"
        if router.tower_layer is None:
            return name
        return name_in_mtp_layer(self._spec, like, router.tower_layer, self._spec.stored_names.get(name, name))

    def target_pattern(self, site: Site, part: str | None = None, canonical: bool = False) -> str:
        """For Bridge's `target_modules`: the site's like in every layer of its own stack, and in no other."""
        # Where each expert is a module, its number follows.
        module = module_name(site).replace(_EXPERTS, f"{_EXPERTS}*")
        if self.position(site) is None:
            return self._prefix(site) + module
        if module.startswith(_DEEPSTACK):
            return f"{_DEEPSTACK}*.{site.leaf}"
        if part:
            module = module.removesuffix("qkv") + part
        elif canonical and site.role is Role.EXPERTS_IN:
            module += "_up"  # it wants a half named, though it adapts an expert's gate and up as one
        if site.tower == MTP:
            return f"{self._tower}{IN_MTP}layers.*.{module.removeprefix(IN_MTP)}"
        return f"{VISION if site.tower else self._tower}{_LAYERS}.*.{module.removeprefix(VISION)}"

    def _prefix(self, site: Site) -> str:
        return self._tower if site.tower in (None, MTP) else ""


def numbering_of(spec: ModelSpec, setting: Callable[[str], Any]) -> LayerNumbering | None:
    """What Megatron's config says, if anything. `setting` gives one of its fields."""
    pattern = setting("hybrid_layer_pattern") or setting("hybrid_override_pattern")
    # A pattern has a letter for each layer, bars between pipeline stages, and the MTP layers after a slash.
    layers = len(pattern.partition("/")[0].replace("|", "")) if isinstance(pattern, str) else setting("num_layers")
    if layers == 2 * spec.layers and (pattern or setting("is_hybrid_model")):
        return "hybrid"
    return "hf" if layers == spec.layers else None


def parse_key(key: str) -> FactorKey | None:
    """None for a key that is no LoRA factor."""
    match = _KEY.fullmatch(key)
    if not (match and match["factor"]):
        return None
    a, b = (key[: match.start("factor")] + parameter for parameter in FACTOR_PARAMETERS)
    return FactorKey(a, b, *_place_of(match), match["part"])


def parse_bias_key(key: str) -> BiasKey | None:
    """None for a key that is no router's bias."""
    match = _KEY.fullmatch(key)
    return _place_of(match) if match and not match["factor"] else None


def _place_of(key: re.Match[str]) -> BiasKey:
    number = key["position"] or key["depth"]
    module = _stack_of(key) + key["module"].replace("experts.experts.", "experts.")
    return BiasKey(module, None if number is None else int(number), bool(key["layers"]) and number is None)


def _stack_of(name: re.Match[str]) -> str:
    return IN_MTP if name["depth"] else _DEEPSTACK if name["mergers"] else name["vision"] or ""


def is_known_module(module: str) -> bool:
    """Whether some model has a module of this name."""
    known = (*_MODULES.values(), *_IN_VISION_BLOCK.values())
    mergers = {parent + leaf for parent in (f"{VISION}merger.", _DEEPSTACK) for leaf in _IN_MERGER}
    return module.removeprefix(IN_MTP) in mergers.union(entry.name for entry in known)


def global_key(key: str, first_layer: int) -> str:
    """The name of a whole factor, for all experts, given its name on a rank of the stage that starts at this layer."""
    return _POSITION.sub(lambda number: str(first_layer + int(number[0])), _LOCAL_EXPERT.sub("", key))


def parse_live(name: str) -> LiveName:
    """Take apart a name from a running model's `named_modules`."""
    match = _LIVE.match(name)
    assert match  # every part is optional
    expert = _LOCAL_EXPERT.search(match["module"])
    return LiveName(
        name[: match.end("layer")] if match["layer"] else None,
        _stack_of(match) + _LOCAL_EXPERT.sub("", match["module"]),
        int(expert[1]) if expert else None,
        int(number) if (number := match["depth"] or match["merger"]) else None,
    )


def weight_attribute(site: Site, grouped_expert: int | None) -> str:
    """The attribute of the site's module that holds its base weight, or that of one of its grouped experts."""
    if grouped_expert is not None:
        return f"weight{grouped_expert}"
    return "gate_weight" if site.role is Role.SHARED_EXPERT_GATE else "weight"


def is_known(site: Site) -> bool:
    """Whether Megatron's module for the site, its split and its row order are known."""
    return _find_module(site) is not None


def module_name(site: Site) -> str:
    """Megatron's name for the site within its layer, after that of its stack if that is not the language model's."""
    return _module(site).name


def split_of(site: Site) -> Split:
    """How tensor parallelism cuts the site's matrix."""
    return _module(site).split


def row_order(site: Site, ranks: int = 1) -> Layout:
    """The rows of the one matrix that Megatron makes of the site: those of each tensor-parallel rank in turn."""
    if ranks > 1 and split_of(site) is Split.PARTS:
        return site.outputs.interleaved(ranks)
    return site.grouped_rows


def _module(site: Site) -> _MegatronModule:
    if (module := _find_module(site)) is None:
        raise LoraBridgeError(
            f"how Megatron holds {site.name(site.leaf)} is not known",
            f"Leave it out with {option('exclude', site.pattern(site.leaf))}.",
            kind=FindingKind.UNSUPPORTED,
        )
    return module


def _find_module(site: Site) -> _MegatronModule | None:
    module = _MODULES.get(site.role)
    if module and site.tower == MTP:
        return module._replace(name=IN_MTP + module.name)
    if not site.tower:
        return module if site.layer is not None or site.role in EMBEDDINGS else None
    stack, _, name = site.name(site.leaf).removeprefix(_VISION_TOWER).partition(".")
    if stack == "merger" and name in _IN_MERGER:
        return _MegatronModule(f"{VISION}merger.{name}", _IN_MERGER[name])
    if site.tower_layer is None or (site.leaf == "qkv" and len(site.outputs.parts) == 1):  # its heads are not known
        return None
    if stack == "deepstack_merger_list":
        return _MegatronModule(_DEEPSTACK + site.leaf, _IN_MERGER[site.leaf])
    return _IN_VISION_BLOCK.get(name.partition(".")[2]) if stack == "blocks" else None


def routes_to_experts(module: Any) -> bool:
    """Whether a running module is a sparse layer's MLP, or a part of one."""
    return hasattr(module, "local_expert_indices")


def local_experts_of(layer: Any) -> list[int]:
    """The global numbers of the experts that a running layer holds on this rank."""
    return list(layer.mlp.local_expert_indices)
