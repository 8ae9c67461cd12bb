"""Megatron's name table: its module for each site, how tensor parallelism cuts that, and its row order.

This is also the one place that numbers layers, in checkpoints and in live models alike.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from ...adapter.adapter import LayerNumbering
from ...algebra.layout import Layout
from ...common.spelling import option
from ...errors import FindingKind, LoraBridgeError
from ...models.site import EMBEDDINGS, Role, Site
from ...models.spec import ModelSpec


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
# The model types that Megatron is known to build from these modules.
FAMILIES = frozenset(
    {
        *("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa", "gpt_oss", "llama"),
        *("minimax_m2", "mistral", "mixtral", "nemotron_h", "olmoe"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"),
        *("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text"),
    }
)
# Bridge 0.8 builds these as a HybridModel, in which attention and the MLP each count as a layer. Nemotron-H is one
# too, but has a single block to a layer in transformers as well, so its numbers never differ.
HYBRID_FAMILIES = frozenset({"glm_moe_dsa", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text"})
EXPERT_BIAS = "expert_bias"  # a buffer of the router
# Bridge expects it in the checkpoints of these types' adapters.
WITH_EXPERT_BIAS = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa", "minimax_m2", "nemotron_h")
MAMBA_PARTS = ("z", "x", "B", "C", "dt")  # a checkpoint has a tensor for each, named by a suffix to B's key
FACTOR_PARAMETERS = ("linear_in.weight", "linear_out.weight")  # A and B, within one of Bridge's adapters

_LAYERS, _EXPERTS, _TOWER = "decoder.layers", "mlp.experts.", "language_model."
_KEY = re.compile(
    r"(?:(?:module|model|language_model)\.)*(?:(?P<layers>decoder\.layers)\.(?:(?P<position>\d{1,9})\.)?)?"
    r"(?P<module>.+)\.adapter\.(?:adapter_(?P<part>\w+)\.)?(?P<factor>linear_(?:in|out)\.weight)"
)
_LIVE = re.compile(r"(?:module\.)*(?:language_model\.)?(?:(?P<layer>decoder\.layers\.\d+)(?:\.|$))?(?P<module>.*)")
_POSITION = re.compile(r"(?<=decoder\.layers\.)\d{1,9}(?=\.)")
_LOCAL_EXPERT = re.compile(r"local_experts\.(\d+)\.")
_LAYER_NUMBER = re.compile(r"(?<=decoder\.layers\.)\d+")


class FactorKey(NamedTuple):
    """What a key of a checkpoint says.

    Attributes:
        a, b: The keys of its pair.
        module: The module's name within its layer.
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


class LiveName(NamedTuple):
    """What the name of a live module says.

    Attributes:
        layer: The name of the layer that it is in, if any. The number there counts within a pipeline stage.
        module: Its name within that layer. It is empty for the layer itself.
        local_expert: Its expert's number on this rank, if each expert is a module of its own.
    """

    layer: str | None
    module: str
    local_expert: int | None


class MegatronNames:
    """The names of one model's sites in Megatron's own modules."""

    def __init__(self, spec: ModelSpec, numbering: LayerNumbering = "hf") -> None:
        if spec.family not in FAMILIES:
            raise LoraBridgeError(
                f"how Megatron's own modules hold {spec.family} is not established",
                f"Use {option('to', 'megatron')} for plain shards.",
            )
        self.numbering = numbering
        self._tower = _TOWER if spec.multimodal else ""
        self._sites = {(self.position(site), module_name(site)): site for site in spec.sites if is_known(site)}
        self.positions = range(spec.layers * (2 if numbering == "hybrid" else 1))

    def position(self, site: Site) -> int | None:
        """The number that Megatron gives the site's layer."""
        if site.layer is None or self.numbering == "hf":
            return site.layer
        return 2 * site.layer + (1 if module_name(site).startswith("mlp.") else 0)

    def with_transformers_layer(self, key: str) -> str:
        """A key with the number that transformers gives its layer, which is the one that users mean."""
        return _POSITION.sub(lambda found: str(int(found[0]) // 2), key, 1) if self.numbering == "hybrid" else key

    def parse(self, position: int | None, module: str) -> Site | None:
        """The site of a module in the layer of this number."""
        return self._sites.get((position, module))

    def name(self, site: Site) -> str:
        """The inverse of `parse`, as one name within the language model."""
        position = self.position(site)
        return module_name(site) if position is None else f"{_LAYERS}.{position}.{module_name(site)}"

    def factor_keys(self, site: Site, stacked: bool, part: str | None = None) -> tuple[str, str]:
        """The keys of its A and B in a checkpoint: the inverse of `parse_key`."""
        module = f"{_LAYERS}.{module_name(site)}" if stacked and site.layer is not None else self.name(site)
        module = module.replace(_EXPERTS, f"{_EXPERTS}experts.")
        adapter = f"adapter.adapter_{part}" if part else "adapter"
        a, b = (f"{self._tower}{module}.{adapter}.{parameter}" for parameter in FACTOR_PARAMETERS)
        return a, b

    def target_pattern(self, site: Site, part: str | None = None, canonical: bool = False) -> str:
        """For Bridge's `target_modules`: the site's like in every layer, but none in a vision tower or an MTP layer."""
        if site.layer is None:
            return self._tower + module_name(site)
        module = module_name(site).replace(
            _EXPERTS, f"{_EXPERTS}*"
        )  # where each expert is a module, its number follows
        if part:
            module = module.removesuffix("qkv") + part
        elif canonical and site.role is Role.EXPERTS_IN:
            module += "_up"  # it wants a half named, though it adapts an expert's gate and up as one
        return f"{self._tower}{_LAYERS}.*.{module}"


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
    if not (match := _KEY.fullmatch(key)):
        return None
    a, b = (key[: match.start("factor")] + parameter for parameter in FACTOR_PARAMETERS)
    position = None if match["position"] is None else int(match["position"])
    module = match["module"].replace("experts.experts.", "experts.")
    return FactorKey(a, b, module, position, bool(match["layers"]) and position is None, match["part"])


def global_key(key: str, first_layer: int) -> str:
    """The name of a whole factor, for all experts, given its name on a rank of the stage that starts at this layer."""
    return _LAYER_NUMBER.sub(lambda number: str(first_layer + int(number[0])), _LOCAL_EXPERT.sub("", key))


def parse_live(name: str) -> LiveName:
    """Take apart a name from a running model's `named_modules`."""
    match = _LIVE.match(name)
    assert match  # every part is optional
    expert = _LOCAL_EXPERT.search(match["module"])
    layer = name[: match.end("layer")] if match["layer"] else None
    return LiveName(layer, _LOCAL_EXPERT.sub("", match["module"]), int(expert[1]) if expert else None)


def weight_attribute(site: Site, grouped_expert: int | None) -> str:
    """The attribute of the site's module that holds its base weight, or that of one of its grouped experts."""
    if grouped_expert is not None:
        return f"weight{grouped_expert}"
    return "gate_weight" if site.role is Role.SHARED_EXPERT_GATE else "weight"


def is_known(site: Site) -> bool:
    """Whether Megatron's module for the site, its split and its row order are known."""
    return site.role in _MODULES and (site.layer is not None or site.role in EMBEDDINGS)


def module_name(site: Site) -> str:
    """Megatron's name for the site, within its layer."""
    return _module(site).name


def split_of(site: Site) -> Split:
    """How tensor parallelism cuts the site's matrix."""
    return _module(site).split


def row_order(site: Site, ranks: int = 1) -> Layout:
    """The rows of the one matrix that Megatron makes of the site: those of each tensor-parallel rank in turn."""
    if ranks > 1 and split_of(site) is Split.PARTS:
        return site.outputs.interleaved(ranks)
    return site.outputs.interleaved(site.groups)


def _module(site: Site) -> _MegatronModule:
    if not is_known(site):
        raise LoraBridgeError(
            f"how Megatron holds {site.name(site.leaf)} is not known",
            f"Leave it out with {option('exclude', site.pattern(site.leaf))}.",
            kind=FindingKind.UNSUPPORTED,
        )
    return _MODULES[site.role]


def routes_to_experts(module: Any) -> bool:
    """Whether a running module is a sparse layer's MLP, or a part of one."""
    return hasattr(module, "local_expert_indices")


def local_experts_of(layer: Any) -> list[int]:
    """The global numbers of the experts that a running layer holds on this rank."""
    return list(layer.mlp.local_expert_indices)
