"""Megatron's module for each of a model's sites, by the rules in its row of the table.

This is also the one place that numbers layers, in checkpoints and in live models alike.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..adapter.adapter import LayerNumbering
from ..algebra.layout import Layout
from ..architectures.config import Config
from ..architectures.names import ROUTER_BIAS, ROUTER_STATISTICS
from ..architectures.site import MAMBA, Role, Site
from ..architectures.spec import MTP, ModelSpec, in_mtp_layer, name_in_mtp_layer
from ..common.errors import FindingKind, LoraBridgeError, TargetError
from ..common.messages import operation, option
from .model_types import MatrixRule, Split, kind_of, megatron_model, table


class MegatronModule(NamedTuple):
    """Megatron's one matrix for a site.

    Attributes:
        site: What it is.
        name: Within its layer, after that of its stack if that is not the language model's.
        on_disk: The same, as a distributed checkpoint spells it.
        layout: Its rows on a single rank. Any part that the site lacks is idle.
        rule: What the table says of its kind.
    """

    site: Site
    name: str
    on_disk: str
    layout: Layout
    rule: MatrixRule

    @property
    def split(self) -> Split:
        """How tensor parallelism cuts it."""
        return self.rule.split

    def rows(self, ranks: int = 1) -> Layout:
        """Those of each tensor-parallel rank in turn."""
        return self.layout.interleaved(ranks) if ranks > 1 and self.split is Split.PARTS else self.layout


# Outside the language model's layers, a module's name here begins with its stack's.
VISION, IN_MTP = "vision_model.", f"{MTP}."
_DEEPSTACK = f"{VISION}decoder.deepstack_merger_list."  # mergers of some of the tower's layers' outputs

EXPERT_BIAS = "expert_bias"  # a buffer of the router
EXPERT_FC2, SHARED_FC2 = "mlp.experts.linear_fc2", "mlp.shared_experts.linear_fc2"
MAMBA_PARTS = ("z", "x", "B", "C", "dt")  # a checkpoint has a tensor for each, named by a suffix to B's key
FACTOR_PARAMETERS = ("linear_in.weight", "linear_out.weight")  # A and B, within one of Bridge's adapters

_LAYERS, _EXPERTS = "decoder.layers", "mlp.experts."
_PREFIX = r"(?:(?:module|model)\.)*(?:(?:\w+\.)?language_model\.)?"
_MTP_LAYER = r"mtp\.layers\.(?P<depth>\d{1,2})\.(?:mtp_model_layer|transformer_layer)(?:\.layers\.\d+)?"
_VISION_LAYERS, _MERGERS = r"(?P<vision>vision_model\.)?decoder\.layers", rf"(?P<mergers>{re.escape(_DEEPSTACK[:-1])})"
_KEY = re.compile(
    rf"{_PREFIX}(?:(?:module|model)\.)*"
    rf"(?:(?P<layers>{_VISION_LAYERS}|{_MERGERS})\.(?:(?P<position>\d{{1,9}})\.)?|{_MTP_LAYER}\.)?"
    r"(?P<module>.+)\.(?:adapter\.(?:adapter_(?P<part>\w+)\.)?(?P<factor>linear_(?:in|out)\.weight)|expert_bias)"
)
_LIVE = re.compile(
    r"(?:module\.)*(?:(?:\w+\.)?language_model\.)?"
    rf"(?:(?P<layer>{_VISION_LAYERS}\.\d+|{_MERGERS}\.(?P<merger>\d+)|{_MTP_LAYER})(?:\.|$))?(?P<module>.*)"
)
_POSITION = re.compile(r"(?<!vision_model\.decoder\.layers\.)(?<=decoder\.layers\.)\d{1,9}(?=\.)")
_LOCAL_EXPERT = re.compile(r"local_experts\.(\d+)\.")


class FactorKey(NamedTuple):
    """What a key of a checkpoint says.

    Attributes:
        a, b: The keys of its pair.
        module: The module's name within its layer, as a `MegatronModule` has it.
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
        self.numbering, self._spec, self._row = numbering, spec, megatron_model(spec)
        self.positions = range(spec.layers * (2 if numbering == "hybrid" else 1))
        self.modules = [module for site in spec.sites if (module := find_module(spec, site))]
        self._sites = {(self.position(module.site), module.name): module.site for module in self.modules}
        if not self.modules or len(self._sites) < len(self.modules):
            raise TargetError(
                f"how Megatron's own modules hold {spec.family} is not established",
                f"See {operation('models')} for the types that each release of Megatron-Bridge has.",
                f"Use {option('to', 'megatron')} for plain shards.",
            )
        self._sites |= {(self.position(module.site), module.on_disk): module.site for module in self.modules}
        self._last = {module.name: module.site for module in self.modules if module.site.layer is not None}

    def module(self, site: Site) -> MegatronModule:
        """It raises if the table has no rule for the site."""
        return module_of(self._spec, site)

    def position(self, site: Site) -> int | None:
        """The number that Megatron gives the site's layer, within its stack."""
        if site.tower:
            return site.tower_layer
        if site.layer is None or self.numbering == "hf":
            return site.layer
        return 2 * site.layer + (1 if self.module(site).name.startswith("mlp.") else 0)

    def positions_of(self, module: str) -> Sequence[int]:
        """Those of the stack of layers that a module of this name is in."""
        return self._stacks.get(module, () if module.startswith(VISION) else self.positions)

    @cached_property
    def _stacks(self) -> dict[str, list[int]]:
        """Those that are not of all the language model's layers."""
        stacks: dict[str, list[int]] = {}
        for module in (module for module in self.modules if module.rule.stacks or module.site.tower):
            if (position := self.position(module.site)) is not None:
                stacks.setdefault(module.on_disk, []).append(position)
        return stacks

    def with_transformers_layer(self, key: str) -> str:
        """A key with the number that transformers gives its layer, which is the one that users mean."""
        return _POSITION.sub(lambda found: str(int(found[0]) // 2), key, 1) if self.numbering == "hybrid" else key

    def parse(self, position: int | None, module: str) -> Site | None:
        """The site of a module in the layer of this number. A spec lists an MTP layer's only once it is adapted."""
        if module.startswith(IN_MTP) and position is not None and (like := self._last.get(module[len(IN_MTP) :])):
            site = in_mtp_layer(self._spec, like, position)
            return site if find_module(self._spec, site) else None
        return self._sites.get((position, module))

    def name(self, site: Site, stacked: bool = False) -> str:
        """The inverse of `parse`, as a checkpoint spells it, but for the language model's prefix."""
        position, module = self.position(site), self.module(site).on_disk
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
        stack = self.positions_of(self.module(site).on_disk)
        return stack.index(position), len(stack)

    def factor_keys(self, site: Site, stacked: bool, part: str | None = None) -> tuple[str, str]:
        """The keys of its A and B in a checkpoint: the inverse of `parse_key`."""
        module = self.name(site, stacked).replace(_EXPERTS, f"{_EXPERTS}experts.")
        adapter = f"adapter.adapter_{part}" if part else "adapter"
        a, b = (f"{self._prefix(site)}{module}.{adapter}.{parameter}" for parameter in FACTOR_PARAMETERS)
        return a, b

    def bias_key(self, router: Site, stacked: bool) -> str:
        """The key of a router's bias in a checkpoint."""
        return f"{self._prefix(router)}{self.name(router, stacked)}.{EXPERT_BIAS}"

    def bias_shape(self, router: Site) -> tuple[int, ...]:
        """That of the base's tensor, which may have an axis of one first."""
        like = self._last[self.module(router).name.removeprefix(IN_MTP)]
        return self._spec.shapes.get(self.bias_in_transformers(like), (router.outputs.rows,))

    def bias_in_transformers(self, router: Site) -> str:
        """The name of that tensor in the base. It is in the router, beside it, or one module further in."""
        like = self._last[self.module(router).name.removeprefix(IN_MTP)] if router.tower else router
        module = self._spec.names.name(like, like.leaf)
        parents = (module.rpartition(".")[0], f"{module}.{ROUTER_STATISTICS}")
        elsewhere = (self._spec.names.parse_tensor(f"{parent}.{ROUTER_BIAS}") for parent in parents)
        name = next(filter(None, elsewhere), f"{module}.{ROUTER_BIAS}")
        if router.tower_layer is None:
            return name
        return name_in_mtp_layer(self._spec, like, router.tower_layer, self._spec.stored_names.get(name, name))

    def target_pattern(self, site: Site, part: str | None = None, canonical: bool = False) -> str:
        """For Bridge's `target_modules`: the site's like in every layer of its own stack, and in no other."""
        # Where each expert is a module, its number follows.
        module = self.module(site).name.replace(_EXPERTS, f"{_EXPERTS}*")
        if self.position(site) is None:
            return self._prefix(site) + module
        if module.startswith(_DEEPSTACK):
            return f"{_DEEPSTACK}*.{site.leaf}"
        if part:
            module = module.removesuffix("qkv") + part
        elif canonical and site.role is Role.EXPERTS_IN:
            module += "_up"  # it wants a half named, though it adapts an expert's gate and up as one
        if site.tower == MTP:
            return f"{self._row.prefix}{IN_MTP}layers.*.{module.removeprefix(IN_MTP)}"
        return f"{VISION if site.tower else self._row.prefix}{_LAYERS}.*.{module.removeprefix(VISION)}"

    def _prefix(self, site: Site) -> str:
        return self._row.prefix if site.tower in (None, MTP) else ""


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
    return any(module.removeprefix(IN_MTP) == rule.module for row in table().values() for rule in row.matrices.values())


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


def find_module(spec: ModelSpec, site: Site) -> MegatronModule | None:
    """None unless the model's row has a rule for the site."""
    row = megatron_model(spec)
    rule = row.matrices.get(kind_of(site))
    if rule is None or (site.tower == MTP and not row.has_mtp):
        return None
    on_disk = rule.stacks.get(layer_type(spec, site)) if rule.stacks else rule.module
    if on_disk is None:
        return None
    stack = IN_MTP if site.tower == MTP else ""
    return MegatronModule(site, stack + rule.module, stack + on_disk, layout_by(rule, spec, site), rule)


def module_of(spec: ModelSpec, site: Site) -> MegatronModule:
    """The same, or a refusal."""
    if (module := find_module(spec, site)) is None:
        raise unknown_site(site)
    return module


def unknown_site(site: Site) -> LoraBridgeError:
    """The refusal of a site whose split and row order are not known."""
    return LoraBridgeError(
        f"how Megatron holds {site.name(site.leaf)} is not known",
        f"Leave it out with {option('exclude', site.pattern(site.leaf))}.",
        kind=FindingKind.UNSUPPORTED,
    )


def layout_by(rule: MatrixRule, spec: ModelSpec, site: Site) -> Layout:
    """The site's rows in the rule's order. Attention that has no keys or values of its own still has rows for them."""
    if not rule.parts:
        return site.outputs
    sizes = dict(site.outputs.runs)
    idle = site.groups * sizes.get("q", 0) // max(spec.heads, 1)
    in_order = Layout.of(**{part: sizes.get(part, idle) for part in rule.parts})
    return in_order.interleaved(site.groups) if rule.by_group else in_order


def layer_type(spec: ModelSpec, site: Site) -> str:
    """What the config's `layer_types` calls the site's layer, if anything."""
    listed = Config(spec.config).sequence("layer_types", str) or []
    return str(listed[site.layer]) if site.layer is not None and site.layer < len(listed) else ""


def routes_to_experts(module: Any) -> bool:
    """Whether a running module is a sparse layer's MLP, or a part of one."""
    return hasattr(module, "local_expert_indices")


def local_experts_of(layer: Any) -> list[int]:
    """The global numbers of the experts that a running layer holds on this rank."""
    return list(layer.mlp.local_expert_indices)
