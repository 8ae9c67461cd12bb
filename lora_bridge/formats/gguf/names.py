"""The tensors that llama.cpp has for a site, and their names."""

from __future__ import annotations

from collections.abc import Mapping

from ...algebra.layout import Layout
from ...models.names import Prefixes
from ...models.site import Role, Site
from ...models.spec import ModelSpec
from .model_types import architecture_of

_PACKED_BY_KEY_HEAD = "in_proj_qkvz"


class GgufNames:
    """The name table of one model."""

    def __init__(self, spec: ModelSpec) -> None:
        import gguf

        self._architecture = architecture_of(spec)
        known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
        self._map = gguf.get_tensor_name_map(known[self._architecture.name], spec.layers)

    def modules(self, site: Site) -> Mapping[str, Layout]:
        """The site's tensors, each under the name that transformers would have for it."""
        if site.role is Role.DELTA_NET_IN and _PACKED_BY_KEY_HEAD in site.modules:
            others = {leaf: rows for leaf, rows in site.modules.items() if leaf != _PACKED_BY_KEY_HEAD}
            return {"in_proj_qkv": site.outputs.only({"q", "k", "v"}), "in_proj_z": site.outputs.only({"z"}), **others}
        return site.modules if self._architecture.fuses_experts else site.separate

    def tensor(self, site: Site, leaf: str) -> str | None:
        """The base's tensor, if it has one. The package's map knows only the names of models that have no tower."""
        name = self._map.get_name(Prefixes().of(site, site.name(leaf)))
        return name and f"{name}.weight"


def factor_keys(tensor: str) -> tuple[str, str]:
    """Those of the A and the B that adapt a tensor."""
    return f"{tensor}.lora_a", f"{tensor}.lora_b"
