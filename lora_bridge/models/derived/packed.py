"""Modules that hold several projections, one after the other. Shapes alone do not show that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...algebra.layout import Layout
from ..site import Site

CUT_MODULES = {"glm4": "mlp.gate_up_proj"}  # by model type
# In its remote code. Their rows are in the plain order, which a checkpoint does not show.
CHATGLM_MODULES = ("self_attention.query_key_value", "self_attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h")


def with_parts(site: Site, document: Mapping[str, Any]) -> Site:
    """The site, with a part and another name for each projection if it is such a module."""
    if site.layer is None or site.name_in_layer(site.leaf) != CUT_MODULES.get(document["model_type"]):
        return site
    layout = Layout.of(gate=site.outputs.rows // 2, up=site.outputs.rows // 2)
    return replace(
        site,
        outputs=layout,
        modules={site.leaf: layout},
        aliases={f"{part}_proj": layout.only([part]) for part in layout.parts},
        stored={name: held._replace(rows=layout) for name, held in site.stored.items()},
    )
