"""The ``n_iter_`` of solvers that iterate only when they predict."""

from collections.abc import Callable

import numpy as np

from skcsen._base.arrays import get_nonzero_row_mask, subsample_rows
from skcsen._base.rows import MeasurementBatch, SolverResult
from skcsen._base.saving import LazyAttribute
from skcsen.operators._sensing import MeasurementModel

#: The number of training rows that ``fit`` solves to compute ``n_iter_``.
SAMPLE_ROW_COUNT = 4


class _LazyIterationCount(LazyAttribute):
    """The ``n_iter_`` of a model from format 2, which stored rows in place of the count.

    Loading must not run a solver, so they are solved on first access. ``fit`` sets an
    instance attribute, which takes precedence over this descriptor.
    """

    def __get__(self, solver: "IterationsMixin | None", owner: type) -> object:
        if solver is None:
            return self
        if (rows := vars(solver).get("_uncounted_rows_")) is None:
            raise AttributeError(f"{owner.__name__} has no attribute 'n_iter_' before fit.")
        missing_mask = np.isnan(rows)
        missing = missing_mask if missing_mask.any() else None
        solver._count_iterations(MeasurementBatch(np.nan_to_num(rows), missing=missing))
        vars(solver).pop("_uncounted_rows_", None)
        return solver.n_iter_


class IterationsMixin:
    """Sets ``n_iter_`` by solving a few training rows, which are not stored."""

    sensing_: MeasurementModel
    _solve: Callable[..., SolverResult]
    n_iter_: int | None = _LazyIterationCount()  # type: ignore[assignment]

    def _count_iterations(self, batch: MeasurementBatch) -> None:
        """Set ``n_iter_``; to ``None`` if matrix-free, where solving is slow."""
        if self.sensing_.is_matrix_free:
            self.n_iter_ = None
            return
        nonzero_row_mask = get_nonzero_row_mask(batch.values.reshape(len(batch.values), -1))
        indices = subsample_rows(np.flatnonzero(nonzero_row_mask), SAMPLE_ROW_COUNT)
        iterations = self._solve(batch.take(indices), ["iterations"]).iterations
        self.n_iter_ = 1 if iterations is None else max(1, int(iterations.max()))
