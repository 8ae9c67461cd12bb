"""A plan of weights as vLLM's `load_weights` takes it: under its names, and with the experts as it wants them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from ...architectures.names import start_of_experts, with_expert
from ...architectures.spec import ModelSpec
from ...common.errors import TargetError
from ...common.lazy import torch
from ...common.messages import option
from ...storage.blocks import Band, Block, Stack
from ...storage.tensors import Info
from ...weights.codecs.fp8 import Scales
from ...weights.matrices import Matrix
from ...weights.plan import WeightPlan
from .model_types import reload_of
from .names import expert_weight_name, served_module, served_weight_name


@dataclass(frozen=True)
class ServedWeights:
    """The merged weights, named and grouped as a server loads them. `WeightStream` describes the last three fields."""

    plan: WeightPlan
    spec: ModelSpec
    keep_stacked: bool
    only_changed: bool
    lora_enabled: bool

    def blocks(self) -> list[Block]:
        """First the tensors that are no matrices. Then site by site, so that each block of an adapter loads once."""
        plan, keys = self.plan, self._wanted_keys()
        self._require_it_is_taken()
        stays_stacked = self.keep_stacked or self._alternates or not reload_of(self.spec)
        matrices = plan.model.matrices
        blocks = [self._as_planned(key) for key in plan.outputs if key in keys and key not in matrices]
        order = {site: index for index, site in enumerate(plan.model.spec.sites)}
        for matrix in sorted((m for m in matrices.values() if m.key in keys), key=lambda m: order[m.site]):
            if matrix.stacked and not stays_stacked:
                blocks += (
                    self._by_projection(matrix, plan.scales(matrix), block) for block in plan.matrix_blocks(matrix.key)
                )
            elif matrix.stacked and matrix.transposed != self.spec.storage.hub_transposed:
                blocks.append(self._turned(matrix, plan.scales(matrix)))
            else:
                blocks.append(self._as_planned(matrix.key))
        return blocks

    @cached_property
    def _alternates(self) -> bool:
        """Then the server has no names for gate and up apart."""
        return any(site.alternates for site in self.spec.sites)

    def _wanted_keys(self) -> Collection[str]:
        """vLLM's reload zeroes what is left unsent of a module, so each is sent whole or not at all."""
        if not self.only_changed:
            return self.plan.outputs
        modules = {served_module(self.spec, key) for key in self.plan.outputs if self.plan.is_changed(key)}
        return {key for key in self.plan.outputs if served_module(self.spec, key) in modules}

    def _require_it_is_taken(self) -> None:
        reload = reload_of(self.spec)
        sends_stacked = self.keep_stacked and any(matrix.stacked for matrix in self.plan.model.matrices.values())
        if reload is None:
            self._require_a_plain_checkpoint()
        elif sends_stacked and (not reload.stacked_weights or (self.lora_enabled and reload.wraps_weights)):
            problem = f"vLLM does not take stacked experts for {self.spec.family} here"
            raise TargetError(problem, f"Drop {option('keep_stacked')}.")

    def _require_a_plain_checkpoint(self) -> None:
        """A class that no reload has been run on is sent only what it starts from: a checkpoint's own tensors."""
        family = self.spec.family
        if self.lora_enabled:
            problem = f"the names under which vLLM reloads a {family} model with LoRA enabled are not known"
            raise TargetError(problem, f"Run the server without LoRA, and drop {option('lora_enabled')}.")
        for key, matrix in self.plan.model.matrices.items():
            if matrix.site.stored and not self.spec.names.parse_stored(key.removesuffix(".weight")):
                problem = f"a {family} checkpoint has no {key}, and whether a server takes that name is not known"
                raise TargetError(problem, f"Pass the checkpoint's folder as {option('base')}.")

    def _served(self, key: str, info: Info) -> Stack:
        """A tensor of the base, under the server's name."""
        name = served_weight_name(self.spec, key, self.lora_enabled)
        if self.lora_enabled and start_of_experts(key) and self._alternates:
            # Its layerwise reload loses these unless each expert comes alone.
            names = [with_expert(name, expert) for expert in range(info.shape[0])]
            return Stack(names, Info(info.dtype, info.shape[1:]))
        return Stack([name], info)

    def _as_planned(self, key: str) -> Block:
        stacks = {name: self._served(name, info) for name, info in self.plan.outputs[key].items()}

        def compute() -> Iterator[Band]:
            for stack, start, values in (band for block in self.plan.blocks(key) for band in block.bands()):
                yield Band(
                    stacks[stack.names[0]], start + (stack.entry.number * stack.elements if stack.entry else 0), values
                )

        return Block(list(stacks.values()), compute)

    def _turned(self, matrix: Matrix, scales: Scales | None) -> Block:
        """Stacked experts leave in the orientation of the published checkpoints."""
        turns = {matrix.key: True}
        if scales:  # block scales turn with their weight, and per-channel ones do not
            turns[scales.key] = scales.kind == "block"
        stacks = {}
        for key in turns:
            dtype, shape = self.plan.base.infos[key]
            stacks[key] = self._served(key, Info(dtype, (*shape[:-2], shape[-1], shape[-2]) if turns[key] else shape))

        def compute() -> Iterator[Band]:
            for number, block in enumerate(self.plan.matrix_blocks(matrix.key)):
                for stack, values in block.tensors():
                    key, values = stack.names[0], values.reshape(stack.info.shape)
                    yield Band(stacks[key], number * stack.elements, values.mT if turns[key] else values)

        return Block(list(stacks.values()), compute)

    def _by_projection(self, matrix: Matrix, scales: Scales | None, of_expert: Block) -> Block:
        """One expert of a stacked tensor, as a matrix `[out, in]` for each projection."""
        site, weight = matrix.site, of_expert.stacks[0]
        leaves = [leaf for leaf, rows in site.separate.items() if rows.overlaps(matrix.layout)]
        infos = {"weight": Info(weight.info.dtype, (matrix.layout.rows // len(leaves), site.inputs))}
        if scales:
            grid = _grid_of_a_projection(matrix, scales, len(leaves))
            infos["weight" + scales.key.removeprefix(matrix.key)] = Info(of_expert.stacks[1].info.dtype, grid)
        expert = weight.entry.number if weight.entry else 0
        stacks = [
            self._served(expert_weight_name(matrix.key, expert, leaf, parameter), info)
            for leaf in leaves
            for parameter, info in infos.items()
        ]

        def compute() -> Iterator[torch.Tensor]:
            values = dict(of_expert.tensors())
            held = [values[weight].reshape(matrix.shape)]
            if scales:
                held.append(values[of_expert.stacks[1]].reshape(scales.grid))
            by_rows = [tensor.mT if matrix.transposed else tensor for tensor in held]
            if scales and scales.kind == "tensor":
                by_rows[1] = by_rows[1].expand(len(leaves), 1)
            for index in range(len(leaves)):
                yield from (tensor.chunk(len(leaves))[index] for tensor in by_rows)

        return Block.of_tensors(stacks, compute)


def _grid_of_a_projection(matrix: Matrix, scales: Scales, projections: int) -> tuple[int, ...]:
    if scales.kind == "tensor":
        return ()
    rows, columns = scales.grid[::-1] if matrix.transposed else scales.grid
    if not scales.parts_have_their_own(matrix.layout, matrix.transposed):
        problem = f"a block of {scales.key} spans both gate and up, so they cannot part"
        raise TargetError(problem, f"Pass {option('keep_stacked', True)}.")
    return rows // projections, columns
