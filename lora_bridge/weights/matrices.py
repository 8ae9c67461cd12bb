"""Which tensors of a base are the model's matrices, and which way round they are held."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..algebra.layout import Layout
from ..architectures.names import ParsedName
from ..architectures.parameters import Shape, weight_shape
from ..architectures.site import Site, Stored
from ..architectures.spec import ModelSpec
from ..common.errors import BaseModelError, FindingKind, Findings
from ..storage.tensors import Info


@dataclass(frozen=True)
class Matrix:
    """A tensor of the base that an adapter could change.

    Attributes:
        key: Its name.
        site: The site whose rows it has.
        layout: Those rows.
        experts: One of them, or all if it is stacked. For a dense matrix, `range(1)`.
        stacked: It has a first axis of experts.
        transposed: It is held as `[in, out]`.
        order: If its rows are permuted, the place of each in `layout`.
    """

    key: str
    site: Site
    layout: Layout
    experts: range
    stacked: bool
    transposed: bool
    order: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one expert's matrix, as it is held."""
        return (self.site.inputs, self.layout.rows) if self.transposed else (self.layout.rows, self.site.inputs)


def identify(key: str, spec: ModelSpec) -> ParsedName | None:
    """The rows that the tensor of this name has."""
    name = key.removesuffix(".weight")
    if stored := spec.names.parse_stored(name):
        return stored[0]
    module = spec.names.parse(name)
    return module if module and (spec.source == "family" or is_stored(module.site, module.rows.parts)) else None


def is_stored(site: Site, parts: Iterable[str]) -> bool:
    """For a derived spec: whether it is known where a checkpoint has these rows."""
    return {part for stored in site.stored.values() for part in stored.rows.parts}.issuperset(parts)


def find_matrices(infos: Mapping[str, Info], spec: ModelSpec) -> dict[str, Matrix]:
    """The base's matrices, by key. The orientation of stacked experts is settled once, by their exact shapes.

    An expert's two matrices are never both square, so a whole checkpoint always proves it.
    """
    known = {key: found for key in infos if (found := identify(key, spec))}
    stacked = {key for key, (site, _, expert) in known.items() if site.experts and expert is None}
    proofs = {}  # by whether it is transposed, a tensor that proves so
    for key in sorted(stacked):
        site, layout, _ = known[key]
        if site.inputs != layout.rows and sorted(infos[key].shape[1:]) == sorted((site.inputs, layout.rows)):
            proofs[infos[key].shape[1] == site.inputs] = key
    if len(proofs) > 1:
        raise BaseModelError(f"the base mixes orientations: {proofs[True]} is transposed, and {proofs[False]} is not")
    matrices, findings, stacks_transposed = {}, Findings(), next(iter(proofs), False)
    for key, (site, layout, expert) in known.items():
        experts = range(site.batch) if expert is None else range(expert, expert + 1)
        as_stored = spec.names.parse_stored(key.removesuffix(".weight"))
        stored = as_stored[1] if as_stored else Stored(layout, site.transposed and not site.experts)
        transposed = stacks_transposed if key in stacked else stored.transposed
        matrix = matrices[key] = Matrix(key, site, layout, experts, key in stacked, transposed, stored.order)
        expected: Shape = (site.experts, *matrix.shape) if matrix.stacked else matrix.shape
        if site.kernel:
            expected = weight_shape(site, layout.rows)
        if infos[key].shape != expected or experts.stop > site.batch:
            problem = f"the base's {key} has shape {list(infos[key].shape)}, but its config needs {list(expected)}"
            findings.add(FindingKind.SHAPE, problem, "The weights and config.json are of different models.")
        elif matrix.stacked and not proofs:
            problem = f"nothing settles the orientation of the base's {key}, which is square"
            findings.add(FindingKind.ORIENTATION, problem, "Include both of the experts' stacked tensors.")
    findings.raise_any()
    return matrices
