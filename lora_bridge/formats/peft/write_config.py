"""The config that makes PEFT adapt exactly the modules that a file has, each at its own rank and alpha."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from ...adapter import Adapter
from ...conversion.slots import Slot, alpha_of
from ...models.names import for_each_expert
from ...models.parameters import modules_of
from ...models.site import Role, Site
from ...models.spec import ModelSpec
from .names import ambiguous_targets
from .outputs import plain_config
from .patterns import suffixes


class _Targets:
    """The names that PEFT matches in a model. With `separate`, each expert is a module of its own."""

    def __init__(self, spec: ModelSpec, separate: bool) -> None:
        self._spec, self._separate = spec, separate
        self._ambiguous = ambiguous_targets(spec, separate)
        self._with_ending: Counter[str] = Counter()
        for site in spec.sites:
            # PEFT also takes the name of an expert's gate or up for the fused experts, so those count too.
            for leaf in site.separate if separate else {**site.separate, **site.modules}:
                self._with_ending.update(ending for name in self.names(site, leaf) for ending in suffixes(name))
        if spec.source != "family":  # a norm or a container may have the same ending as a matrix
            own = {spec.names.name(site, leaf) for site in spec.sites for leaf in site.modules}
            self._with_ending.update(ending for name in modules_of(spec) - own for ending in suffixes(name))

    def is_parameter(self, site: Site) -> bool:
        """Whether PEFT reaches the site through `target_parameters`."""
        return site.role is Role.ROUTER or (bool(site.experts) and not self._separate)

    def names(self, site: Site, leaf: str) -> list[str]:
        """The name of a module or a parameter, or the names of that module in each expert."""
        name = self._spec.names.name(site, leaf, legacy=self._separate)
        if site.experts and self._separate:
            return for_each_expert(name, range(site.experts))
        return [f"{name}.weight" if site.role is Role.ROUTER else name]

    def shortest(self, names: Collection[str]) -> list[str]:
        """For each name, the shortest ending that picks out nothing but these names."""
        if self._spec.multimodal:  # the config may not describe a tower, so only a full name is sure to miss it
            return sorted(names)
        chosen = Counter(ending for name in names for ending in suffixes(name))
        exact = {ending for ending, count in chosen.items() if count == self._with_ending[ending]} - self._ambiguous
        return sorted({next((ending for ending in suffixes(name) if ending in exact), name) for name in names})


def config_for(adapter: Adapter, spec: ModelSpec, slots: Collection[Slot], separate: bool) -> dict[str, Any]:
    """The commonest rank and alpha are its own, and the others go into its patterns."""
    targets, modules, parameters = _Targets(spec, separate), set[str](), set[str]()
    by_rank_and_alpha: dict[tuple[int, float], set[str]] = defaultdict(set)
    for slot in slots:
        names = targets.names(slot.site, slot.leaf)
        (parameters if targets.is_parameter(slot.site) else modules).update(names)
        by_rank_and_alpha[slot.rank, alpha_of(slot.scale, slot.rank)].update(names)
    commonest = min(by_rank_and_alpha, key=lambda pair: (-len(by_rank_and_alpha[pair]), pair))
    config = plain_config(adapter, *commonest, targets.shortest(modules))
    del by_rank_and_alpha[commonest]
    patterns = {
        re.escape(ending): pair for pair, group in by_rank_and_alpha.items() for ending in targets.shortest(group)
    }
    config["rank_pattern"] = {pattern: rank for pattern, (rank, _) in patterns.items()}
    config["alpha_pattern"] = {pattern: alpha for pattern, (_, alpha) in patterns.items()}
    if any(slot.site.transposed and not (slot.site.experts or slot.site.is_embedding) for slot in slots):
        config["fan_in_fan_out"] = True
    dropout = adapter.config.get("lora_dropout")
    if parameters:  # PEFT has no dropout for these
        config["target_parameters"] = targets.shortest(parameters)
    elif isinstance(dropout, float) and 0 < dropout < 1:
        config["lora_dropout"] = dropout
    return config
