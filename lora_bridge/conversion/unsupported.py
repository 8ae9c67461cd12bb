"""Modules that a consumer cannot adapt in any layout. Its writer refuses them, and its verdict names them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ..adapter import Adapter, Extra, Piece
from ..adapter.extras import report_extras
from ..common.spelling import operation, option
from ..errors import FindingKind, Findings
from ..models.site import EMBEDDINGS, Site
from ..models.spec import ModelSpec
from .verdict import Problem, Verdict

# Given a module of a site: what the consumer does with its adapter, unless it applies it.
Unsupported = Callable[[ModelSpec, Site, str], Problem | None]


def refuse_unsupported(adapter: Adapter, consumer: str, unsupported: Unsupported, held: Sequence[Extra] = ()) -> None:
    """Before writing for a consumer: everything in the adapter must be something that it will apply, or is `held`."""
    findings = Findings()
    report_extras((extra for extra in adapter.extras if extra not in held), consumer, findings)
    for site, piece in adapter.each_piece():
        for leaf, (_, reason) in _problems(adapter, site, piece, unsupported):
            pattern = _pattern(adapter.spec, site, leaf, unsupported)
            findings.add(
                FindingKind.UNSUPPORTED,
                f"{consumer} cannot apply {site.name(leaf)}: {reason}",
                f"Leave it out with {option('exclude', pattern)}, or use merged weights ({operation('merge')}).",
                group=pattern,
            )
    findings.raise_any()


def add_unsupported(verdict: Verdict, adapter: Adapter, site: Site, piece: Piece, unsupported: Unsupported) -> bool:
    """Add what the piece has of such modules to the verdict. Returns whether it has any."""
    problems = list(_problems(adapter, site, piece, unsupported))
    for leaf, problem in problems:
        verdict.add_problem(piece.key, problem)
        verdict.excludes.add(_pattern(adapter.spec, site, leaf, unsupported))
    return bool(problems)


def _pattern(spec: ModelSpec, site: Site, leaf: str, unsupported: Unsupported) -> str:
    """A tower is left out whole only if the consumer takes none of it."""
    beside = (other for other in spec.sites if other.tower == site.tower)
    if site.tower and any(not unsupported(spec, other, other.leaf) for other in beside):
        return site.name_in_layer(leaf)
    return site.pattern(leaf)


def _problems(adapter: Adapter, site: Site, piece: Piece, unsupported: Unsupported) -> Iterator[tuple[str, Problem]]:
    for leaf in site.leaves(piece.layout):
        if adapter.spec.resized_from and site.role in EMBEDDINGS:
            yield leaf, ("refused", "it is for a vocabulary of another size")
        elif problem := unsupported(adapter.spec, site, leaf):
            yield leaf, problem
