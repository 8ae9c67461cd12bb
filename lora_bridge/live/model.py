"""This rank's share of a Megatron model, in the spec's terms."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..base.ranks import distributed
from ..formats.bridge.modules import refuse_interleaved, sites_by_module
from ..spec import ModelSpec, Site

_NAME = re.compile(r"(?:module\.)*(?:language_model\.)?(?:(decoder\.layers\.\d+)\.)?(.+)")
_LAYER = re.compile(r"(?:module\.)*(?:language_model\.)?decoder\.layers\.\d+")
_LOCAL_EXPERT = re.compile(r"local_experts\.(\d+)\.")


@dataclass(frozen=True)
class Place:
    """A module of the language model that is a site."""

    name: str
    module: Any
    site: Site
    experts: range  # global numbers


@dataclass(frozen=True)
class Stage:
    """The part of a pipeline that some chunks hold."""

    layers: frozenset[int]  # global numbers
    first: bool  # it has the embedding
    last: bool  # it has the head


def _is_language_model(module: Any) -> bool:
    return all(hasattr(module, name) for name in ("decoder", "config", "pre_process", "post_process", "vocab_size"))


def chunks_of(model: Any) -> list[Any]:
    chunks = list(model) if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise LoraBridgeError("the model must be a Megatron module, or a list of its pipeline chunks")
    return chunks


class LocalModel:
    def __init__(self, model: Any, spec: ModelSpec) -> None:
        self.chunks, self.spec = chunks_of(model), spec
        self.modules = [(chunk, name, module) for chunk in self.chunks for name, module in chunk.named_modules()]
        self.root: Any = next((module for _, _, module in self.modules if _is_language_model(module)), None)
        self.config: Any = getattr(self.root, "config", None)
        refuse_interleaved(lambda name: getattr(self.config, name, None))
        for field, expected in (
            ("num_layers", spec.layers),
            ("num_attention_heads", spec.heads),
            ("num_moe_experts", spec.experts),
        ):
            if self.config is not None and (getattr(self.config, field) or 0) != expected:
                problem = f"the model has {field} = {getattr(self.config, field)}, but its base's config {expected}"
                raise LoraBridgeError(problem, "Was this adapter trained on another model?")

    def places(self) -> Iterator[Place]:
        sites = sites_by_module(self.spec)
        for chunk, name, module in self.modules:
            if not (match := _NAME.fullmatch(name)):
                continue
            layer = chunk.get_submodule(name[: match.end(1)]) if match[1] else None
            site = sites.get((None if layer is None else layer.layer_number - 1, _LOCAL_EXPERT.sub("", match[2])))
            if site is None:
                continue
            experts = range(1)
            if site.experts and layer is not None:
                local, one = layer.mlp.local_expert_indices, _LOCAL_EXPERT.search(match[2])
                experts = range(local[0], local[-1] + 1)
                experts = experts[int(one[1]) :][:1] if one else experts
            yield Place(name, module, site, experts)

    def stage(self) -> Stage:
        """Which part of the pipeline this rank was given."""
        named = (module for _, name, module in self.modules if _LAYER.fullmatch(name))
        layers = frozenset(module.layer_number - 1 for module in named if hasattr(module, "layer_number"))
        roots = [module for _, _, module in self.modules if _is_language_model(module)]
        return Stage(layers, any(root.pre_process for root in roots), any(root.post_process for root in roots))

    def has_expert_bias(self) -> bool:
        """Whether a router balances its load by a bias, which training moves outside the optimizer."""
        return any(getattr(module, "expert_bias", None) is not None for _, _, module in self.modules)

    def position(self, site: Site) -> tuple[int, int]:
        """This rank's number in the group that cuts the site's matrix, and that group's size."""
        if not distributed():
            return 0, 1
        group = getattr(getattr(self.root, "pg_collection", None), "expt_tp" if site.experts else "tp", None)
        if group is None:
            from megatron.core import parallel_state as state

            group = (
                state.get_expert_tensor_parallel_group() if site.experts else state.get_tensor_model_parallel_group()
            )
        return group.rank(), group.size()


@dataclass(frozen=True)
class Cut:
    """Which slice of a matrix this rank holds. `axis` counts from the end."""

    axis: int = -1
    index: int = 0
    count: int = 1

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.chunk(self.count, self.axis)[self.index]


def find_cut(name: str, local: torch.Tensor, whole: tuple[int, int], position: tuple[int, int]) -> Cut:
    if (
        type(local.data) is not torch.Tensor
        or local.is_meta
        or not local.is_floating_point()
        or local.element_size() < 2
    ):
        raise LoraBridgeError(
            f"{name} is no plain floating-point tensor", "FSDP, FP8 and meta tensors are not supported."
        )
    (rows, columns), (index, count) = local.shape[-2:], position
    cuts = {
        (rows * count, columns): Cut(-2, index, count),
        (rows, columns * count): Cut(-1, index, count),
        (rows, columns): Cut(),
    }
    if whole not in cuts:
        raise LoraBridgeError(
            f"{name} has shape {list(local.shape)}, which is no slice of {list(whole)} among {count} ranks",
            "Is this the model that the adapter and its config are for?",
        )
    return cuts[whole]
