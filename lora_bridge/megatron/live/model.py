"""This rank's share of a Megatron model, in the spec's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ...adapter.adapter import LayerNumbering
from ...architectures.site import Role, Site
from ...architectures.spec import ModelSpec
from ...common.errors import LiveModelError, wrong_model
from ...common.lazy import torch
from ...common.ranks import is_distributed
from ...conversion.base_model import BaseModel
from ..modules import refuse_interleaved
from ..names import (
    EXPERT_BIAS,
    MegatronModule,
    MegatronNames,
    local_experts_of,
    numbering_of,
    parse_live,
    routes_to_experts,
)

# By a model's first chunk, so that `from_megatron` need not be told what `load_into_megatron` was.
known_bases: WeakKeyDictionary[Any, BaseModel] = WeakKeyDictionary()


@dataclass(frozen=True)
class SiteModule:
    """A module of the language model that is a site.

    Attributes:
        name: Its name in its chunk.
        module: The module itself.
        held: What it is, and how Megatron holds that.
        experts: The global numbers of the experts that it holds, or `range(1)`.
        grouped: It holds all of this rank's experts, and is not just one's own.
    """

    name: str
    module: Any
    held: MegatronModule
    experts: range
    grouped: bool

    @property
    def site(self) -> Site:
        """What it is."""
        return self.held.site


@dataclass(frozen=True)
class PipelineShare:
    """The part of a pipeline that some chunks hold. `positions` are Megatron's global numbers of their layers."""

    positions: frozenset[int]
    numbering: LayerNumbering
    has_embedding: bool
    has_head: bool


class TensorGroup(NamedTuple):
    """This rank's number in the group that shares a matrix, and that group's size."""

    rank: int
    size: int


class LocalModel:
    """This rank's chunks. Making it raises if their config is not that of the spec's model."""

    def __init__(self, model: Any, spec: ModelSpec) -> None:
        self.chunks, self.spec = chunks_of(model), spec
        self.modules = [(chunk, name, module) for chunk in self.chunks for name, module in chunk.named_modules()]
        self._roots = [module for _, _, module in self.modules if _is_language_model(module)]
        self._root: Any = next(iter(self._roots), None)
        self.config: Any = getattr(self._root, "config", None)
        refuse_interleaved(lambda name: getattr(self.config, name, None))
        self.numbering = numbering_of(spec, self._setting) or "hf"
        layers = spec.layers * (2 if self.numbering == "hybrid" else 1)
        sizes = {"num_layers": layers, "num_attention_heads": spec.heads, "num_moe_experts": spec.experts}
        if not spec.experts and not any(routes_to_experts(module) for _, _, module in self.modules):
            del sizes["num_moe_experts"]  # a config may count experts that none of its layers has, as Nemotron-H's does
        for field, expected in sizes.items() if self.config is not None else ():
            if (getattr(self.config, field) or 0) != expected:
                problem = f"the model has {field} = {getattr(self.config, field)}, but its base's config {expected}"
                raise LiveModelError(problem, wrong_model())

    def _setting(self, name: str) -> Any:
        """Some hybrid models keep their pattern of layers outside their config."""
        return getattr(self.config, name, None) or getattr(self._root, name, None)

    @property
    def is_tied(self) -> bool:
        """Whether the head is the embedding, here or in the base."""
        return self.spec.tied or getattr(self._root, "share_embeddings_and_output_weights", False)

    def places(self) -> Iterator[SiteModule]:
        """Every module that is a site."""
        names = MegatronNames(self.spec, self.numbering)
        for chunk, name, module in self.modules:
            parsed = parse_live(name)
            layer = chunk.get_submodule(parsed.layer) if parsed.layer else None
            position = _position_of(layer) if layer is not None and parsed.position is None else parsed.position
            site = names.parse(position, parsed.module)
            if site is None:
                continue
            experts = range(1)
            if site.experts and layer is not None:
                local = local_experts_of(layer)
                numbers = local if parsed.local_expert is None else [local[parsed.local_expert]]
                experts = range(numbers[0], numbers[-1] + 1)
            grouped = bool(site.experts) and parsed.local_expert is None
            yield SiteModule(name, module, names.module(site), experts, grouped)

    def pipeline_share(self) -> PipelineShare:
        """Which part of the pipeline this rank was given."""
        named = ((parse_live(name), module) for _, name, module in self.modules if hasattr(module, "layer_number"))
        return PipelineShare(
            frozenset(_position_of(module) for name, module in named if name.layer and not name.module),
            self.numbering,
            any(root.pre_process for root in self._roots),
            any(root.post_process for root in self._roots),
        )

    def router_biases(self) -> Iterator[tuple[SiteModule, torch.Tensor]]:
        """The biases by which routers balance their experts. Training moves them outside the optimizer."""
        if any(getattr(module, EXPERT_BIAS, None) is not None for _, _, module in self.modules):
            for place in (place for place in self.places() if place.site.role is Role.ROUTER):
                if (bias := getattr(getattr(place.module, "to_wrap", place.module), EXPERT_BIAS, None)) is not None:
                    yield place, bias

    def tensor_group(self, site: Site) -> TensorGroup:
        """That of tensor parallelism, or for experts that of expert tensor parallelism."""
        if not is_distributed():
            return TensorGroup(0, 1)
        group = getattr(getattr(self._root, "pg_collection", None), "expt_tp" if site.experts else "tp", None)
        if group is None:
            from megatron.core.parallel_state import get_expert_tensor_parallel_group, get_tensor_model_parallel_group

            group = get_expert_tensor_parallel_group() if site.experts else get_tensor_model_parallel_group()
        return TensorGroup(group.rank(), group.size())


def chunks_of(model: Any) -> list[Any]:
    """A model's pipeline chunks on this rank."""
    chunks = list(model) if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise LiveModelError("the model must be a Megatron module, or a list of its pipeline chunks")
    return chunks


def _is_language_model(module: Any) -> bool:
    return all(hasattr(module, name) for name in ("decoder", "config", "pre_process", "post_process", "vocab_size"))


def _position_of(layer: Any) -> int:
    return int(layer.layer_number) - 1


ROWS, COLUMNS = -2, -1


@dataclass(frozen=True)
class LocalSlice:
    """Number `index` of `count` equal slices along `axis`. By default, the whole matrix."""

    axis: int = COLUMNS
    index: int = 0
    count: int = 1

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """This slice of the whole, as a view."""
        return whole.chunk(self.count, self.axis)[self.index]


def find_slice(name: str, local: torch.Tensor, whole: tuple[int, int], group: TensorGroup) -> LocalSlice:
    """Which slice this rank holds, by the shapes of its tensor and of the whole matrix."""
    is_plain = type(local.data) is torch.Tensor and not local.is_meta
    if not (is_plain and local.is_floating_point() and local.element_size() > 1):
        advice = "FSDP, FP8 and meta tensors are not supported."
        raise LiveModelError(f"{name} is no plain floating-point tensor", advice)
    rows, columns = local.shape[-2:]
    slices = {
        (rows * group.size, columns): LocalSlice(ROWS, *group),
        (rows, columns * group.size): LocalSlice(COLUMNS, *group),
        (rows, columns): LocalSlice(),
    }
    if whole not in slices:
        raise LiveModelError(
            f"{name} has shape {list(local.shape)}, which is no slice of {list(whole)} among {group.size} ranks",
            "Is this the model that the adapter and its config are for?",
        )
    return slices[whole]
