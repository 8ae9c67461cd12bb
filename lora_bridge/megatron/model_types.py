"""How Megatron holds each model type. `./dev bridge-table` writes the table from Megatron-Bridge's own models."""

from __future__ import annotations

from enum import Enum
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from ..architectures.site import Role, Site
from ..architectures.spec import MTP, ModelSpec
from ..conversion.verdict import Support

RECORD = Path(__file__).with_suffix(".json")
WITHOUT_EXPERTS = " without experts"  # after the type's name, for a second row where Bridge builds that another way


class Split(Enum):
    """What a tensor-parallel rank holds of a matrix."""

    ROWS = "rows"  # one of equal blocks of rows
    PARTS = "parts"  # a slice of each part's rows
    COLUMNS = "columns"
    NONE = "none"  # all of it


class MatrixRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """How Megatron holds one kind of site, at any size.

    Attributes:
        module: Its name within its layer, after that of its stack if that is not the language model's.
        split: How tensor parallelism cuts it.
        parts: The order of its parts, if it has several. Megatron computes nothing from one that the site lacks.
        by_group: They take turns, once for each key-value head.
        fault: Why Bridge's LoRA there does not add `B A` to the weight: the module has a norm after its product, or a
            forward pass has shown it.
        stacks: Where each type of layer is saved apart from the others: its name in a checkpoint, by that type.
    """

    module: str
    split: Split
    parts: tuple[str, ...] = ()
    by_group: bool = False
    fault: Literal["norm", "seen"] | None = None
    stacks: dict[str, str] = {}


class MegatronModel(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is particular to one model type.

    Attributes:
        releases: The lines of Bridge that have it. One is proved if its forward pass has given PEFT's logits.
        prefix: What stands before the language model's keys.
        stacks_layers: A checkpoint has layers that are all alike under one key.
        may_be_hybrid: The newest Bridge builds it as a HybridModel, in which attention and the MLP each count as a
            layer. Nemotron-H is one too, but has a single block to a layer in transformers as well.
        has_expert_bias: Its routers balance their experts by a bias.
        overlaps_shared_experts: Bridge builds it with the overlap of shared experts on.
        has_mtp: Its MTP layers have the names that our spec gives them.
        has_recipe: Bridge can build it from transformers' config. If not, its LoRA is judged in plain megatron-core.
        unknown: The kinds of site in its layers that no rule fits, where it could be built.
        matrices: By `kind_of`.
    """

    releases: dict[str, Literal["proved", "unproved"]] = {}
    prefix: str = ""
    stacks_layers: bool = False
    may_be_hybrid: bool = False
    has_expert_bias: bool = False
    overlaps_shared_experts: bool = False
    has_mtp: bool = False
    has_recipe: bool = True
    unknown: tuple[str, ...] = ()
    matrices: dict[str, MatrixRule] = {}


@cache
def table() -> dict[str, MegatronModel]:
    """By model type."""
    return msgspec.json.decode(RECORD.read_bytes(), type=dict[str, MegatronModel])


def megatron_model(spec: ModelSpec) -> MegatronModel:
    """Its row, which is empty if the table lacks it."""
    dense = None if spec.experts else table().get(spec.family + WITHOUT_EXPERTS)
    return dense or table().get(spec.family, MegatronModel())


def kind_of(site: Site) -> str:
    """A site's role, or its name where it has none. Its parts follow, so that no rule is taken for other ones."""
    is_nameless = site.role in (Role.OTHER, Role.OTHER_EMBEDDING) or site.tower not in (None, MTP)
    kind = site.name_in_layer(site.leaf) if is_nameless else site.role.name.lower()
    return " ".join([kind, *sorted(site.outputs.parts)]) if len(site.outputs.parts) > 1 else kind


def megatron_support(model_type: str, release: str) -> Support:
    """How far this line of Bridge goes on the type."""
    row = table().get(model_type, MegatronModel())
    is_partial = row.unknown or any(rule.fault for rule in row.matrices.values())
    verdict = row.releases.get(release)
    return "in part" if verdict == "proved" and is_partial else verdict or "refused"


def has_router_biases(spec: ModelSpec) -> bool:
    """Whether the model's routers balance their experts by a bias."""
    return megatron_model(spec).has_expert_bias and spec.experts > 0


def megatron_types() -> list[str]:
    """Those that have a row."""
    return [name for name in table() if not name.endswith(WITHOUT_EXPERTS)]
