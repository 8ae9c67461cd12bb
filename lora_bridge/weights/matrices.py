"""Which tensors of a base are the model's matrices, and which way round they are held."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..algebra.layout import Layout
from ..base.errors import Findings, LoraBridgeError
from ..formats.peft.keys import canonical
from ..spec import ModelSpec, Site
from ..storage.tensors import Info

_EXPERT = re.compile(r"(?<=\.experts\.)(\d{1,9})\.")


@dataclass(frozen=True)
class Matrix:
    key: str
    site: Site
    layout: Layout
    experts: range  # one of them, or all if the tensor is stacked; `range(1)` for a dense matrix
    stacked: bool
    transposed: bool  # held as [in, out]

    @property
    def shape(self) -> tuple[int, int]:
        """Of one expert's, as it is held."""
        return (self.site.inputs, self.layout.rows) if self.transposed else (self.layout.rows, self.site.inputs)


def identify(key: str, spec: ModelSpec) -> tuple[Site, Layout, int | None] | None:
    """The site and rows that a tensor's name means, and the expert if it is one's own."""
    expert = _EXPERT.search(key)
    found = spec.by_name.get(canonical(_EXPERT.sub("", key, 1).removesuffix(".weight"), spec))
    return (*found, int(expert[1]) if expert else None) if found else None


def find_matrices(infos: Mapping[str, Info], spec: ModelSpec) -> dict[str, Matrix]:
    """The orientation of stacked experts is settled once, by the model's exact shapes.

    gate_up_proj and down_proj are never both square, so a whole checkpoint always proves it.
    """
    known = {key: found for key in infos if (found := identify(key, spec))}
    stacked = {key for key, (site, _, expert) in known.items() if site.experts and expert is None}
    proofs = {}
    for key in sorted(stacked):
        site, layout, _ = known[key]
        if site.inputs != layout.rows and sorted(infos[key].shape[1:]) == sorted((site.inputs, layout.rows)):
            proofs[infos[key].shape[1] == site.inputs] = key
    if len(proofs) > 1:
        raise LoraBridgeError(f"the base mixes orientations: {proofs[True]} is transposed, and {proofs[False]} is not")
    matrices, findings = {}, Findings()
    for key, (site, layout, expert) in known.items():
        experts = range(site.batch) if expert is None else range(expert, expert + 1)
        transposed = True in proofs if key in stacked else site.role == "embedding"
        matrix = matrices[key] = Matrix(key, site, layout, experts, key in stacked, transposed)
        expected = (site.experts,) * matrix.stacked + matrix.shape
        if infos[key].shape != expected or experts.stop > site.batch:
            problem = f"the base's {key} has shape {list(infos[key].shape)}, but its config needs {list(expected)}"
            findings.add("shape", problem, "The weights and config.json are of different models.")
        elif matrix.stacked and not proofs:
            problem = f"nothing settles the orientation of the base's {key}, which is square"
            findings.add("square", problem, "Include both gate_up_proj and down_proj.")
    findings.raise_any()
    return matrices
