"""Where ms-swift's LoRA modules differ from Bridge's, on disk and in memory alike."""

from __future__ import annotations

import re

from einops import rearrange

from ....algebra.layout import Layout
from ....common.lazy import torch
from ....common.spelling import option
from ....errors import FindingKind, LoraBridgeError
from ....models.config import Config
from ....models.site import UNCOMMON, Role, Site
from ....models.spec import ModelSpec
from .. import names

_KEY = re.compile(r"(.+)\.lora_[AB]\.default\.weight")


def parse_key(key: str) -> names.FactorKey | None:
    """None for a key that is not one of ms-swift's factors."""
    match = _KEY.fullmatch(key)
    pair = match and names.parse_key(f"{match[1]}.adapter.{names.FACTOR_PARAMETERS[0]}")
    if not match or not pair:
        return None
    return pair._replace(a=f"{match[1]}.lora_A.default.weight", b=f"{match[1]}.lora_B.default.weight")


def rows_of(spec: ModelSpec, site: Site, ranks: int) -> Layout:
    """B's rows over all ranks, after `group_gates`. ms-swift's DeltaNet has them by key head, whatever the TP."""
    if site.role in UNCOMMON:
        raise LoraBridgeError(
            f"the order in which ms-swift holds the rows of {names.module_name(site)} is unproved",
            f"Train without it, or do without what it learnt: {option('exclude', names.module_name(site))}.",
            kind=FindingKind.UNSUPPORTED,
        )
    if site.role is Role.DELTA_NET_IN:
        return site.outputs.interleaved(Config(spec.config).integer("linear_num_key_heads"))
    return names.row_order(site, ranks)


def group_gates(site: Site, b: torch.Tensor) -> torch.Tensor:
    """In gated attention ms-swift has each query head's gate after it, and Megatron a group's gates together."""
    return _move_gates(site, b, "(head gate row)", "(gate head row)")


def alternate_gates(site: Site, b: torch.Tensor) -> torch.Tensor:
    """The inverse of `group_gates`."""
    return _move_gates(site, b, "(gate head row)", "(head gate row)")


def _move_gates(site: Site, b: torch.Tensor, old: str, new: str) -> torch.Tensor:
    if "q_gate" not in site.outputs.parts:
        return b
    rows = dict(names.row_order(site).runs)
    groups = rearrange(b, "expert (group row) r -> expert group row r", group=site.groups)
    queries, others = groups.tensor_split([2 * rows["q"]], 2)
    queries = rearrange(queries, f"expert group {old} r -> expert group {new} r", gate=2, row=rows["k"])
    return torch.cat([queries, others], 2).flatten(1, 2)
