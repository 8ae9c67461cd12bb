"""Layers for multi-token prediction (MTP). Checkpoints and some trainers have them, but transformers does not.

They have no part in the model's logits, so they count as a tower.
"""

from __future__ import annotations

from dataclasses import replace

from .names import LAYERS
from .site import Role, Site
from .spec import ModelSpec

MTP = "mtp"
_ATTENTION = (Role.QKV, Role.ATTENTION_OUT)


def in_mtp_layer(spec: ModelSpec, like: Site, depth: int) -> Site:
    """The site in the MTP layer of this number that is as this one of the language model."""
    stored = {name_in_mtp_layer(spec, like, depth, name): held for name, held in like.stored.items()}
    path = name_in_mtp_layer(spec, like, depth, like.path)
    return replace(like, path=path, layer=None, tower=MTP, tower_layer=depth, stored=stored)


def name_in_mtp_layer(spec: ModelSpec, like: Site, depth: int, name: str) -> str:
    """What checkpoints call a module or a tensor of that layer, given its name in the layer of `like`."""
    within = name.partition(f"{LAYERS}.{like.layer}.")[2]
    if spec.family == "nemotron_h":  # attention and the experts are a layer each
        return f"{MTP}.{LAYERS}.{2 * depth + (like.role not in _ATTENTION)}.{within}"
    if spec.family.startswith("qwen"):
        return f"{MTP}.{LAYERS}.{depth}.{within}"
    return f"{spec.prefixes.body}{LAYERS}.{spec.layers + depth}.{within}"
