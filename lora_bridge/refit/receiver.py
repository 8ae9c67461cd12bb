"""The receiving side: tensors go into live parameters, which may be stacked and may be held packed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

from ..base import dtypes
from ..base.errors import Findings, LoraBridgeError
from ..base.lazy import torch
from ..formats.base_model import find_base
from ..spec import Site
from ..storage.tensors import Info
from ..weights.matrices import Matrix, find_matrices, identify
from .packing import Packing
from .stream import TensorInfo

# A parameter's name, and how to get from its plain value to the part that a tensor fills.
_Route = tuple[str, Callable[["torch.Tensor"], "torch.Tensor"]]


class Receiver(Protocol):
    """Both methods raise to refuse."""

    def check(self, metadata: Sequence[TensorInfo]) -> None: ...

    def load(self, bucket: Sequence[tuple[str, torch.Tensor]]) -> None: ...


class LiveWeights:
    """A Receiver for named parameters, some of which may be held in a `packing`.

    With the `model`'s config, per-expert tensors also find their rows in stacked expert parameters.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        packings: Mapping[str, Packing] | None = None,
        *,
        model: Any = None,
    ) -> None:
        self._parameters, self._packings = dict(parameters), dict(packings or {})
        for name, packing in self._packings.items():
            if name not in self._parameters:
                raise LoraBridgeError(f"{name} has a packing, but is no parameter")
            packing.check(self._parameters[name])
        self._infos = {
            name: Info(
                dtypes.name_of(value.dtype),
                self._packings[name].shape if name in self._packings else tuple(value.shape),
            )
            for name, value in self._parameters.items()
        }
        self._spec = None if model is None else find_base(model).spec
        self._matrices: dict[Site, list[Matrix]] = {}
        for matrix in find_matrices(self._infos, self._spec).values() if self._spec else ():
            self._matrices.setdefault(matrix.site, []).append(matrix)

    def check(self, metadata: Sequence[TensorInfo]) -> None:
        findings = Findings()
        for name, shape, dtype in metadata:
            if (route := self._route(name)) is None:
                findings.add(
                    "name", f"{name} is no parameter here", "For experts, pass model=, or send with keep_stacked."
                )
                continue
            held = self._infos[route[0]]
            expected = route[1](torch.empty(held.shape, device="meta")).shape
            if tuple(shape) != expected or dtypes.name_of(dtype) != held.dtype:
                problem = (
                    f"{name} comes as {dtypes.name_of(dtype)} {list(shape)}, but is {held.dtype} {list(expected)} here"
                )
                findings.add("shape", problem, "Sender and receiver must hold the same model in the same dtype.")
        findings.raise_any()

    def load(self, bucket: Iterable[tuple[str, torch.Tensor]]) -> None:
        bucket = list(bucket)
        self.check([TensorInfo(name, tuple(tensor.shape), tensor.dtype) for name, tensor in bucket])
        by_parameter: dict[str, list[tuple[_Route, torch.Tensor]]] = {}
        for name, tensor in bucket:
            if route := self._route(name):
                by_parameter.setdefault(route[0], []).append((route, tensor))
        with torch.no_grad():
            for name, arrivals in by_parameter.items():
                parameter, packing = self._parameters[name], self._packings.get(name)
                with packing.opened(parameter) if packing else nullcontext(parameter) as plain:
                    for (_, part_of), tensor in arrivals:
                        part_of(plain).copy_(tensor)

    def _route(self, name: str) -> _Route | None:
        if name in self._parameters:
            return name, lambda plain: plain
        if not self._spec or not (found := identify(name, self._spec)):
            return None
        site, rows, expert = found
        for matrix in self._matrices.get(site, ()):
            if expert is None and not site.experts and matrix.layout == rows:  # under the checkpoint's other name
                return matrix.key, lambda plain: plain
            if matrix.stacked and expert in matrix.experts and len(rows.parts) == 1 and matrix.layout.shares(rows):
                return matrix.key, lambda plain: _rows_of_expert(plain, matrix, expert or 0, rows.parts[0])  # noqa: B023
        return None


def _rows_of_expert(plain: torch.Tensor, matrix: Matrix, expert: int, part: str) -> torch.Tensor:
    own = plain[expert : expert + 1]
    return matrix.layout.view(own.mT if matrix.transposed else own, part).view(-1, matrix.site.inputs)
