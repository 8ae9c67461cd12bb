"""All that adapters do to one matrix, tile by tile. Merges, streams and folds go through here, so their bytes agree."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from ..adapter.extras import ExtraTensor, Magnitude, Replacement, SetRows
from ..algebra.layout import Layout
from ..common.lazy import torch
from .matrices import Matrix
from .update import DenseUpdate


class EditedMatrix:
    """One expert's matrix, or a dense one, as `matrix` holds it. Rows and columns count in that orientation.

    First it is replaced, then rows are set, then the low-rank update is added, and last each output gets its magnitude.
    """

    def __init__(self, matrix: Matrix, expert: int, update: DenseUpdate | None, edits: Iterable[ExtraTensor]) -> None:
        self._matrix, self._expert = matrix, expert
        self._update = update.permuted(matrix.order) if update and matrix.order else update
        self._edits = [
            edit
            for edit in edits
            if edit.module and edit.module.rows.overlaps(matrix.layout) and edit.module.expert in (None, expert)
        ]

    def __bool__(self) -> bool:
        return bool(self._update or self._edits)

    @property
    def plain_update(self) -> DenseUpdate | None:
        """The low-rank update, if nothing else changes the matrix."""
        return None if self._edits else self._update

    @property
    def needs_norms(self) -> bool:
        """Whether `apply` must be told the sum of `squares` over the whole matrix."""
        return any(isinstance(edit, Magnitude) for edit in self._edits)

    def squares(self, before: torch.Tensor, rows: slice, columns: slice) -> torch.Tensor:
        """This tile's share of the squared norm of each of the matrix's outputs."""
        total = torch.zeros(self._matrix.layout.rows, dtype=torch.float64)
        squares = (
            self._without_magnitudes(before, rows, columns).double().square().sum(0 if self._matrix.transposed else 1)
        )
        total[columns if self._matrix.transposed else rows] = squares.cpu()
        return total

    def apply(
        self, before: torch.Tensor, rows: slice, columns: slice, squares: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A tile's new values, not yet rounded, and what they add. `before` is in float32 or wider."""
        if self._update and not self._edits:
            update = self._update.tile(rows, columns, self._matrix.transposed, before.device)
            return before + update, update
        after = self._without_magnitudes(before, rows, columns)
        if squares is not None:
            factors = (self._magnitudes / squares.sqrt()).nan_to_num(1).to(before)
            after = after * (factors[columns] if self._matrix.transposed else factors[rows, None])
        return after, after - before

    def _without_magnitudes(self, values: torch.Tensor, rows: slice, columns: slice) -> torch.Tensor:
        if self._replacement:
            new = self._replacement(rows)[:, columns].to(values)
            values = torch.where(new.isnan(), values, new)
        for indices, new in self._set_rows:
            in_tile = (indices >= rows.start) & (indices < rows.stop)
            values = values.index_copy(
                0, (indices[in_tile] - rows.start).to(values.device), new[in_tile][:, columns].to(values)
            )
        if self._update:
            values = values + self._update.tile(rows, columns, self._matrix.transposed, values.device)
        return values

    @cached_property
    def _replacement(self) -> Callable[[slice], torch.Tensor] | None:
        """From rows to their new values, which are NaN in a module that is not replaced."""
        matrix, edits = self._matrix, [edit for edit in self._edits if isinstance(edit, Replacement)]
        if not edits:
            return None
        if is_held_as_in_transformers(matrix, edits[0]):  # an embedding may be too large to hold
            return lambda rows: edits[0].load(range(rows.start, rows.stop)).flatten(1)

        def by_output(edit: ExtraTensor) -> torch.Tensor:
            is_stack = bool(matrix.site.experts) and edit.module is not None and edit.module.expert is None
            held = edit.load(range(self._expert, self._expert + 1))[0] if is_stack else edit.load(None).flatten(1)
            return held.T if matrix.site.transposed and (is_stack or not matrix.site.experts) else held

        whole = self._in_order(edits, by_output, matrix.site.inputs)
        return (whole.T if matrix.transposed else whole).__getitem__

    @cached_property
    def _set_rows(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(torch.tensor(e.indices), e.load(None).cpu()) for e in self._edits if isinstance(e, SetRows)]

    @cached_property
    def _magnitudes(self) -> torch.Tensor:
        edits = [edit for edit in self._edits if isinstance(edit, Magnitude)]
        return self._in_order(edits, lambda edit: edit.load(None).reshape(-1, 1), 1)[:, 0]

    def _in_order(
        self, edits: Sequence[ExtraTensor], by_output: Callable[[ExtraTensor], torch.Tensor], columns: int
    ) -> torch.Tensor:
        modules = [(edit.module.rows, by_output(edit)) for edit in edits if edit.module]
        whole = placed(self._matrix.layout, modules, columns)
        return whole[list(self._matrix.order)] if self._matrix.order else whole


def placed(layout: Layout, modules: Iterable[tuple[Layout, torch.Tensor]], columns: int) -> torch.Tensor:
    """The rows of these modules in one matrix, which has NaN in all others."""
    whole = torch.full((1, layout.rows, columns), torch.nan, dtype=torch.float64)
    for rows, values in modules:
        layout.place(whole, rows, values[None].cpu())
    return whole[0]


def is_held_as_in_transformers(matrix: Matrix, edit: ExtraTensor) -> bool:
    """Whether the matrix is just the weight of the edit's module, so that their rows are the same."""
    is_whole = edit.module is not None and edit.module.rows == matrix.layout and not matrix.site.experts
    return is_whole and matrix.transposed == matrix.site.transposed and not matrix.order
