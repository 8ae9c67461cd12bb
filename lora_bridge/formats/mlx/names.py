"""mlx-lm's names for a model's modules, and the shapes of their factors."""

from __future__ import annotations

from ...models.names import ParsedName, Prefixes
from ...models.site import Role, Site
from ...models.spec import ModelSpec

WEIGHTS_FILE = "adapters.safetensors"
A, B, MAGNITUDE = "lora_a", "lora_b", "m"  # the last segment of a key

_MULTIMODAL = Prefixes("language_model.model.", "language_model.")
# By model type: how the path of a layer's router and experts differs from transformers'.
_SWITCH_MLP = {".experts": ".switch_mlp"}
_RENAMED: dict[str, dict[str, str]] = {
    "gemma4": {".experts": ".experts.switch_glu"},
    "gemma4_text": {".experts": ".experts.switch_glu"},
    "gpt_oss": {},
    "llama4": {},
    "mixtral": {".mlp": ".block_sparse_moe", **_SWITCH_MLP},
}


def module_name(spec: ModelSpec, site: Site, leaf: str) -> str:
    """The full name of one of `site.separate`."""
    name = site.name(leaf)
    if site.experts or site.role is Role.ROUTER:
        for old, new in _RENAMED.get(spec.family, _SWITCH_MLP).items():
            name = name.replace(f"{old}.", f"{new}.")
    return (_MULTIMODAL if spec.multimodal else Prefixes()).of(site, name)


class MlxNames:
    """The inverse of `module_name`, for one model."""

    def __init__(self, spec: ModelSpec) -> None:
        self._canonical = spec.names.canonical
        self._modules = {
            self._canonical(module_name(spec, site, leaf)): ParsedName(site, rows)
            for site in spec.sites
            if not site.tower
            for leaf, rows in site.separate.items()
        }

    def parse(self, name: str) -> ParsedName | None:
        """The module that a name means, with any prefix."""
        return self._modules.get(self._canonical(name))


def factor_shapes(site: Site, rows: int, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of A and B. They are the transposes of PEFT's, except in experts."""
    if site.experts:
        return (site.experts, rank, site.inputs), (site.experts, rows, rank)
    return (site.inputs, rank), (rank, rows)
