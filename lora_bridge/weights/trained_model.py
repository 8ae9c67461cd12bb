"""Which of a base's tensors adapters change, and which they add or resize. All of it is from headers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..adapter.adapter import Adapter, edits_of, unties
from ..adapter.extras import ExtraSetting, ExtraTensor, Magnitude, Replacement, SetRows, refuse_extras
from ..architectures.names import is_task_head
from ..architectures.site import EMBEDDINGS, Role, Site
from ..common import dtypes
from ..common.errors import AdapterError, BaseModelError, FindingKind, Findings
from ..common.messages import option
from ..storage.tensors import Info
from .base import BaseWeights
from .edited import is_held_as_in_transformers
from .matrices import Matrix, is_stored


class TrainedModel:
    """The base with its adapters, by the keys of a plain model. Making it checks that they fit.

    Attributes:
        spec: With the vocabulary that was trained.
        infos: Of every tensor.
        matrices: Those that are the model's matrices.
        changed: Those of them that an adapter changes.
        starts: For a matrix that the base lacks, as an untied head, the base's that it starts from.
        site_edits: What changes a matrix, besides low-rank updates.
        tensor_edits: What changes or adds any other tensor, by its key.
        is_untied: The head was the embedding, and no longer is.
        task_head: The tensors of a classifier's head, by their names in transformers.
    """

    def __init__(self, base: BaseWeights, adapters: Sequence[Adapter]) -> None:
        self._base, self._findings = base, Findings()
        for adapter in adapters:
            if not adapter.spec.is_same_model(base.spec):
                advice = f"Check {option('model')}."
                raise BaseModelError("the adapter was opened for another model than this base", advice)
            refuse_unmergeable(adapter)
        resized = [a.spec.embedding.inputs for a in adapters if a.spec.resized_from and a.spec.embedding]
        self.spec = base.spec.resized(resized[0]) if resized else base.spec
        self.is_untied = base.spec.tied and any(map(unties, adapters))
        self.infos, self.matrices, self.starts = dict(base.infos), dict(base.matrices), dict[str, str]()
        self.site_edits: dict[Site, list[ExtraTensor]] = {}
        self.tensor_edits: dict[str, list[ExtraTensor]] = {}
        self.task_head: dict[str, Info] = {}
        adapted = self._sort_edits(adapters)
        if resized or self.is_untied:
            self._outline_vocabulary()
        self._drop_unused_head()
        self.changed = {
            key: matrix
            for key, matrix in self.matrices.items()
            if not adapted.get(matrix.site, set()).isdisjoint(matrix.layout.parts)
            or key in self.starts
            or self.infos[key] != base.infos[key]
        }
        self._check_coverage(adapted)
        self._findings.raise_any()

    def _sort_edits(self, adapters: Sequence[Adapter]) -> dict[Site, set[str]]:
        """Returns the parts of each site that change."""
        adapted, edited, touched = dict[Site, set[str]](), set[object](), set[object]()
        for adapter in adapters:
            edit_names: dict[object, str] = {}
            for site, piece in adapter.each_piece():
                adapted.setdefault(site, set()).update(piece.layout.parts)
            for edit in edits_of(adapter):
                if edit.module:
                    adapted.setdefault(edit.module.site, set()).update(edit.module.rows.parts)
                    self.site_edits.setdefault(edit.module.site, []).append(edit)
                    edit_names[edit.module.site] = edit.name
                elif key := self._key_for(edit):
                    self.tensor_edits.setdefault(key, []).append(edit)
                    edit_names[key] = edit.name
            for target in (edit_names.keys() & touched) | (adapter.pieces.keys() & edited):
                name = target.name(target.leaf) if isinstance(target, Site) else target
                problem = f"several adapters change {name}, and not all by updates that can be added up"
                self._findings.add(FindingKind.TWICE, problem, "Merge them one after the other, in the order meant.")
            edited |= edit_names.keys()
            touched |= {*edit_names, *adapter.pieces}
        return adapted

    def _key_for(self, edit: ExtraTensor) -> str | None:
        key, base = self._base.key_of(edit.tensor), self._base
        if isinstance(edit, Replacement) and is_task_head(self.spec.names.canonical(edit.tensor)):
            key = key or edit.tensor
            self.infos[key] = self.task_head[edit.tensor] = Info(base.dtype, edit.info.shape)
            self.matrices.pop(key, None)
            return key
        owner = self.spec.names.parse(edit.tensor.rpartition(".")[0])
        if key and not base.is_quantised(key) and not isinstance(edit, SetRows):
            if owner and owner.site.role is Role.HEAD and isinstance(edit, Replacement):  # it may have been resized
                self.infos[key] = self.infos[key]._replace(shape=edit.info.shape)
            if self.infos[key].shape == edit.info.shape:
                return key
        problem = f"{edit.name} is {edit.kind.value}, but the base has no {edit.tensor} of that shape"
        advice = f"Check {option('model')}. If the model has no such tensor, only PEFT itself can run this adapter."
        self._findings.add(FindingKind.COVERAGE, problem, advice, group=edit.kind)
        return None

    def _outline_vocabulary(self) -> None:
        """Give the embedding and the head their new size, and an untied head a tensor of its own."""
        sides = [site for site in self.spec.sites if site.role in EMBEDDINGS]
        stored = [matrix for site in sides for matrix in self._base.matrices_of(site)]
        if sum(site.shares_weights for site in self.spec.sites) > len(sides):
            raise AdapterError("the adapter changes the embedding, which more than the head shares", "Merge with PEFT.")
        for site in sides:
            matrices = list(self._base.matrices_of(site))
            if not matrices and stored and self.is_untied:
                key = f"{self.spec.names.name(site, site.leaf, legacy=True)}.weight"
                self.starts[key], matrices = stored[0].key, [replace(stored[0], key=key, transposed=site.transposed)]
            for key in (matrix.key for matrix in matrices):
                self.matrices[key] = replace(matrices[0], key=key, site=site, layout=site.modules[site.leaf])
                self.infos[key] = Info(self._base.infos[self.starts.get(key, key)].dtype, self.matrices[key].shape)
                self._check_new_rows(self.matrices[key])

    def _check_new_rows(self, matrix: Matrix) -> None:
        edits, before = self.site_edits.get(matrix.site, ()), self.spec.resized_from or matrix.shape[0]
        given = {index for edit in edits if isinstance(edit, SetRows) for index in edit.indices}
        is_replaced = any(isinstance(edit, Replacement) for edit in edits)
        bias = self._base.key_of(f"{self.spec.names.name(matrix.site, matrix.site.leaf)}.bias")
        lacks_rows = not is_replaced and not given.issuperset(range(before, matrix.shape[0]))
        if self._has_use(matrix.site) and (lacks_rows or (bias and self.infos[bias].shape != matrix.shape[:1])):
            self._findings.add(
                FindingKind.COVERAGE,
                f"the model was resized to {matrix.shape[0]:,} tokens, but the adapter lacks {matrix.site.leaf}'s rows",
                f"Save the base as it was resized for training, and pass that as {option('model')}.",
            )

    def _has_use(self, site: Site) -> bool:
        return site.role is not Role.HEAD or not self.task_head

    def _drop_unused_head(self) -> None:
        for key in [key for key, matrix in self.matrices.items() if not self._has_use(matrix.site)]:
            del self.matrices[key], self.infos[key]

    def _check_coverage(self, adapted: dict[Site, set[str]]) -> None:
        held: dict[tuple[Site, str], list[int]] = {}
        for matrix in self.changed.values():
            for part in matrix.layout.parts:
                held.setdefault((matrix.site, part), []).extend(matrix.experts)
            for edit in self.site_edits.get(matrix.site, ()):
                if isinstance(edit, SetRows) and not is_held_as_in_transformers(matrix, edit):
                    self._findings.add(FindingKind.UNSUPPORTED, f"{edit.name} sets rows that the base holds otherwise")
        stays_tied = self.spec.tied and not self.is_untied and any(site.role in EMBEDDINGS for site, _ in held)
        for site, parts in adapted.items():
            if not self._has_use(site) or (stays_tied and site.role in EMBEDDINGS):
                continue
            for part in (part for part in sorted(parts) if sorted(held.get((site, part), [])) != [*range(site.batch)]):
                self._report_missing(site, part)

    def _report_missing(self, site: Site, part: str) -> None:
        leaf = next(leaf for leaf, rows in site.separate.items() if part in rows.parts)
        if self._base.scheme.undecoded:
            raise self._base.scheme.refusal(site.name(leaf))
        problem = f"the adapter changes {site.name(leaf)}, which the base lacks, has only in part, or has twice"
        advice = "Give the whole base model."
        if self.spec.source != "family" and not is_stored(site, [part]):
            problem = f"the adapter changes {site.name(leaf)}, which transformers rearranges as it loads the base"
            advice = f"Merge it with PEFT, or pass {option('exclude', site.pattern(site.leaf))}."
        self._findings.add(FindingKind.COVERAGE, problem, advice)


def refuse_unmergeable(adapter: Adapter) -> None:
    """Raise unless its pairs and edits, applied to the base's tensors, give the model that was trained."""
    refuse_extras((e for e in adapter.extras if isinstance(e, ExtraSetting) and not e.is_linear), "a merge")
    edits = edits_of(adapter)
    for site in (*adapter.pieces, *(edit.module.site for edit in edits if edit.module)):
        if site.shares_weights and site.role not in EMBEDDINGS:
            raise AdapterError(
                f"the adapter changes {site.name(site.leaf)}, whose weight another module has too",
                f"Serve the adapter, or pass {option('exclude', site.pattern(site.leaf))}.",
            )
    for edit in (edit for edit in edits if edit.module and edit.info.dtype not in dtypes.EPSILON):
        raise AdapterError(f"{edit.name} has dtype {edit.info.dtype}", "Save the adapter unquantised.")
    _require_magnitudes(adapter, edits)


def _require_magnitudes(adapter: Adapter, edits: Iterable[ExtraTensor]) -> None:
    """PEFT would make up one that is absent, and would ignore one whose module has no pair."""
    found = [edit.module for edit in edits if isinstance(edit, Magnitude) and edit.module]
    given = {(module.site, part) for module in found for part in module.rows.parts}
    adapted = {(site, part) for site, piece in adapter.each_piece() for part in piece.layout.parts}
    for site, _ in given ^ adapted if given or adapter.config.get("use_dora") else ():
        problem = f"{site.name(site.leaf)} or a module beside it has a DoRA magnitude or a pair, but not both"
        raise AdapterError(problem, "The file is incomplete, or use_dora is wrong. Save it again.")
