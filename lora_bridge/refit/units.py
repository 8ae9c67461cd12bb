"""The plan of a weight stream: for each tensor of the base, the names and layout that the server takes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from ..algebra.layout import Layout
from ..base.errors import LoraBridgeError
from ..base.lazy import torch
from ..formats.serving.vllm_models import vllm_model
from ..spec import EMBEDDINGS, ModelSpec
from ..storage.tensors import Info
from ..weights.fp8 import Scales, find_scales
from ..weights.matrices import Matrix, identify
from ..weights.merger import Loss, Merger

_EXPERTS = re.compile(r".*?\.experts\.")
_FUSED_WITH = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "in_proj_z": "in_proj_qkv",
    "in_proj_a": "in_proj_b",
    "kv_a_proj_with_mqa": "q_a_proj",
}


@dataclass(frozen=True)
class Unit:
    """Tensors that are computed together."""

    infos: Mapping[str, Info]
    compute: Callable[[Loss], list[torch.Tensor]]


@dataclass
class Units:
    merger: Merger
    spec: ModelSpec
    keep_stacked: bool
    only_changed: bool
    lora_enabled: bool

    def plan(self) -> list[Unit]:
        merger, infos, units = self.merger, self.merger.base.infos, list[Unit]()
        scales = {key: find_scales(matrix, infos, merger.scheme) for key, matrix in merger.matrices.items()}
        taken = {*scales, *(own.key for own in scales.values() if own)}
        wanted = self._with_their_modules(merger.changed) if self.only_changed else infos
        for key in (key for key in infos if key in wanted and key not in taken):
            units.append(Unit({self._name(key): infos[key]}, partial(self._as_it_is, key)))
        order = {site: index for index, site in enumerate(self.spec.sites)}
        # Site by site, so that each block of the adapter is loaded once.
        for matrix in sorted((m for key, m in merger.matrices.items() if key in wanted), key=lambda m: order[m.site]):
            if matrix.stacked and not self.keep_stacked and matrix.site.path not in self._stacked_only:
                units += self._per_expert(matrix, scales[matrix.key])
            else:
                units.append(self._whole(matrix, scales[matrix.key]))
        if self.lora_enabled and self._stacked_only:  # its layerwise reload loses these unless each expert comes alone
            return [own for unit in units for own in (_by_expert(unit) if _is_of_experts(unit) else [unit])]
        return units

    def __post_init__(self) -> None:
        # Where gate and up rows alternate, the server takes nothing but the stacked tensors.
        self._stacked_only = {
            site.path for site in self.spec.sites if site.experts and next(iter(site.modules.values())).repeats > 1
        }
        vllm = vllm_model(self.spec)
        takes_stacked = vllm.stacked_weights and not (self.lora_enabled and vllm.wraps_weights)
        if self.keep_stacked and not takes_stacked and any(m.stacked for m in self.merger.matrices.values()):
            raise LoraBridgeError(
                f"vLLM does not take stacked experts for {self.spec.family} here", "Drop keep_stacked."
            )

    def _with_their_modules(self, changed: Iterable[str]) -> set[str]:
        """These keys, and all others that vLLM holds in one module with them. It zeroes what a reload leaves unsent."""
        modules = set(map(self._served_module, changed))
        return {key for key in self.merger.base.infos if self._served_module(key) in modules}

    def _served_module(self, key: str) -> str:
        """A name that all the weights, biases and scales of one of vLLM's modules share."""
        if experts := _EXPERTS.match(key):
            return experts[0]
        parent, _, leaf = key.rpartition(".")[0].rpartition(".")
        return f"{parent}.{_FUSED_WITH.get(leaf, leaf)}"

    def _as_it_is(self, key: str, loss: Loss) -> list[torch.Tensor]:
        return [self.merger.base.read(key)]

    def _name(self, key: str) -> str:
        """The checkpoint's spelling, with `.base_layer` where vLLM's LoRA wrappers need it."""
        module, _, leaf = key.rpartition(".")
        found = identify(module, self.spec)
        if found and found[0].role in ("experts", "router"):
            module = ".".join(self.spec.legacy_names.get(segment, segment) for segment in module.split("."))
        wraps = self.lora_enabled and vllm_model(self.spec).wraps_weights
        if found and ((wraps and found[0].role not in EMBEDDINGS) or (self.lora_enabled and found[0].experts)):
            module += ".base_layer"
        return f"{module}.{leaf}" if module else leaf

    def _values(self, matrix: Matrix, scales: Scales | None, expert: int, loss: Loss) -> list[torch.Tensor]:
        """One expert's weight and grid of scales, as the base holds them."""
        if matrix.key not in self.merger.changed:
            return [self.merger.held(matrix, expert), *([self.merger.grid(matrix, scales, expert)] if scales else [])]
        bands = list(self.merger.merged(matrix, expert, loss))
        grids = [band.scales for band in bands if band.scales is not None]
        return [torch.cat([band.weight for band in bands]), *([torch.cat(grids)] if grids else [])]

    def _whole(self, matrix: Matrix, scales: Scales | None) -> Unit:
        """Stacked experts leave in the orientation of the published checkpoints."""
        turn = matrix.stacked and matrix.transposed != self.spec.storage.hub_transposed
        # Block scales turn with their weight. Per-channel ones do not.
        turning = {matrix.key: turn} | ({scales.key: turn and scales.kind == "block"} if scales else {})
        infos = {}
        for key, turns in turning.items():
            dtype, shape = self.merger.base.infos[key]
            infos[self._name(key)] = Info(dtype, (*shape[:-2], shape[-1], shape[-2]) if turns else shape)

        def compute(loss: Loss) -> list[torch.Tensor]:
            if matrix.key in self.merger.changed:
                wholes: list[torch.Tensor] = []
                for index, expert in enumerate(matrix.experts):
                    values = self._values(matrix, scales, expert, loss)
                    wholes = wholes or [value.new_empty((len(matrix.experts), *value.shape)) for value in values]
                    for whole, value in zip(wholes, values, strict=True):
                        whole[index] = value
            else:
                wholes = [self.merger.base.read(key) for key in turning]
            return [
                (whole.mT if turns else whole).reshape(info.shape)
                for whole, turns, info in zip(wholes, turning.values(), infos.values(), strict=True)
            ]

        return Unit(infos, compute)

    def _per_expert(self, matrix: Matrix, scales: Scales | None) -> Iterator[Unit]:
        base, site = self.merger.base.infos, matrix.site
        parent = matrix.key.removesuffix(".weight").rpartition(".")[0]
        parts = {leaf: rows for leaf, rows in site.separate.items() if rows.shares(matrix.layout)}
        width = matrix.layout.rows // len(parts)
        infos = {"weight": Info(base[matrix.key].dtype, (width, site.inputs))}
        if scales:
            infos["weight" + scales.key.removeprefix(matrix.key)] = Info(
                base[scales.key].dtype, _grid(matrix, scales, parts)
            )

        def compute(expert: int, loss: Loss) -> list[torch.Tensor]:
            values = [value.mT if matrix.transposed else value for value in self._values(matrix, scales, expert, loss)]
            if scales and scales.kind == "tensor":
                values[1] = values[1].expand(len(parts), 1)
            return [
                value.chunk(len(parts))[index].reshape(info.shape)
                for index in range(len(parts))
                for value, info in zip(values, infos.values(), strict=True)
            ]

        for expert in matrix.experts:
            names = {
                self._name(f"{parent}.{expert}.{leaf}.{end}"): info for leaf in parts for end, info in infos.items()
            }
            yield Unit(names, partial(compute, expert))


def _is_of_experts(unit: Unit) -> bool:
    return all(map(_EXPERTS.match, unit.infos))


def _by_expert(unit: Unit) -> Iterator[Unit]:
    infos = {
        name.replace(".experts.", f".experts.{expert}."): Info(dtype, shape[1:])
        for name, (dtype, shape) in unit.infos.items()
        for expert in range(shape[0])
    }
    yield Unit(infos, lambda loss: [own for whole in unit.compute(loss) for own in whole])


def _grid(matrix: Matrix, scales: Scales, parts: Mapping[str, Layout]) -> tuple[int, ...]:
    """The shape of one projection's scales."""
    if scales.kind == "tensor":
        return ()
    (rows, columns), cell = (scales.grid[::-1], scales.cell[1]) if matrix.transposed else (scales.grid, scales.cell[0])
    if len(parts) > 1 and matrix.layout.rows // len(parts) % cell:
        raise LoraBridgeError(
            f"a block of {scales.key} spans both gate and up, so they cannot part", "Pass keep_stacked=True."
        )
    return rows // len(parts), columns
